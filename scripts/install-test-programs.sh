#!/bin/sh
# The tests use real brokers and a real browser. This installs Debian's, or says how to.
set -eu
programs="$(cd "$(dirname "$0")/.." && pwd)/.venv/programs"
PATH="$PATH:/usr/sbin:$programs/usr/sbin"

missing=""
command -v mosquitto >/dev/null || missing="mosquitto"
command -v chromedriver >/dev/null || missing="$missing chromium chromium-driver"
[ -z "$missing" ] && command -v nats-server >/dev/null && exit 0

if [ "$(id -u)" = 0 ]; then as_root=""; else as_root="sudo -n"; fi
$as_root apt-get update -qq || true
# shellcheck disable=SC2086
[ -z "$missing" ] ||
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null ||
    echo "Some tests need these programs: sudo apt-get install $missing" >&2

# NATS is only unpacked, because installing it starts a service that listens on every interface.
command -v nats-server >/dev/null ||
    (mkdir -p "$programs" && cd "$programs" && apt-get download -qq nats-server &&
        dpkg-deb --extract nats-server_*.deb . && rm nats-server_*.deb) ||
    echo "Some tests need nats-server on the PATH" >&2

#!/bin/sh
# The tests use real brokers and a real browser. This installs Debian's, or says how to.
# It also fetches the runtime of the phones' page.
set -eu
venv="$(cd "$(dirname "$0")/.." && pwd)/.venv"
programs="$venv/programs"
PATH="$PATH:/usr/sbin:$programs/usr/sbin"

missing=""
command -v mosquitto >/dev/null || missing="mosquitto"
command -v chromedriver >/dev/null || missing="$missing chromium chromium-driver"
command -v npm >/dev/null || missing="$missing npm"

if [ "$(id -u)" = 0 ]; then as_root=""; else as_root="sudo -n"; fi
{ [ -z "$missing" ] && command -v nats-server >/dev/null; } || $as_root apt-get update -qq || true
# shellcheck disable=SC2086
[ -z "$missing" ] ||
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null ||
    echo "Some tests need these programs: sudo apt-get install $missing" >&2

# NATS is only unpacked, because installing it starts a service that listens on every interface.
command -v nats-server >/dev/null ||
    (mkdir -p "$programs" && cd "$programs" && apt-get download -qq nats-server &&
        dpkg-deb --extract nats-server_*.deb . && rm nats-server_*.deb) ||
    echo "Some tests need nats-server on the PATH" >&2

POCKETFED_BROWSER_PARTS="$venv/browser" "$venv/bin/python" -P -m pocketfed.edge_client.browser.parts ||
    echo "The tests of the phones' page need its runtime, which npm and pip could not fetch" >&2

#!/bin/sh
# The tests use a real broker and a real browser. This installs Debian's, or says how to.
set -eu
PATH="$PATH:/usr/sbin"

missing=""
command -v mosquitto >/dev/null || missing="mosquitto"
command -v chromedriver >/dev/null || missing="$missing chromium chromium-driver"
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ]; then as_root=""; else as_root="sudo -n"; fi
# shellcheck disable=SC2086
if command -v apt-get >/dev/null && $as_root apt-get update -qq &&
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null; then
    exit 0
fi
echo "Tests that need these programs will be skipped; to run them: sudo apt-get install $missing" >&2

#!/bin/sh
# Installs the device side of pocketfed from this checkout, with the LiteRT runtime that suits the machine.
#
#   scripts/install-device.sh [--dry-run] [--extras images,privacy] [FOLDER]
#
# FOLDER becomes a virtual environment (default: ~/pocketfed-device). Set PYTHON to choose the interpreter.
# The extra `images` lets a device read photos, and `privacy` lets it join secure aggregation.
set -eu

fail() {
    echo "install-device: $1" >&2
    exit 1
}

usage="usage: install-device.sh [--dry-run] [--extras images,privacy] [FOLDER]"
dry_run=false extras='' libraries=''
while :; do
    case ${1:-} in
        --dry-run) dry_run=true ;;
        --extras) [ $# -gt 1 ] || fail "$usage"; shift; extras="$extras $1" ;;
        --extras=*) extras="$extras ${1#*=}" ;;
        *) break ;;
    esac
    shift
done
case "$#:${1:-}" in
    0: | 1:[!-]*) ;;
    *) fail "$usage" ;;
esac
# Only what a device uses of each: the privacy accountant, which needs SciPy, is the coordinator's.
for extra in $(printf '%s' "$extras" | tr , ' '); do
    case $extra in
        images) libraries="$libraries pillow" ;;
        privacy) libraries="$libraries cryptography" ;;
        *) fail "a device's extras are images and privacy, not $extra" ;;
    esac
done
folder=${1:-$HOME/pocketfed-device}
python=${PYTHON:-python3}
checkout=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)

run() {
    printf '+ %s\n' "$*"
    $dry_run || "$@" || fail "this step failed: $*"
}

command -v "$python" > /dev/null || fail "there is no $python; install Python 3.11 or later, or set PYTHON"
if [ -e "$folder" ] && [ ! -f "$folder/pyvenv.cfg" ] && [ -n "$(ls -A "$folder")" ]; then
    fail "$folder is not empty and not a virtual environment; choose another folder"
fi

# The interpreter is asked, not uname: a 32-bit Raspberry Pi OS on a 64-bit kernel calls itself aarch64.
kind=$("$python" -c '
import platform, sys, sysconfig

abi = sysconfig.get_config_var("MULTIARCH") or ""
if sys.version_info < (3, 11):
    print("pocketfed needs Python 3.11 or later, and this is %d.%d" % sys.version_info[:2])
elif hasattr(sys, "getandroidapilevel"):
    print("termux")
elif sys.maxsize > 2**32:
    print("64-bit")
elif abi != "arm-linux-gnueabihf" or platform.machine() == "armv6l":
    print("LiteRT has no build for this 32-bit machine (%s); it needs ARMv7 or 64 bits" % platform.machine())
elif sys.version_info >= (3, 12):
    print("on 32-bit Arm, LiteRT exists only for Python 3.11; use Raspberry Pi OS Bookworm or a 64-bit system")
else:
    print("armv7")
')

# NumPy and the runtime are there already, and left to itself pip would look for the wrong ones.
install_the_rest() {
    requirements=$("$python" -c '
import configparser, sys

config = configparser.ConfigParser()
config.read(sys.argv[1])
lines = config["options"]["install_requires"].strip().splitlines()
print(*(line for line in lines if not line.startswith(("ai-edge-litert", "tflite-runtime", "numpy"))))
' "$checkout/setup.cfg")
    # shellcheck disable=SC2086  # One word for each requirement.
    run "$folder/bin/python" -m pip install $requirements
    run "$folder/bin/python" -m pip install --no-deps "$checkout"
}

case $kind in
    64-bit)
        run "$python" -m venv "$folder"
        run "$folder/bin/python" -m pip install "$checkout"
        ;;
    armv7)
        # PyPI has no NumPy built for ARMv7, so the system's own is used.
        "$python" -c 'import numpy' 2> /dev/null || fail "install NumPy first: sudo apt install python3-numpy"
        run "$python" -m venv --system-site-packages "$folder"
        run "$folder/bin/python" -m pip install tflite-runtime==2.14.0 'numpy<2'
        install_the_rest
        ;;
    termux)
        run pkg install -y python-numpy python-tflite-runtime
        for library in $libraries; do
            run pkg install -y "python-$library"
        done
        run "$python" -m venv --system-site-packages "$folder"
        install_the_rest
        ;;
    *) fail "$kind" ;;
esac
for library in $libraries; do
    run "$folder/bin/python" -m pip install "$(grep -o -m 1 "$library>=.*" "$checkout/setup.cfg")"
done
run "$folder/bin/python" -c 'from pocketfed.runtime.litert import installed_runtime; installed_runtime()'
$dry_run || echo "Installed. Start the device with: $folder/bin/pocketfed device --help"

#!/bin/sh
# Makes an Android phone or emulator a pocketfed device. Run it in Termux, from pocketfed's checkout:
#
#   deploy/termux.sh JOIN_FILE DATA [BROKER_URL]
#
# It writes ~/.termux/boot/pocketfed, which the Termux:Boot app runs at every start.
set -eu

[ $# -eq 2 ] || [ $# -eq 3 ] || { echo "usage: termux.sh JOIN_FILE DATA [BROKER_URL]" >&2; exit 2; }
for path in "$1" "$2"; do
    [ -e "$path" ] || { echo "termux.sh: there is no $path" >&2; exit 1; }
done
folder=$HOME/pocketfed-device
boot=$HOME/.termux/boot/pocketfed

if [ ! -x "$folder/bin/pocketfed" ]; then
    pkg install -y python termux-api
    "$(dirname "$0")/../scripts/install-device.sh" --extras images,privacy "$folder"
fi
# The user's words go into files, never into the script, so that no character in them can be a command.
install -m 600 "$1" "$folder/join.json"
python3 - "$1" "$folder" << 'END'
import json, os, pathlib, shutil, sys

source, folder = map(pathlib.Path, sys.argv[1:])
os.umask(0o077)
try:  # A client's certificate and key are named relative to the join file, so they move with it.
    join = json.loads(source.read_bytes())
    for key in filter(join.get, ("certificate_file", "key_file")):
        shutil.copyfile(source.parent / join[key], folder / key)
        join[key] = key
except (OSError, ValueError) as fault:
    sys.exit(f"termux.sh: {source}: {fault}")
(folder / "join.json").write_text(json.dumps(join))
END
ln -sfn "$(realpath "$2")" "$folder/data"
printf '%s' "${3:-}" > "$folder/broker"

mkdir -p "$(dirname "$boot")"
cat > "$boot" << 'END'
#!/bin/sh
cd "$HOME/pocketfed-device" || exit
termux-wake-lock
broker=$(cat broker)
while true; do
    bin/pocketfed device --join join.json --data "$(realpath data)" ${broker:+--broker "$broker"} \
        --when "termux-battery-status | grep -q '\"PLUGGED_'"
    sleep 30
done
END
chmod +x "$boot"
echo "Android 12 and later kill busy Termux processes; docs/phones.md says how to turn that off."
echo "Start it now with: $boot"

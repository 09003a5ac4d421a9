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
    pkg install -y python python-cryptography termux-api
    "$(dirname "$0")/../scripts/install-device.sh" "$folder"
fi
# The user's words go into files, never into the script, so that no character in them can be a command.
install -m 600 "$1" "$folder/join.json"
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
echo "Start it now with: $boot"

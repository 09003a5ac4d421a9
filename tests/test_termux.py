"""The Termux script, with stand-ins for Android's commands."""

import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "deploy" / "termux.sh"


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_the_boot_script_passes_awkward_paths_as_text_and_trains_only_when_plugged_in(tmp_path):
    data, join = tmp_path / "my $(data); 'file'.csv", tmp_path / "join.json"
    data.touch()
    join.write_text("{}")
    program(tmp_path / "pocketfed-device/bin/pocketfed", 'printf "%s\\n" "$@"')
    program(tmp_path / "bin/termux-wake-lock", "")
    program(tmp_path / "bin/termux-battery-status", 'echo "{\\"plugged\\": \\"$PLUG\\"}"')
    program(tmp_path / "bin/sleep", "kill $PPID")
    environment = os.environ | {"HOME": str(tmp_path), "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}

    subprocess.run([SCRIPT, join, data, "mqtts://10.0.2.2"], env=environment, check=True, capture_output=True)
    boot = subprocess.run(
        [tmp_path / ".termux/boot/pocketfed"], env=environment, capture_output=True, text=True
    )

    *arguments, check = boot.stdout.splitlines()
    assert arguments == [
        "device",
        "--join",
        "join.json",
        "--data",
        str(data),
        "--broker",
        "mqtts://10.0.2.2",
        "--when",
    ]
    assert (tmp_path / "pocketfed-device/join.json").stat().st_mode & 0o077 == 0
    for plug, status in ("PLUGGED_AC", 0), ("UNPLUGGED", 1):
        assert subprocess.call(check, shell=True, env=environment | {"PLUG": plug}) == status

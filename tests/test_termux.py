"""The Termux script, with stand-ins for Android's commands."""

import os
import subprocess
from pathlib import Path

from pocketfed.broker.transport.address import resolve_access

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


def test_a_join_files_certificate_and_key_go_with_it(tmp_path):
    (given := tmp_path / "Download").mkdir()
    (given / "phone.crt").write_text("the certificate")
    (given / "phone.key").write_text("the key")
    (given / "join.json").write_text(
        '{"broker": "b", "certificate_file": "phone.crt", "key_file": "phone.key"}'
    )
    program(tmp_path / "pocketfed-device/bin/pocketfed", "")
    environment = os.environ | {"HOME": str(tmp_path)}
    subprocess.run([SCRIPT, given / "join.json", tmp_path], env=environment, check=True, capture_output=True)
    given.rename(tmp_path / "Deleted")
    access = resolve_access(broker=None, join=tmp_path / "pocketfed-device/join.json", fleet=None)
    assert Path(access.certificate_file).read_text() == "the certificate"
    assert Path(access.key_file).read_text() == "the key"
    assert Path(access.key_file).stat().st_mode & 0o077 == 0

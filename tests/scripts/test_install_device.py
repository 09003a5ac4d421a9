"""Runs the script for real, on a Python that passes for another machine's and only records installs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PURE = "paho-mqtt>=2.2,<3"

DISGUISE = """
import platform, sys, sysconfig
sys.maxsize = 2 ** ({bits} - 1) - 1
sys.version_info = {version}
sysconfig.get_config_var = lambda name: {abi!r}
platform.machine = lambda: {machine!r}
if "android" in {abi!r}:
    sys.getandroidapilevel = lambda: 24
del sys.argv[0]
exec(sys.argv[0])
"""
RECORDER = '#!/bin/sh\necho "$(basename "$0") $*" >> "$LOG"\nexit "${STATUS:-0}"\n'
PYTHON = f"""#!/bin/sh
if [ "$1" = -c ]; then
    shift
    [ "$1" != "import numpy" ] || exit "${{NO_NUMPY:-0}}"
    exec "{sys.executable}" -c "$DISGUISE" "$@"
fi
echo "python3 $*" >> "$LOG"
for folder; do :; done
mkdir -p "$folder/bin" && cp "$(dirname "$0")/pkg" "$folder/bin/python"
"""

PI_32 = {"bits": 32, "abi": "arm-linux-gnueabihf", "machine": "armv7l"}


@pytest.fixture
def install(tmp_path):
    def install(*arguments, bits=64, abi="x86_64-linux-gnu", machine="x86_64", version=(3, 11), **variables):
        for name, content in ("python3", PYTHON), ("pkg", RECORDER):
            (tmp_path / name).write_text(content)
            (tmp_path / name).chmod(0o755)
        (log := tmp_path / "log").touch()
        variables |= {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "HOME": str(tmp_path / "my home"),
            "LOG": str(log),
            "DISGUISE": DISGUISE.format(bits=bits, abi=abi, machine=machine, version=version),
        }
        script = CHECKOUT / "scripts/install-device.sh"
        result = subprocess.run([script, *arguments], env=variables, capture_output=True, text=True)
        return result, log.read_text()

    return install


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_a_64_bit_system_takes_the_package_as_it_is(install, tmp_path, machine):
    result, log = install(machine=machine, abi=f"{machine}-linux-gnu", version=(3, 13))
    assert result.returncode == 0
    assert log.splitlines()[:2] == [
        f"python3 -m venv {tmp_path}/my home/pocketfed-device",
        f"python -m pip install {CHECKOUT}",
    ]


@pytest.mark.parametrize("machine", ["armv7l", "aarch64"])
def test_a_32_bit_pi_gets_tflite_runtime_whatever_its_kernel(install, machine):
    result, log = install(**PI_32 | {"machine": machine})
    assert result.returncode == 0
    assert "venv --system-site-packages" in log and "install tflite-runtime==2.14.0 numpy<2\n" in log
    assert PURE in log and f"--no-deps {CHECKOUT}\n" in log and "ai-edge" not in log


def test_termux_uses_its_own_packages(install):
    result, log = install(abi="aarch64-linux-android", machine="aarch64", version=(3, 12))
    assert result.returncode == 0
    first, rest = log.split("\n", 1)
    assert first == "pkg install -y python-numpy python-tflite-runtime"
    assert "--system-site-packages" in rest and PURE in rest and "--no-deps" in rest
    assert not any(name in rest for name in ("numpy", "tflite", "ai-edge", "#"))


@pytest.mark.parametrize(
    ("system", "message"),
    [
        ({"version": (3, 9)}, "3.11 or later, and this is 3.9"),
        (PI_32 | {"version": (3, 13)}, "only for Python 3.11"),
        (PI_32 | {"machine": "armv6l"}, "no build for this 32-bit machine (armv6l)"),
        (PI_32 | {"NO_NUMPY": "1"}, "apt install python3-numpy"),
        ({"bits": 32, "abi": "i386-linux-gnu", "machine": "i686"}, "no build"),
        ({"PYTHON": "python0"}, "there is no python0"),
    ],
)
def test_what_cannot_work_is_refused_before_any_change(install, system, message):
    result, log = install(**system)
    assert (result.returncode, log, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize("system", [{}, PI_32, {"abi": "aarch64-linux-android"}])
def test_extras_add_only_what_a_device_uses(install, tmp_path, system):
    result, log = install("--extras", "images,privacy", tmp_path / "folder", **system)
    assert result.returncode == 0
    assert "pip install pillow>=" in log and "pip install cryptography>=" in log and "accounting" not in log
    is_termux = "android" in system.get("abi", "")
    assert ("pkg install -y python-pillow\npkg install -y python-cryptography\n" in log) == is_termux


@pytest.mark.parametrize(("options", "message"), [("--extras", "usage"), ("--extras=imgs", "not imgs")])
def test_a_wrong_extra_is_refused_before_any_change(install, options, message):
    result, log = install(options)
    assert (result.returncode, log) == (1, "")
    assert message in result.stderr


def test_a_folder_in_use_is_left_alone(install, tmp_path):
    result, log = install(tmp_path)
    assert (result.returncode, log) == (1, "")
    assert "is not empty" in result.stderr


def test_a_failed_step_stops_it(install):
    result, log = install(STATUS="1")
    assert (result.returncode, len(log.splitlines())) == (1, 2)
    assert "this step failed" in result.stderr and "Installed" not in result.stdout


def test_a_dry_run_only_prints(install):
    result, log = install("--dry-run", **PI_32)
    assert (result.returncode, log) == (0, "")
    assert "tflite-runtime" in result.stdout

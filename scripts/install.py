"""Installs pocketfed's workstation into the checkout's .venv: TensorFlow, Keras and TensorFlow Federated.

pip cannot do this in one step, because TFF's wheel asks for Linux x86-64 and for packages that no longer
install. The part of TFF that pocketfed uses is pure Python, and runs wherever TensorFlow does. So does the
part of KerasHub that loads pretrained backbones, without the tensorflow-text that KerasHub asks for.
"""

import argparse
import os
import platform
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
VENV = CHECKOUT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
SITE_PACKAGES = "Lib/site-packages" if os.name == "nt" else "lib/*/site-packages"

PYTHONS = ("3.11", "3.12", "3.13")
MACHINES = ("Linux x86_64", "Linux aarch64", "Darwin arm64", "Windows AMD64")
TFF_OPTIONS = ("--no-deps", "--require-hashes", "--python-platform", "x86_64-manylinux_2_31")
KERAS_HUB = "keras-hub==0.32.0"


def obstacle() -> str:
    """Why TensorFlow cannot be installed for this interpreter, or "" if it can."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    machine = f"{platform.system()} {platform.machine()}"
    if python not in PYTHONS:
        return f"The workstation needs Python {PYTHONS[0]} to {PYTHONS[-1]}, and this is {python}"
    if machine not in MACHINES or sys.maxsize < 2**32:
        return f"The workstation needs 64-bit Linux, Apple Silicon or x86-64 Windows, and this is {machine}"
    return ""


def can_update_venv() -> bool:
    """Whether .venv holds this workstation. The packages around TensorFlow 2.14 would break it."""
    found = [path.name for path in VENV.glob(f"{SITE_PACKAGES}/tensorflow-*.dist-info")]
    return bool(found) and not found[0].startswith("tensorflow-2.14.")


def run(program: str, *arguments: str) -> None:
    if status := subprocess.run([str(BIN / program), *arguments], cwd=CHECKOUT, check=False).returncode:
        sys.exit(status)


def install(*arguments: str) -> None:
    run("uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", str(VENV), *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dev", action="store_true", help="also install what the tests need")
    parser.add_argument(
        "--or-server", action="store_true", help="where TensorFlow cannot run, install the server extra alone"
    )
    options, reason = parser.parse_args(), obstacle()
    if reason and not options.or_server:
        sys.exit(f'{reason}. The coordinator needs no TensorFlow: pip install ".[server]"')
    if not can_update_venv():
        print(f"{'Replacing' if VENV.exists() else 'Creating'} {VENV}", flush=True)
        venv.create(VENV, clear=True, symlinks=os.name != "nt", with_pip=True)
    run("python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv")
    if reason:
        print(f"{reason}; installing pocketfed without it", flush=True)
        install("--editable", ".[server]")
    else:
        print("Installing pocketfed, TensorFlow and TensorFlow Federated (about 3 GB)", flush=True)
        install("--editable", ".[workstation,dev]" if options.dev else ".[workstation]")
        install("--no-deps", KERAS_HUB)
        install(*TFF_OPTIONS, "--requirement", "scripts/tff.txt")
    print(f"Installed {BIN / 'pocketfed'}")


if __name__ == "__main__":
    main()

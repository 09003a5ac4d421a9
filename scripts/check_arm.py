"""Runs a fleet of an x86-64, an aarch64 and an armv7 device over Mosquitto, and compares it with all x86-64.

    .venv/bin/python scripts/check_arm.py FOLDER

The Arm devices are the real `pocketfed device` on Debian's Python under qemu, so this checks results, not
speed. It needs Debian 12 with qemu-user-static and mosquitto. FOLDER keeps the downloads.
"""

import argparse
import configparser
import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT))

from tests.support.brokers import Mosquitto  # noqa: E402

POCKETFED = [sys.executable, "-c", "from pocketfed.cli.main import main; raise SystemExit(main())"]
PATIENCE = 900
TOLERANCE = 1e-4

EXPERIMENT = """
[model]
file = "model.py:build"
[data]
path = "train.npz"
test_path = "test.npz"
clients = 3
[training]
rounds = 2
fraction = 1.0
batch_size = 4
{optimizer}
[fleet]
quorum = 1.0
heartbeat = 60
deadline = 900
"""

# Some gradients here are zero but for rounding, which Adam's default epsilon would scale up to real steps.
OPTIMIZERS = {
    "sgd": "learning_rate = 0.02",
    "adam": 'optimizer = "adam"\nepsilon = 1e-3',
}

# A little of everything, so that each runtime has to run every kind of op that the compiler writes.
MODEL = """
import keras
from keras import layers as L

def build():
    image = keras.Input((28, 28, 1))
    x = L.MaxPool2D(3, 2, "same")(L.Conv2D(24, 3, 1, "same", activation="relu")(image))
    x = L.AvgPool2D(2)(L.BatchNormalization()(L.Conv2D(32, 5, padding="same")(x)))
    x = L.Reshape((4, 32))(L.SeparableConv2D(8, 3, 2, "same", activation="gelu")(x))
    x += L.Embedding(2, 32)(keras.ops.cast(image[:, 10:18:2, 14, 0] > 0.5, "int32"))
    x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 4)(x, x))
    x = L.GRU(8)(L.LSTM(8, return_sequences=True)(L.Dropout(0.2)(x)))
    return keras.Model(image, L.Dense(10, "softmax")(x))
"""


@dataclass(frozen=True)
class Machine:
    debian: str
    qemu: str
    cpu: str
    wheel_platforms: tuple[str, ...]
    wheels: tuple[str, ...]
    cpuinfo: str  # The runtimes read /proc/cpuinfo, and qemu 7.2 would show them the host's.


MACHINES = {
    "aarch64": Machine(
        "arm64",
        "qemu-aarch64-static",
        "cortex-a72",
        ("manylinux_2_27_aarch64", "manylinux_2_28_aarch64"),
        ("ai-edge-litert", "numpy"),
        "Features\t: fp asimd evtstrm crc32 cpuid\nCPU architecture: 8\nCPU part\t: 0xd08",
    ),
    "armv7": Machine(
        "armhf",
        "qemu-arm-static",
        "cortex-a7",
        ("manylinux_2_34_armv7l", "manylinux2014_armv7l"),
        ("tflite-runtime==2.14.0",),
        "Features\t: half thumb fastmult vfp edsp neon vfpv3 tls vfpv4 idiva idivt vfpd32\n"
        "CPU architecture: 7\nCPU part\t: 0xc07",
    ),
}


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def unpack_system(machine: Machine, root: Path) -> None:
    """Debian's Python and NumPy, and the wheels that a device needs, without touching this system's apt."""
    state = root / "apt"
    for folder in "lists/partial", "archives/partial":
        (state / folder).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = [f"APT::Architecture={machine.debian}", f"APT::Architectures={machine.debian}"]
    settings += [f"Dir::State={state}", f"Dir::State::status={state}/status", f"Dir::Cache={state}"]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", "python3-numpy", "libstdc++6")
    for package in state.glob("archives/*.deb"):
        run("dpkg", "-x", package, root)
    for link in (path for path in root.rglob("*") if path.is_symlink()):
        if (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(root / target.relative_to("/"))
    run(
        *(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--only-binary=:all:", "--upgrade"),
        *("--target", root / "wheels", *(f"--platform={name}" for name in machine.wheel_platforms)),
        *(*machine.wheels, "paho-mqtt", "filelock", "platformdirs", "tqdm"),
    )
    (root / "proc").mkdir(exist_ok=True)
    processors = (
        f"processor\t: {n}\nCPU implementer\t: 0x41\n{machine.cpuinfo}\n\n" for n in range(os.cpu_count())
    )
    (root / "proc/cpuinfo").write_text("".join(processors))


def emulated_python(machine: Machine, root: Path, code: Path) -> Path:
    if not (root / "proc/cpuinfo").exists():
        unpack_system(machine, root)
    libraries = ":".join(str(path) for name in ("blas", "lapack") for path in root.glob(f"usr/lib/*/{name}"))
    variables = [f"PYTHONHOME={root}/usr", f"PYTHONPATH={code}:{root}/wheels", f"LD_LIBRARY_PATH={libraries}"]
    command = [machine.qemu, "-L", root, "-cpu", machine.cpu]
    command += [*(word for each in variables for word in ("-E", each)), root / "usr/bin/python3.11"]
    launcher = root / "python"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def link_package(code: Path) -> None:
    """This checkout, nested as it is once installed."""
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    top, *nested = (
        CHECKOUT / line.split()[-1] for line in setup["options"]["package_dir"].strip().splitlines()
    )
    (code / "pocketfed").mkdir(parents=True)
    for path in *top.iterdir(), *nested:
        (code / "pocketfed" / path.name).symlink_to(path)


def export(work: Path, optimizer: str) -> None:
    sample = np.load(CHECKOUT / "inputs/datasets/mnist_sample/test.npz")
    rows = np.random.default_rng(0).permutation(len(sample["y"]))
    for name, part in ("train", rows[:30]), ("test", rows[30:80]):
        np.savez(
            work / name, x=sample["x"][part].reshape(-1, 28, 28, 1) / np.float32(255), y=sample["y"][part]
        )
    (work / "experiment.toml").write_text(EXPERIMENT.format(optimizer=OPTIMIZERS[optimizer]))
    (work / "model.py").write_text(MODEL)
    run(*POCKETFED, "export", work, "--out", work / "plan")
    run(*POCKETFED, "split", work, "--out", work / "data")


def federate(work: Path, name: str, pythons: list[Path | str], broker: str) -> np.ndarray:
    """The weights after all rounds, with one device on each of `pythons`."""
    out, fleet = work / name, ["--broker", broker, "--fleet", name]
    commands = [[*POCKETFED, "serve", work / "plan", "--out", out, *fleet]]
    for python, data in zip(pythons, sorted((work / "data/clients").iterdir()), strict=True):
        own = ["--id", data.stem, "--data", data, "--state", work / f"{name}-{data.stem}"]
        commands.append([python, *POCKETFED[1:], "device", *own, *fleet])
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command)) for command in commands]
        for process in processes:
            stack.callback(process.kill)
        for process in reversed(processes):
            if process.wait(PATIENCE):
                sys.exit(f"failed: {process.args}")
    clients = [json.loads(line)["clients"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    if clients != [3, 3]:
        sys.exit(f"all three devices should have counted in both rounds, but these did: {clients}")
    return flat(out / "weights.npz")


def flat(path: Path) -> np.ndarray:
    return np.concatenate([array.ravel() for array in np.load(path).values()])


def compare(work: Path, optimizer: str, arm_pythons: list[Path]) -> float:
    """How far the mixed fleet ends from the x86-64 one, relative to the largest change in a weight."""
    work.mkdir()
    export(work, optimizer)
    with Mosquitto.open_to_all(work) as broker:
        expected = federate(work, "x86", [sys.executable] * 3, broker.url)
        found = federate(work, "mixed", [sys.executable, *arm_pythons], broker.url)
    gap = np.abs(found - expected).max() / np.abs(expected - flat(work / "plan/initial.npz")).max()
    print(
        f"{optimizer}: the two fleets' weights differ by {gap:.1e} of the largest change that training made.",
        flush=True,
    )
    return float(gap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        link_package(work / "code")
        pythons = [
            emulated_python(machine, folder / name, work / "code") for name, machine in MACHINES.items()
        ]
        describe = (
            "import platform, numpy; from pocketfed.runtime.litert import installed_runtime;"
            "print(platform.machine(), installed_runtime().__package__, 'NumPy', numpy.__version__)"
        )
        for python in sys.executable, *pythons:
            print(run(python, "-c", describe), end="", flush=True)
        gaps = [compare(work / optimizer, optimizer, pythons) for optimizer in OPTIMIZERS]
    sys.exit(0 if all(gap <= TOLERANCE for gap in gaps) else 1)


if __name__ == "__main__":
    main()

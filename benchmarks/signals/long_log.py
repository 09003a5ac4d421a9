"""A device with ten million readings: what joining a fleet costs it, and then one more hour of readings.

Usage: python benchmarks/signals/long_log.py [READINGS]    (Linux only, since it reads /proc)
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pocketfed
from pocketfed.inputs.local import LocalData
from pocketfed.runtime.plan import read_manifest

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.brokers import Mosquitto
from tests.support.fleets import Commands

HOUR = 50 * 3600
_CELLS = np.random.default_rng(0).normal(size=(HOUR, 3))
_RESTS = [f",{x:.4f},{y:.4f},{z:.4f},{'abc'[at // 3000 % 3]}\n" for at, (x, y, z) in enumerate(_CELLS)]


def append(log: Path, start: int, end: int) -> None:
    with log.open("a") as file:
        file.write("timestamp,x,y,z,activity\n" * (start == 0))
        file.writelines(f"{1_700_000_000_000 + 20 * at}{_RESTS[at % HOUR]}" for at in range(start, end))


def usage(pid: int | str) -> tuple[float, float, float]:
    """Returns a process's seconds of CPU, and its peak memory and bytes read in MB."""
    process = Path(f"/proc/{pid}")
    ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    peak = re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]
    read = re.search(r"rchar: (\d+)", (process / "io").read_text())[1]
    return sum(map(int, ticks)) / 100, int(peak) * 1024 / 1e6, int(read) / 1e6


def main(folder: Path, readings: int) -> None:
    sample, log = folder / "sample.csv", folder / "log.csv"
    append(sample, 0, 30_000)
    append(log, 0, readings)
    pocketfed.init(folder, data=sample, label="activity")
    pocketfed.export(folder, folder / "plan")
    print(f"{readings:,} readings, {log.stat().st_size / 1e6:.0f} MB")
    with Mosquitto.open_to_all(folder) as broker, Commands(folder) as commands:
        commands.start("serve", folder / "plan", "--broker", broker.url, "--out", folder / "run")
        started, device = time.monotonic(), commands.device("long", log, "--broker", broker.url)
        status = folder / "run" / "status.json"  # A device is "joining" until it has read its data.
        while not (status.exists() and re.search(r'"state":\s*"online"', status.read_text())):
            assert device.poll() is None, device.log()
            time.sleep(0.2)
        seconds, peak, _ = usage(device.pid)
        print(f"joined in {time.monotonic() - started:.1f} s ({seconds:.1f} s of CPU), peak {peak:.0f} MB")

    manifest, data = read_manifest(folder / "plan"), LocalData(log)
    before, size = len(data.load(manifest.schema, manifest.model).train), log.stat().st_size
    append(log, readings, readings + HOUR)
    start = usage("self")
    added = len(data.load(manifest.schema, manifest.model).train) - before
    seconds, _, read = np.subtract(usage("self"), start)
    print(
        f"one more hour, {(log.stat().st_size - size) / 1e6:.1f} MB: {read:.1f} MB read, "
        f"{seconds:.2f} s of CPU, {added:,} new training windows"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 10**7)

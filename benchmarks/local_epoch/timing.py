"""The part that all contenders share. Each runs in a process of its own, and trains an epoch when told to."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

LEARNING_RATE = 0.01
SHORTEST_TURN = 0.2  # Seconds. Short epochs are repeated.


def serve(epoch: Callable[[], float]) -> None:
    """`epoch` trains from the initial weights, reads the new ones out, and returns the mean loss."""
    for _ in sys.stdin:
        wall, cpu, losses = time.perf_counter(), time.process_time(), []
        while time.process_time() - cpu < SHORTEST_TURN:
            losses.append(epoch())
        spent = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
        times = {clock: seconds / len(losses) for clock, seconds in spent.items()}
        print(json.dumps(times | {"loss": losses[-1], "megabytes": peak_megabytes()}), flush=True)


def peak_megabytes() -> float:
    # Unlike getrusage, this does not count the parent's memory from before the exec.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return int(peak.split()[1]) * 1024 / 1e6

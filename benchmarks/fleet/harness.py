"""A real fleet on this machine: Mosquitto, `pocketfed serve` and devices, each a process of its own."""

import contextlib
import itertools
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pocketfed
from pocketfed.broker.transport.address import Access
from pocketfed.core.settings import ModelSettings, Settings
from pocketfed.local.rehearsal import start_devices

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.brokers import Mosquitto
from tests.support.fleets import POCKETFED, Commands

WARM_UP_ROUNDS = 2


@dataclass
class Timed:
    seconds: float  # The median from one commit to the next.
    coordinator_seconds: float  # Its processor time in a round.
    coordinator_megabytes: float
    run: pocketfed.Run


def mnist(data: Path, **changes: object) -> pocketfed.Experiment:
    """The paper's 2NN, E=1, B=10 and 100 clients. Write a key's dot as two underscores."""
    experiment = pocketfed.Experiment(Settings(model=ModelSettings(name="2nn")))
    experiment = experiment.changed({"data": {"name": "mnist", "dir": str(data / "mnist")}})
    return experiment.changed({key.replace("__", "."): value for key, value in changes.items()})


def time_fleet(experiment: pocketfed.Experiment, folder: Path, *, hosts: int | None = None) -> Timed:
    """Each device is a `pocketfed device` process, unless they are to share so many `hosts`."""
    pocketfed.export(experiment, folder / "plan")
    files = list(pocketfed.split(experiment, folder / "data").clients.items())
    with (
        Mosquitto.open_to_all(folder) as broker,
        Commands(folder) as commands,
        contextlib.ExitStack() as stack,
    ):
        for name, path in [] if hosts else files:
            commands.device(name, path, "--broker", broker.url)
        for host in range(hosts or 0):
            stack.enter_context(
                start_devices(dict(files[host::hosts]), Access(broker=broker.url), folder / "state")
            )
        line = [*POCKETFED, "serve", folder / "plan", "--broker", broker.url, "--out", folder / "run"]
        serve = subprocess.Popen(line, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
        stack.callback(serve.kill)
        samples = [_sample(serve.pid) for text in serve.stderr if re.match(r"round \d+: (?!rej)", text)]
        if serve.wait():
            sys.exit("the coordinator failed")
    ends, processor, peaks = zip(*samples[WARM_UP_ROUNDS - 1 : -1], strict=True)
    seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))
    peak = max(*peaks, samples[-1][2])
    return Timed(
        seconds, (processor[-1] - processor[0]) / (len(ends) - 1), peak, pocketfed.Run(folder / "run")
    )


def _sample(pid: int) -> tuple[float, float, float]:
    now, process = time.monotonic(), Path(f"/proc/{pid}")
    ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    peak = re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())
    return now, sum(map(int, ticks)) / 100, int(peak[1]) / 1000 if peak else 0.0

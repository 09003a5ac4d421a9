"""Train ten devices on a sample of MNIST through an embedded MQTT broker. It needs no network.

Where TensorFlow Federated is installed, the same experiment is also simulated, for comparison.
With --phone, a phone or Android's emulator records gestures, trains on them, and recognises them.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pocketfed import extras
from pocketfed.broker.setup.links import DEFAULT_PORT, link
from pocketfed.broker.transport.address import Access
from pocketfed.cli.options import Option
from pocketfed.cli.progress import print_table, showing_progress, size
from pocketfed.commands.gateway import serving_phones
from pocketfed.commands.serve import serve
from pocketfed.commands.simulate import simulate
from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import read_experiment
from pocketfed.federated.round_metrics import Observer, RoundMetrics
from pocketfed.federated.runs.folder import Run
from pocketfed.inputs.federation import load_federation
from pocketfed.local.rehearsal import Child, run_rehearsal
from pocketfed.runtime.plan import read_plan

QUICKSTART = Path(__file__).parent.parent / "quickstart"
GESTURES = QUICKSTART / "gestures"  # The plan of examples/gestures.


@dataclass(frozen=True)
class Demo:
    """The two runs of the demo. `simulation` is None where TFF is not installed."""

    fleet: Run
    simulation: Run | None


def demo(out: str | Path, *, observer: Observer | None = None) -> Demo:
    """Train ten devices on the MNIST sample over an embedded broker, into `out`. It needs no network."""
    extras.require("server")
    observer, out = observer or Observer(), Path(out)
    experiment = read_experiment(QUICKSTART / "experiment.toml")
    run_rehearsal(read_plan(QUICKSTART / "plan"), load_federation(experiment), out / "fleet", None, observer)
    simulation = (
        simulate(experiment, out / "simulation", observer=observer) if extras.has("workstation") else None
    )
    return Demo(Run(out / "fleet"), simulation)


def main(
    out: Annotated[Path | None, Option("DIR", "keep the runs here (default: discard them)")] = None,
    phone: Annotated[bool, Option("--phone", "learn gestures on a phone, until Ctrl-C")] = False,
    port: Annotated[int | None, Option("PORT", f"with --phone, the page's (default: {DEFAULT_PORT})")] = None,
) -> None:
    if phone:
        _phone_demo(out, port or DEFAULT_PORT)
        return
    if port is not None:
        raise PocketfedError("--port is for the phone's page; add --phone")
    print(
        "Ten devices, 400 MNIST images each (LeCun, Cortes and Burges). Only weights leave a device.",
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="pocketfed-") as scratch:
        with showing_progress(logs_rounds=False) as progress:
            runs = demo(out or scratch, observer=progress)
        columns = {"fleet": runs.fleet.metrics()}
        if runs.simulation is not None:
            columns["simulated"] = runs.simulation.metrics()
    heading = ["round", *(cell for name in columns for cell in (f"{name} accuracy", "up", "down"))]
    rounds = zip(*columns.values(), strict=True)
    print_table(
        [heading, *([str(row[0].round), *(cell for m in row for cell in _cells(m))] for row in rounds)]
    )
    print(f"The fleet ended at {columns['fleet'][-1].test_accuracy:.1%} test accuracy.")
    print(
        f"The experiment is {QUICKSTART / 'experiment.toml'}; `pocketfed init` starts one for your own data."
    )


def _phone_demo(out: Path | None, port: int) -> None:
    """The embedded broker has no logins, so the page is served on loopback only, and reached through adb."""
    extras.require("server")
    with (
        tempfile.TemporaryDirectory(prefix="pocketfed-") as scratch,
        showing_progress(logs_rounds=False) as progress,
        Child("the embedded broker", {"role": "broker"}) as broker,
    ):
        access = Access(broker=broker.first_line(), id="phone")
        with serving_phones(access, f"127.0.0.1:{port}") as url:
            address = link(url, access)
            print(
                "Start the emulator, or plug in a phone that has USB debugging on. Then run:\n"
                f"  adb reverse tcp:{port} tcp:{port}\n"
                f"  adb shell \"am start -a android.intent.action.VIEW -d '{address}'\"\n"
                "On the phone, tap Join, record two or three gestures, and tap Try it. Ctrl-C ends the demo.",
                flush=True,
            )
            run = Path(out or scratch) / "gestures"
            serve(GESTURES, run, broker=access.broker, forever=True, observer=progress)


def _cells(metrics: RoundMetrics) -> tuple[str, str, str]:
    return f"{metrics.test_accuracy:.1%}", size(metrics.bytes_up or 0), size(metrics.bytes_down or 0)

"""`pocketfed.demo`."""

from dataclasses import dataclass
from pathlib import Path

from pocketfed import extras
from pocketfed.local.rehearsal import run_rehearsal
from pocketfed.models.data.federation import load_federation
from pocketfed.models.experiment.file import read_experiment
from pocketfed.models.plan.folder import read_plan
from pocketfed.models.runs.folder import Run
from pocketfed.models.runs.observer import Observer
from pocketfed.operations.simulate import simulate

QUICKSTART = Path(__file__).parent.parent / "quickstart"


@dataclass(frozen=True)
class Demo:
    """`simulation` is None where TFF is not installed."""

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

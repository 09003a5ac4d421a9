"""`pocketfed.demo`."""

from dataclasses import dataclass
from pathlib import Path

from pocketfed import extras
from pocketfed.core.experiment import read_experiment
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run
from pocketfed.inputs.federation import load_federation
from pocketfed.local.rehearsal import run_rehearsal
from pocketfed.operations.simulate import simulate
from pocketfed.runtime.plan import read_plan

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

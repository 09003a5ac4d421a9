"""`pocketfed.simulate`."""

from pathlib import Path
from typing import Any

from pocketfed.models.errors import PocketfedError
from pocketfed.models.experiment.file import Experiment, as_experiment
from pocketfed.models.runs.folder import Run, RunRecord
from pocketfed.models.runs.observer import Observer
from pocketfed.models.runs.writer import open_run
from pocketfed.workstation import prepare

_CENTRAL = {"data.partition": "iid", "data.clients": 1, "fleet.min_devices": 1}


def simulate(
    experiment: str | Path | Experiment,
    out: str | Path,
    *,
    central: bool = False,
    clients: Any = None,
    test: Any = None,
    threads: int | None = None,
    observer: Observer | None = None,
) -> Run:
    """Simulate an experiment in this process, or resume the simulation in `out`.

    With `central`, one client holds all the data: plain SGD, as a baseline. `clients` is a
    `tff.simulation.datasets.ClientData` to use in place of the experiment's data, and `test` another, or a
    `tf.data.Dataset`. `threads` clients train at once, by default one on each core.
    """
    observer = observer or Observer()
    experiment = as_experiment(experiment).changed(_CENTRAL if central else {})
    setup = prepare(experiment, observer, clients=clients, test=test)
    settings, data = setup.settings, setup.federation
    is_scored = data.source.test is not None or (data.schema.holds_back and not settings.privacy.is_on)
    if settings.training.target_accuracy is not None and not is_scored:
        raise PocketfedError(
            "training.target_accuracy has no effect with nothing to score on; add a test set"
        )
    from pocketfed.tff_pipeline import export, simulator

    plan, federation = export.make_plan(setup), setup.federation
    record = RunRecord.of("simulation", federation.test(plan.manifest.model), federation.label_mix())
    with open_run(Path(out), plan, record) as run:
        simulator.simulate(setup, run, observer, threads=threads)
    return Run(out)

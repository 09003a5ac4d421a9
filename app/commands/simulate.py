"""Simulate an experiment with TensorFlow Federated, in this process and with no open port.

Run it again with the same --out to resume, or to add rounds.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pocketfed.cli.options import Changes, ExperimentSource, Option, RunFolder, read_changed
from pocketfed.cli.progress import print_outcome, showing_progress
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import Experiment, as_experiment
from pocketfed.core.settings import FleetSettings, Settings
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import CHECKPOINT, Run, RunRecord
from pocketfed.federated.runs.writer import open_run
from pocketfed.workstation import prepare

if TYPE_CHECKING:
    from pocketfed.tff_pipeline.process import FedAvgProcess

_PARTITION_KEYS = ("shards_per_client", "alpha", "imbalance", "max_clients")


def simulate(
    experiment: ExperimentSource,
    out: RunFolder,
    *,
    central: Annotated[bool, Option("--central", "pool all the data: plain SGD, as a baseline")] = False,
    follow_up: Annotated[
        bool, Option("--no-follow-up", "do not score unseen clients and personalised models", const=False)
    ] = True,
    clients: Any = None,
    test: Any = None,
    threads: Annotated[int | None, Option("N", "clients at once (default: one a core)")] = None,
    observer: Observer | None = None,
) -> Run:
    """Simulate an experiment in this process, or resume the simulation in `out`.

    With `central`, one client holds all the data: plain SGD, as a baseline. `clients` is a
    `tff.simulation.datasets.ClientData` to use in place of the experiment's data, and `test` another, or a
    `tf.data.Dataset`. `threads` clients train at once, by default one on each core. With `follow_up`, data
    that names its clients is also scored on clients that were never trained on, and with personalised models.
    """
    observer = observer or Observer()
    experiment = as_experiment(experiment)
    if central:
        experiment = Experiment(_central(experiment.settings, Path(out)), experiment.folder)
        clients = None if clients is None else _pooled(clients)
    if (Path(out) / CHECKPOINT).is_file():
        experiment = _split_as_before(experiment, Run(out))
    setup = prepare(experiment, observer, clients=clients, test=test, out=Path(out))
    settings, data = setup.settings, setup.federation
    is_scored = data.source.test is not None or (data.schema.has_validation and not settings.privacy.is_on)
    if settings.training.targets and not is_scored:
        key = "target" if settings.training.target else "target_accuracy"
        raise PocketfedError(f"training.{key} has no effect with nothing to score on; add a test set")
    from pocketfed.tff_pipeline import export, simulator
    from pocketfed.tff_pipeline.follow_up import add_follow_up

    plan, federation = export.make_plan(setup), setup.federation
    record = RunRecord.of("simulation", federation.test(plan.manifest.model), federation.label_mix())
    with open_run(Path(out), plan, record) as run:
        simulator.simulate(setup, run, observer, threads=threads)
        if follow_up:
            add_follow_up(setup, run, observer, threads=threads)
    return Run(out)


def _split_as_before(experiment: Experiment, run: Run) -> Experiment:
    """A run that began with a split row by row has to keep it, even if the rows are in time order."""
    settings = experiment.settings
    if run.manifest().schema.block is not None or settings.data.split or settings.data.block:
        return experiment
    data = dataclasses.replace(settings.data, split="random")
    return Experiment(dataclasses.replace(settings, data=data), experiment.folder)


def _central(settings: Settings, out: Path) -> Settings:
    """Returns the settings for central SGD: the model, the data and SGD's own, with defaults for the rest."""
    unset = {key: getattr(DataSettings, key) for key in _PARTITION_KEYS}
    # Bounds have no other client to compare with, but a run that began with them has to keep them.
    bounds = (out / CHECKPOINT).is_file() and Run(out).manifest().settings.fleet.bounds
    return Settings(
        model=settings.model,
        data=dataclasses.replace(settings.data, partition="iid", clients=1, **unset),
        training=dataclasses.replace(settings.training, proximal=0.0),
        fleet=FleetSettings(min_devices=1, bounds=bounds),
    )


def _pooled(clients: Any) -> Any:
    everything = clients.create_tf_dataset_from_all_clients(seed=0)
    return clients.from_clients_and_tf_fn(["0"], lambda _: everything)


def learning_process(experiment: str | Path | Experiment, *, clients: Any = None) -> "FedAvgProcess":
    """Return an experiment's FedAvg as a `tff.learning.templates.LearningProcess`, to step yourself.

    `clients` is a `tff.simulation.datasets.ClientData` to use in place of the experiment's data.
    """
    setup = prepare(experiment, Observer(), clients=clients)
    from pocketfed.tff_pipeline.process import FedAvgProcess

    return FedAvgProcess(setup)


def main(experiment: Path, changes: Changes = (), **options: Any) -> None:
    with showing_progress() as progress:
        run = simulate(read_changed(experiment, changes), **options, observer=progress)
    print_outcome(run)

"""Loads an experiment's data and then TensorFlow, for every command that starts from an experiment."""

import contextlib
import gc
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.experiment import Experiment, as_experiment
from pocketfed.extras import require
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import CHECKPOINT, Run
from pocketfed.inputs.federation import Federation, load_federation

if TYPE_CHECKING:
    from pocketfed.tff_pipeline.setup import Setup

log = logging.getLogger("pocketfed")


def prepare(
    experiment: str | Path | Experiment,
    observer: Observer,
    *,
    clients: Any = None,
    test: Any = None,
    out: Path | None = None,
) -> "Setup":
    """Returns the experiment ready to run. TFF is slow to import, so the file and data are checked first."""
    experiment = as_experiment(experiment)
    if (
        out is not None
        and (out / CHECKPOINT).is_file()
        and _ignored_compile(Run(out))
        and experiment.settings.model.file
    ):
        experiment = experiment.changed({"model.use_compile": False})
    require("workstation")
    if clients is None:
        if test is not None:
            raise PocketfedError("`test` goes with `clients`; otherwise name the test data in the experiment")
        observer.activity("reading the data")
        federation = load_data(experiment)
    else:
        from pocketfed.tff_pipeline.client_data import federation_of

        federation = federation_of(clients, test)
    observer.activity("loading TensorFlow Federated")
    with _without_collection():
        from pocketfed.tff_pipeline.setup import set_up

    observer.activity("compiling the model")
    return set_up(experiment, federation, _earlier_weights(experiment))


def load_data(experiment: Experiment) -> Federation:
    with _earlier_run(experiment) as run:
        earlier = run.manifest() if run else None
    return load_federation(experiment, earlier)


def _earlier_weights(experiment: Experiment) -> list[Array] | None:
    with _earlier_run(experiment) as run:
        if run and experiment.settings.privacy.epsilon is not None:
            log.warning("epsilon covers this run alone, and not what its model has learnt in %s", run.path)
        return run.best_weights() if run else None


@contextlib.contextmanager
def _earlier_run(experiment: Experiment) -> Iterator[Run | None]:
    path = experiment.settings.model.start_from
    with explained("model.start_from"):
        yield None if path is None else Run(experiment.locate(path))


def _ignored_compile(run: Run) -> bool:
    """Whether `run` is to be resumed, and was begun by the release on Keras 2, which ignored `compile()`."""
    with contextlib.suppress(PocketfedError):  # Opening the run reports what is wrong with it.
        return (run.plan().keras_version or "").startswith("2.") and run.checkpoint().rounds_done > 0
    return False


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Importing TFF makes a million objects and no garbage, so looking for any is time lost."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""`pocketfed.learning_process`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pocketfed.core.experiment import Experiment
from pocketfed.federated.round_metrics import Observer
from pocketfed.workstation import prepare

if TYPE_CHECKING:
    from pocketfed.tff_pipeline.process import FedAvgProcess


def learning_process(experiment: str | Path | Experiment, *, clients: Any = None) -> "FedAvgProcess":
    """An experiment's FedAvg as a `tff.learning.templates.LearningProcess`, to step yourself.

    `clients` is a `tff.simulation.datasets.ClientData` to use in place of the experiment's data.
    """
    setup = prepare(experiment, Observer(), clients=clients)
    from pocketfed.tff_pipeline.process import FedAvgProcess

    return FedAvgProcess(setup)

"""`pocketfed.split`."""

from pathlib import Path

from pocketfed.core.experiment import Experiment, as_experiment
from pocketfed.core.files import require_vacant
from pocketfed.inputs.federation import Split, load_federation, write_split


def split(experiment: str | Path | Experiment, out: str | Path) -> Split:
    """Write each client's share of an experiment's data as a file for its device, and the test set."""
    require_vacant(Path(out))
    return write_split(load_federation(as_experiment(experiment)), Path(out))

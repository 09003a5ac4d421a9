"""`pocketfed.split`."""

from pathlib import Path

from pocketfed.models.data.federation import Split, load_federation, write_split
from pocketfed.models.experiment.file import Experiment, as_experiment
from pocketfed.models.files import require_vacant


def split(experiment: str | Path | Experiment, out: str | Path) -> Split:
    """Write each client's share of an experiment's data as a file for its device, and the test set."""
    require_vacant(Path(out))
    return write_split(load_federation(as_experiment(experiment)), Path(out))

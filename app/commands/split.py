"""Write each client's share of an experiment's data as DIR/clients/<id>, and the test set beside them."""

from pathlib import Path
from typing import Annotated

from pocketfed.cli.options import Changes, ExperimentSource, Option, read_changed
from pocketfed.core.experiment import as_experiment
from pocketfed.core.files import require_vacant
from pocketfed.inputs.federation import Split, write_split
from pocketfed.workstation import load_data


def split(
    experiment: ExperimentSource,
    out: Annotated[str | Path, Option("DIR", "a new folder for the files")],
) -> Split:
    """Write each client's share of an experiment's data as a file for its device, and the test set."""
    require_vacant(Path(out))
    return write_split(load_data(as_experiment(experiment)), Path(out))


def main(experiment: Path, out: Path, changes: Changes = ()) -> None:
    written = split(read_changed(experiment, changes), out)
    test = "" if written.test is None else f", and the test set in {written.test}"
    print(f"{len(written.clients):,} clients in {out / 'clients'}{test}")

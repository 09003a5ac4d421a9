"""Reading an experiment file."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.experiment.settings import Settings
from pocketfed.models.records import read_record, with_values

MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Experiment:
    """Settings, and the folder to which their paths are relative."""

    settings: Settings
    folder: Path = Path()

    def locate(self, path: str) -> Path:
        return self.folder / Path(path).expanduser()

    def changed(self, values: Mapping[str, object]) -> "Experiment":
        """A copy with other values for some dotted keys, such as `{"training.epochs": 5}`."""
        return Experiment(with_values(self.settings, values), self.folder)


def as_experiment(experiment: str | Path | Experiment) -> Experiment:
    return experiment if isinstance(experiment, Experiment) else read_experiment(experiment)


def read_experiment(path: str | Path) -> Experiment:
    """Read an experiment file, or the experiment.toml in a folder."""
    path = Path(path) / "experiment.toml" if Path(path).is_dir() else Path(path)
    with explained(path, tomllib.TOMLDecodeError, RecursionError):
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise PocketfedError("larger than 1 MB, which is too large for an experiment file")
        with explained("not UTF-8 text", UnicodeDecodeError):
            text = content.decode("utf-8-sig")
        return Experiment(read_record(Settings, tomllib.loads(text)), path.parent)

"""Reading an experiment file."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.experiment.settings import Settings
from pocketfed.models.records import read_record

MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Experiment:
    """Settings, and the folder to which their paths are relative."""

    settings: Settings
    folder: Path = Path()

    def locate(self, path: str) -> Path:
        return self.folder / Path(path).expanduser()


def read_experiment(path: str | Path) -> Experiment:
    path = Path(path)
    with explained(path, tomllib.TOMLDecodeError, RecursionError):
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise PocketfedError("larger than 1 MB, which is too large for an experiment file")
        with explained("not UTF-8 text", UnicodeDecodeError):
            text = content.decode("utf-8-sig")
        return Experiment(read_record(Settings, tomllib.loads(text)), path.parent)

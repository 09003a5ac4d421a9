"""Reading an experiment file."""

import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.records import read_record, with_values
from pocketfed.core.settings import Settings
from pocketfed.core.unused import default_of, refuse_unused, unused_keys

MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Experiment:
    """Settings, and the folder to which their paths are relative."""

    settings: Settings
    folder: Path = Path()

    def locate(self, path: str) -> Path:
        return self.folder / Path(path).expanduser()

    def changed(self, values: Mapping[str, object], *, varied: Collection[str] = ()) -> "Experiment":
        """A copy with other values for some dotted keys, such as `{"training.epochs": 5}`.

        A new value that has no effect is refused, unless it is the default or depends on a key that a sweep
        has `varied`. A key that was set before may lose its effect, as `momentum` does with plain SGD.
        """
        settings = with_values(self.settings, values)
        given = [key for key, value in _dotted(values) if value != default_of(settings, key)]
        refuse_unused(settings, given, varied)
        return Experiment(settings, self.folder)


def as_experiment(experiment: str | Path | Experiment) -> Experiment:
    return experiment if isinstance(experiment, Experiment) else read_experiment(experiment)


def read_experiment(
    path: str | Path, changes: Mapping[str, object] | None = None, *, varied: Collection[str] = ()
) -> Experiment:
    """Read an experiment file, or the experiment.toml in a folder.

    `changes` and `varied` are as for `Experiment.changed`. A key of the file must have an effect there, or
    with the changes.
    """
    path = Path(path) / "experiment.toml" if Path(path).is_dir() else Path(path)
    with explained(path, tomllib.TOMLDecodeError, RecursionError):
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise PocketfedError("larger than 1 MB, which is too large for an experiment file")
        with explained("not UTF-8 text", UnicodeDecodeError):
            text = content.decode("utf-8-sig")
        tables = tomllib.loads(text)
        written = read_record(Settings, tables)
    settings = with_values(written, changes or {})
    with explained(path):
        refuse_unused(settings, dict(_dotted(tables)).keys() & unused_keys(written), varied)
    refuse_unused(settings, dict(_dotted(changes or {})), varied)
    return Experiment(settings, path.parent)


def _dotted(values: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """The values of single keys, also where a whole table is given."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value

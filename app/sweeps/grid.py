"""Expands a grid of settings into cells, whose trials differ only in learning rate and each have a folder."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.experiment import Experiment
from pocketfed.core.files import read_json, require_vacant, to_json, write_atomically
from pocketfed.core.names import escaped
from pocketfed.core.settings import TrainingSettings

RATE, SEED = "training.learning_rate", "training.seed"
RATE_KEYS = (RATE, "server.learning_rate")
MAX_TRIALS = 10_000
_MAX_NAME = 200

Values = Mapping[str, object]
_RECORD = "sweep.json"
_FORMAT: Literal[1] = 1


@dataclass(frozen=True, eq=False)
class Trial:
    """One run of a sweep. `rates` are the learning rates that set it apart in its cell."""

    rates: Values
    experiment: Experiment
    path: Path

    @property
    def training(self) -> TrainingSettings:
        return self.experiment.settings.training


@dataclass(frozen=True, eq=False)
class Cell:
    """The trials that share the grid's `values` for everything but the learning rates."""

    values: Values
    trials: tuple[Trial, ...]

    @property
    def training(self) -> TrainingSettings:
        """The settings that its trials share."""
        return self.trials[0].training


def cells_of(experiment: Experiment, grid: Mapping[str, Iterable[object]], out: Path) -> list[Cell]:
    """Returns the grid's cells. All are checked now, so that any mistake is found before the first run."""
    axes = {key: _axis(key, values) for key, values in grid.items()}
    if not axes:
        raise PocketfedError("a sweep needs at least one setting to vary")
    if math.prod(map(len, axes.values())) > MAX_TRIALS:
        raise PocketfedError(f"this grid has too many runs: a sweep takes at most {MAX_TRIALS:,}")
    rates = _points({key: values for key, values in axes.items() if key in RATE_KEYS})
    return [
        Cell(values, tuple(_trial(experiment, values, each, out) for each in rates))
        for values in _points({key: values for key, values in axes.items() if key not in RATE_KEYS})
    ]


def spelled(value: object) -> str:
    """Returns a value as it is typed. 1 and 1.0 are spelled alike, since they are one setting."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _axis(key: str, values: Iterable[object]) -> list[object]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise PocketfedError(f"{key!r:.60} needs a list of values, not {values!r:.60}")
    # NumPy's numbers, as from `logspace`, become Python's.
    listed = [
        each.item() if hasattr(each, "item") else each for each in itertools.islice(values, MAX_TRIALS + 1)
    ]
    if not listed:
        raise PocketfedError(f"{key!r:.60} has no values")
    return list({spelled(each): each for each in listed}.values())


def _points(axes: Mapping[str, list[object]]) -> list[Values]:
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def _trial(experiment: Experiment, values: Values, rates: Values, out: Path) -> Trial:
    changes = {**values, **rates}
    return Trial(rates, experiment.changed(changes, varied=values), out / _folder_name(changes))


def _folder_name(values: Values) -> str:
    """Names a trial's folder by its own values alone, so that a grid can be reordered or extended."""
    with explained("a value in the grid", UnicodeError):
        name = ",".join(
            f"{key.removeprefix('training.')}={escaped(spelled(values[key]))}" for key in sorted(values)
        )
    if len(name) <= _MAX_NAME:
        return name
    return f"{name[: _MAX_NAME - 17]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class _SweepRecord:
    format: Literal[1] = _FORMAT


def claim_folder(folder: Path) -> None:
    """Marks an empty or new folder as a sweep's, and refuses one that holds anything else."""
    with explained(f"cannot use {folder}"):
        is_ours = (folder / _RECORD).exists()
    if is_ours:
        read_json(_SweepRecord, folder / _RECORD, newest_format=_FORMAT)
        return
    require_vacant(folder)
    with explained(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / _RECORD, to_json(_SweepRecord()))

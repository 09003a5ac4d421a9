"""A grid of settings, as cells whose trials differ only in their learning rates."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.experiment import Experiment
from pocketfed.core.names import escaped
from pocketfed.core.settings import TrainingSettings

RATE, SEED = "training.learning_rate", "training.seed"
RATE_KEYS = (RATE, "server.learning_rate")
MAX_TRIALS = 10_000
_MAX_NAME = 200

Values = Mapping[str, object]


@dataclass(frozen=True, eq=False)
class Trial:
    """One run. `rates` is what sets it apart in its cell."""

    rates: Values
    experiment: Experiment
    path: Path

    @property
    def training(self) -> TrainingSettings:
        return self.experiment.settings.training


@dataclass(frozen=True, eq=False)
class Cell:
    values: Values
    trials: tuple[Trial, ...]

    @property
    def training(self) -> TrainingSettings:
        """The settings that its trials share."""
        return self.trials[0].training


def cells_of(experiment: Experiment, grid: Mapping[str, Iterable[object]], out: Path) -> list[Cell]:
    """Every combination is checked here, so that a mistake in the last does not wait for the first to run."""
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
    """A value as it is typed. 1 and 1.0 are spelled alike, since they are one setting."""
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
    """It depends on nothing else in the grid, so that a grid can be reordered or given more values."""
    with explained("a value in the grid", UnicodeError):
        name = ",".join(
            f"{key.removeprefix('training.')}={escaped(spelled(values[key]))}" for key in sorted(values)
        )
    if len(name) <= _MAX_NAME:
        return name
    return f"{name[: _MAX_NAME - 17]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"

"""What each chart shows. The page and the PNGs both draw from these descriptions."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.pages.axes import BYTES, PERCENT, PLAIN, SECONDS, WHOLE, Axis, Unit
from pocketfed.pages.history import Column, History
from pocketfed.pages.palette import Pen

_SLICES = 300
_MOST_DOTS = 30
_MOST_BANDS = 3
_LOG_FROM_RATIO = 50


@dataclass(frozen=True)
class Series:
    """A run, as charts know it."""

    name: str
    pen: Pen
    history: History


@dataclass(frozen=True)
class Measure:
    column: str
    slug: str
    title: str
    unit: Unit
    note: str = ""
    band: tuple[str, str] | None = None


@dataclass(frozen=True)
class Cost:
    slug: str
    title: str
    unit: Unit
    so_far: Callable[[History], Column]


ACCURACY = Measure("test_accuracy", "accuracy", "Test accuracy", PERCENT)
TEST_LOSS = Measure("test_loss", "test-loss", "Test loss", PLAIN)
TRAIN_LOSS = Measure("train_loss", "training-loss", "Training loss", PLAIN)
DRIFT = Measure("drift", "drift", "Client drift", PLAIN, "How far the clients' updates disagree.")
SPREAD = Measure(
    "deviation", "spread", "Spread across clients", PERCENT, "The standard deviation of their accuracies."
)
CLIENTS = Measure(
    "median", "clients", "Clients' accuracy", PERCENT, "The median, and the middle 80%.", ("p10", "p90")
)
EPSILON = Measure("epsilon", "epsilon", "Privacy spent", PLAIN, "Epsilon so far.")

ROUNDS = Cost("rounds", "Rounds", WHOLE, lambda history: history["round"])
TRAFFIC = Cost(
    "bytes",
    "Bytes up and down",
    BYTES,
    lambda history: (history["bytes_up"] + history["bytes_down"]).cumsum(),
)
TIME = Cost("time", "Time", SECONDS, lambda history: history["seconds"].cumsum())


@dataclass(frozen=True)
class Line:
    """`x`, `y` and `band` are places on the axes, from 0 to 1. `last` is the latest value, in words."""

    name: str
    pen: Pen
    x: Column
    y: Column
    band: tuple[Column, Column] | None
    last: str

    @property
    def dotted(self) -> bool:
        return len(self.x) <= _MOST_DOTS


@dataclass(frozen=True)
class Chart:
    """`target` is a place on the y axis, and its label."""

    slug: str
    title: str
    note: str
    x: Axis
    y: Axis
    lines: tuple[Line, ...]
    target: tuple[float, str] | None

    @property
    def floored(self) -> bool:
        """Whether a line runs off the foot of the chart."""
        return any(line.y.min() < -0.001 for line in self.lines)


def quality(runs: Sequence[Series]) -> Measure:
    """The best measure of the model that any of the runs has."""
    return next((each for each in (ACCURACY, TEST_LOSS, TRAIN_LOSS) if _measured(runs, each)), ACCURACY)


def charts(runs: Sequence[Series], *, target: float | None = None, floor: float | None = None) -> list[Chart]:
    """Every chart for which the runs have figures. `target` and `floor` are accuracies."""
    main = quality(runs)
    bands = [CLIENTS] if len(_measured(runs, CLIENTS)) <= _MOST_BANDS else []
    others = [each for each in (TEST_LOSS, TRAIN_LOSS, DRIFT, SPREAD, *bands, EPSILON) if each != main]
    wanted = [(main, cost) for cost in (ROUNDS, TRAFFIC, TIME)] + [(each, ROUNDS) for each in others]
    return [
        chart(runs, measure, cost, target=target, floor=floor)
        if measure == ACCURACY
        else chart(runs, measure, cost)
        for measure, cost in wanted
        if _measured(runs, measure, cost)
    ]


def chart(
    runs: Sequence[Series],
    measure: Measure,
    cost: Cost = ROUNDS,
    *,
    target: float | None = None,
    floor: float | None = None,
) -> Chart:
    """At least one of the runs must have both figures. The y axis starts at `floor` if one is given."""
    runs = _measured(runs, measure, cost)
    xs, ys = [], []
    for run in runs:
        measured = ~np.isnan(run.history[measure.column])
        columns = [run.history[name][measured] for name in (measure.column, *(measure.band or ()))]
        xs.append(cost.so_far(run.history)[measured])
        ys.append(np.nan_to_num(columns).clip(-1e100, 1e100))
    x_axis, y_axis = _cost_axis(cost, xs), _measure_axis(measure, ys, target, floor)
    lines = []
    for run, x, y in zip(runs, xs, ys, strict=True):
        across = x_axis.place(x)
        kept = outline(across, y[0])
        middle, *edges = (y_axis.place(row[kept]) for row in y)
        band = (edges[0], edges[1]) if edges else None
        lines.append(Line(run.name, run.pen, across[kept], middle, band, measure.unit.text(y[0, -1])))
    level = None
    if target is not None and target >= (floor or 0):
        level = y_axis.place(target).item(), f"target {100 * target:g}%"
    return Chart(
        slug=f"{measure.slug}-{cost.slug}",
        title=measure.title if cost == ROUNDS else f"{measure.title} against {cost.slug}",
        note=measure.note,
        x=x_axis,
        y=y_axis,
        lines=tuple(lines),
        target=level,
    )


def outline(x: Column, y: Column) -> list[int]:
    """The points to draw: both ends, and the extremes of each slice of the axis, so no spike is lost."""
    edges = np.unique(np.append(np.searchsorted(x, np.arange(1, _SLICES) / _SLICES), [0, len(x)])).tolist()
    kept = {0, len(x) - 1}
    for start, stop in itertools.pairwise(edges):
        kept |= {start + int(y[start:stop].argmin()), start + int(y[start:stop].argmax())}
    return sorted(kept)


def _measured(runs: Sequence[Series], measure: Measure, cost: Cost = ROUNDS) -> list[Series]:
    """A private run withholds its bytes and time."""
    return [
        run for run in runs if run.history.has(measure.column) and not np.isnan(cost.so_far(run.history)[-1])
    ]


def _cost_axis(cost: Cost, xs: list[Column]) -> Axis:
    """On a linear axis, a run that cost far less than another would be a sliver."""
    start, ends = min(x.min() for x in xs), [x.max() for x in xs]
    if start > 0 and max(ends) > _LOG_FROM_RATIO * min(ends):
        return Axis.logarithmic(cost.title, cost.unit, start, max(ends))
    return Axis.linear(cost.title, cost.unit, 0, max(ends))


def _measure_axis(measure: Measure, ys: list[Column], target: float | None, floor: float | None) -> Axis:
    low, high = min(y.min() for y in ys), max(y.max() for y in ys)
    if target is not None:
        low, high = min(low, target), max(high, target)
    if floor is not None:
        low, high = floor, high if high > floor else 1
    if measure in (TEST_LOSS, TRAIN_LOSS, DRIFT) and 0 < _LOG_FROM_RATIO * low < high:
        return Axis.logarithmic(measure.title, measure.unit, low, high)
    return Axis.linear(measure.title, measure.unit, low, high)

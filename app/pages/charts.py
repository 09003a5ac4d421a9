"""Describes each chart: its colours, axes and lines. The page and the PNGs both draw from this."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.cli.scores import title_of
from pocketfed.federated.metrics import figure_of
from pocketfed.federated.metrics.base import Figures
from pocketfed.pages.history import Column, History

# Each colour stands out from both the light page and the dark.
COLOURS = (
    *("#2b7bdb", "#d9640a", "#129a6c", "#cf4fa6", "#8a63e0"),
    *("#a88a00", "#159aae", "#e04848", "#7d8796", "#a56f4a"),
)
TINTS = (
    *("#9cc3f2", "#f5b583", "#8fd9bd", "#eeb0da", "#c8b5f3"),
    *("#e3d27a", "#93d8e3", "#f4a9a9", "#d6b9a3", "#c3c9d2"),
)
_DASHES = ((), (7, 4), (1.5, 3.5), (9, 3, 1.5, 3))
_MOST_STEPS = 5  # As many labels as fit across a phone.
_SMALLEST = 1e-100
_SLICES = 300
_MOST_DOTS = 30
_MOST_BANDS = 3
_LOG_FROM_RATIO = 50


@dataclass(frozen=True)
class Pen:
    """A run's line style. `dashes` are lengths of line and gap, in pixels."""

    number: int
    colour: str
    dashes: tuple[float, ...]


def pens(count: int) -> list[Pen]:
    """Returns a style for each run. Up to four also differ in dashes, so that equal curves stay visible."""
    run_length = 1 if count <= len(_DASHES) else len(COLOURS)
    return [
        Pen(at, COLOURS[at % len(COLOURS)], _DASHES[at // run_length % len(_DASHES)]) for at in range(count)
    ]


@dataclass(frozen=True)
class Unit:
    """How to write a quantity. `multiples` are (size, suffix), smallest first. `whole` means no fractions."""

    multiples: tuple[tuple[float, str], ...] = ((1, ""),)
    whole: bool = False

    def multiple_for(self, value: float) -> tuple[float, str]:
        return max((each for each in self.multiples if each[0] <= abs(value)), default=self.multiples[0])

    def text(self, value: float) -> str:
        size, suffix = self.multiple_for(value)
        return _number(value / size, digits=4 if abs(value / size) >= 999.5 else 3) + suffix


PLAIN = Unit()
WHOLE = Unit(whole=True)
PERCENT = Unit(((0.01, "%"),))
BYTES = Unit(((1, " B"), (1e3, " kB"), (1e6, " MB"), (1e9, " GB"), (1e12, " TB")), whole=True)
SECONDS = Unit(((1, " s"), (60, " min"), (3600, " h")))


@dataclass(frozen=True)
class Axis:
    """An axis that runs from its first round tick to its last. `ticks` are (value, label)."""

    title: str
    ticks: tuple[tuple[float, str], ...]
    log: bool = False

    @classmethod
    def linear(cls, title: str, unit: Unit, low: float, high: float) -> "Axis":
        if high - low <= 1e-6 * abs(high):
            low, high = min(0, low), max(0, high)
        if high - low < _SMALLEST:
            low, high = 0, 1
        size, suffix = unit.multiple_for(max(-low, high) / 2)
        low, high = low / size, high / size
        power = 10.0 ** math.floor(math.log10((high - low) / _MOST_STEPS))
        for step in power, 2 * power, 5 * power, 10 * power, 20 * power:
            step = max(step, 1) if unit.whole and size == 1 else step
            first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
            if last - first <= _MOST_STEPS + (step * last < 1000):
                break
        steps = range(first, max(last, first + 1) + 1)
        return cls(title, tuple((at * step * size, _number(at * step) + suffix) for at in steps))

    @classmethod
    def logarithmic(cls, title: str, unit: Unit, low: float, high: float) -> "Axis":
        first, last = math.floor(math.log10(max(low, _SMALLEST))), math.ceil(math.log10(high))
        stride = max(1, math.ceil((last - first) / _MOST_STEPS))
        ticks = []
        for exponent in range(first, max(last, first + 1) + stride, stride):
            value = 10.0**exponent
            size, suffix = max((m for m in unit.multiples if value % m[0] == 0), default=unit.multiples[0])
            ticks.append((value, _number(value / size) + suffix))
        return cls(f"{title} (log scale)", tuple(ticks), log=True)

    def place(self, values: Column | float) -> Column:
        """Maps values to 0 at the axis's start and 1 at its end. Values far outside it are clipped."""
        points = np.append(values, [self.ticks[0][0], self.ticks[-1][0]])
        if self.log:
            points = np.log10(np.maximum(points, _SMALLEST / 10))
        places: Column = np.clip((points[:-2] - points[-2]) / (points[-1] - points[-2]), -20, 20)
        return places

    def marks(self) -> list[tuple[float, str]]:
        """Each tick's place and label."""
        return [(self.place(value).item(), label) for value, label in self.ticks]


def _number(value: float, digits: int = 7) -> str:
    return f"{value:,.{digits}g}"


@dataclass(frozen=True)
class Series:
    """A run to draw: its name, line style and metrics."""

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
    figure: str | None = None  # The metric's name for it, if it is a score.


@dataclass(frozen=True)
class Cost:
    slug: str
    title: str
    unit: Unit
    so_far: Callable[[History], Column]


ACCURACY = Measure("test_accuracy", "accuracy", "Test accuracy", PERCENT, figure="accuracy")
TEST_LOSS = Measure("test_loss", "test-loss", "Test loss", PLAIN, figure="loss")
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
    """A run's curve. `x`, `y` and `band` go from 0 to 1 along the axes, and `last` is the latest value.

    `rounds`, `values` and `costs` say what each point stands for. A chart against rounds has no `costs`.
    """

    name: str
    pen: Pen
    x: Column
    y: Column
    band: tuple[Column, Column] | None
    last: str
    rounds: list[int]
    values: list[str]
    costs: list[str]

    @property
    def dotted(self) -> bool:
        return len(self.x) <= _MOST_DOTS


@dataclass(frozen=True)
class Chart:
    """One figure. `target` and `baseline` are each a place on the y axis, and its label."""

    slug: str
    title: str
    note: str
    x: Axis
    y: Axis
    lines: tuple[Line, ...]
    target: tuple[float, str] | None
    baseline: tuple[float, str] | None = None

    @property
    def floored(self) -> bool:
        """Whether a line runs off the foot of the chart."""
        return any(line.y.min() < -0.001 for line in self.lines)


def measure_of(figure: str) -> Measure:
    unit = PERCENT if figure_of(figure).format.endswith("%") else PLAIN
    usual = {"accuracy": ACCURACY, "loss": TEST_LOSS}.get(figure)
    return usual or Measure(figure, figure.replace("_", "-"), title_of(figure), unit, figure=figure)


def charts(
    runs: Sequence[Series], *, targets: Figures | None = None, floor: float | None = None
) -> list[Chart]:
    """Every chart for which the runs have figures, led by the best measure. `floor` is an accuracy."""
    targets = targets or {}
    scores = [*targets, *(name for run in runs for name in reversed(run.history.headline))]
    bands = [CLIENTS] if len(_measured(runs, CLIENTS)) <= _MOST_BANDS else []
    every = [*map(measure_of, scores), ACCURACY, TEST_LOSS, TRAIN_LOSS, DRIFT, SPREAD, *bands, EPSILON]
    measures = [each for each in dict.fromkeys(every) if _measured(runs, each)]
    usual = [each for each in (ACCURACY, TEST_LOSS, TRAIN_LOSS) if each in measures][:1]
    main = measures[:1] + usual if usual else []  # These are also drawn against bytes and time.
    wanted = [
        (each, cost) for each in measures for cost in ((ROUNDS, TRAFFIC, TIME) if each in main else (ROUNDS,))
    ]
    return [
        chart(
            runs, each, cost, target=targets.get(each.figure or ""), floor=floor if each == ACCURACY else None
        )
        for each, cost in wanted
        if _measured(runs, each, cost)
    ]


def chart(
    runs: Sequence[Series],
    measure: Measure,
    cost: Cost = ROUNDS,
    *,
    target: float | None = None,
    floor: float | None = None,
) -> Chart:
    """Plots `measure` against `cost`, which at least one run must have. The y axis starts at any `floor`."""
    runs = _measured(runs, measure, cost)
    xs, ys = [], []
    for run in runs:
        measured = ~np.isnan(run.history[measure.column])
        columns = [run.history[name][measured] for name in (measure.column, *(measure.band or ()))]
        xs.append(cost.so_far(run.history)[measured])
        ys.append(np.nan_to_num(columns).clip(-1e100, 1e100))
    baseline = _shared_baseline(runs, measure)
    levels = {"target": target, "baseline": baseline}
    drawn = {name: at for name, at in levels.items() if at is not None and (floor is None or at >= floor)}
    x_axis, y_axis = _cost_axis(cost, xs), _measure_axis(measure, ys, list(drawn.values()), floor)
    lines = []
    for run, x, y in zip(runs, xs, ys, strict=True):
        across = x_axis.place(x)
        kept = outline(across, y[0])
        middle, *edges = (y_axis.place(row[kept]) for row in y)
        band = (edges[0], edges[1]) if edges else None
        rounds = run.history["round"][~np.isnan(run.history[measure.column])][kept].astype(int).tolist()
        values = [_reading(measure.unit, *point) for point in y[:, kept].T.tolist()]
        costs = [] if cost == ROUNDS else [*map(cost.unit.text, x[kept].tolist())]
        last = measure.unit.text(y[0, -1])
        lines.append(Line(run.name, run.pen, across[kept], middle, band, last, rounds, values, costs))
    marks = {name: (y_axis.place(at).item(), f"{name} {measure.unit.text(at)}") for name, at in drawn.items()}
    return Chart(
        slug=f"{measure.slug}-{cost.slug}",
        title=measure.title if cost == ROUNDS else f"{measure.title} against {cost.slug}",
        note=measure.note,
        x=x_axis,
        y=y_axis,
        lines=tuple(lines),
        target=marks.get("target"),
        baseline=marks.get("baseline"),
    )


def outline(x: Column, y: Column) -> list[int]:
    """The points to draw: both ends, and the extremes of each slice of the axis, so no spike is lost."""
    if len(x) <= 2 * _SLICES:
        return list(range(len(x)))
    edges = np.unique(np.append(np.searchsorted(x, np.arange(1, _SLICES) / _SLICES), [0, len(x)])).tolist()
    kept = {0, len(x) - 1}
    for start, stop in itertools.pairwise(edges):
        kept |= {start + int(y[start:stop].argmin()), start + int(y[start:stop].argmax())}
    return sorted(kept)


def _reading(unit: Unit, *point: float) -> str:
    """A value, and any band around it, with as many digits as the summary gives."""
    value, *band = (format(each, ".2%" if unit == PERCENT else ".4g") for each in point)
    return f"{value} ({' to '.join(band)})" if band else value


def _measured(runs: Sequence[Series], measure: Measure, cost: Cost = ROUNDS) -> list[Series]:
    """Returns the runs that have both figures. A private run withholds its bytes and time."""
    return [
        run for run in runs if run.history.has(measure.column) and not np.isnan(cost.so_far(run.history)[-1])
    ]


def _shared_baseline(runs: Sequence[Series], measure: Measure) -> float | None:
    """The latest baseline, unless the runs were scored on rows so unlike that no one line would do."""
    found = [
        value
        for run in runs
        if measure.figure and (value := run.history.baseline(measure.figure)) is not None
    ]
    return found[0] if found and math.isclose(min(found), max(found), rel_tol=0.02) else None


def _cost_axis(cost: Cost, xs: list[Column]) -> Axis:
    """Returns a linear axis, or a logarithmic one if some run cost far less than another."""
    start, ends = min(x.min() for x in xs), [x.max() for x in xs]
    if start > 0 and max(ends) > _LOG_FROM_RATIO * min(ends):
        return Axis.logarithmic(cost.title, cost.unit, start, max(ends))
    return Axis.linear(cost.title, cost.unit, 0, max(ends))


def _measure_axis(measure: Measure, ys: list[Column], levels: list[float], floor: float | None) -> Axis:
    low, high = min(y.min() for y in ys), max(y.max() for y in ys)
    low, high = min([low, *levels]), max([high, *levels])
    if floor is not None:
        low, high = floor, high if high > floor else 1
    if measure in (TEST_LOSS, TRAIN_LOSS, DRIFT) and 0 < _LOG_FROM_RATIO * low < high:
        return Axis.logarithmic(measure.title, measure.unit, low, high)
    return Axis.linear(measure.title, measure.unit, low, high)

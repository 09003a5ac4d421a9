"""Draws charts as PNG files, for papers and slides."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from pocketfed.cli.scores import title_of
from pocketfed.federated.metrics.summary import Summary, figure_text
from pocketfed.pages.charts import COLOURS, Chart, measure_of
from pocketfed.pages.label_mix import LabelMix
from pocketfed.pages.markup import shortened

_INK, _FAINT, _RULE = "#1b2330", "#566173", "#e2e6ec"
_BASELINE = "#8f5300"
_WIDTH, _LINE_WIDTH, _LEGEND_ROW = 7.2, 1.6, 0.21
_LEGEND_CHARACTERS = 104
_STYLE = {
    "text.parse_math": False,  # Dollar signs in users' names are not formulae.
    "font.size": 9,
    "figure.dpi": 150,
    **{f"figure.constrained_layout.{side}_pad": 0.1 for side in "wh"},
    "text.color": _INK,
    "axes.labelcolor": _FAINT,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "grid.color": _RULE,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.major.pad": 6 for axis in "xy"},
    **{f"{axis}tick.color": _FAINT for axis in "xy"},
}


def chart_png(chart: Chart) -> bytes:
    with _style():
        figure = Figure((_WIDTH, 3.9), layout="constrained")
        axes = figure.subplots()
        axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel=chart.x.title)
        axes.set_ylabel(chart.y.title if chart.y.log else "")
        axes.set_xticks(*zip(*chart.x.marks(), strict=True))
        axes.set_yticks(*zip(*chart.y.marks(), strict=True))
        axes.grid()
        axes.set_title(chart.title, weight="bold", size=11)
        axes.set_title(chart.note, loc="right", size=8.5, color=_FAINT)
        # The legend names these lines, since a label on one would cover the curves that cross it.
        levels = {
            level[1]: axes.axhline(level[0], color=colour, linewidth=0.9, dashes=dashes)
            for level, colour, dashes in ((chart.target, _FAINT, (4, 4)), (chart.baseline, _BASELINE, (1, 2)))
            if level is not None
        }
        handles = []
        for line in chart.lines:
            if line.band is not None:
                axes.fill_between(line.x, *line.band, color=line.pen.colour, alpha=0.15, linewidth=0)
            handles += axes.plot(
                line.x,
                line.y,
                color=line.pen.colour,
                linewidth=_LINE_WIDTH,
                linestyle=(0, [length / 2 for length in line.pen.dashes]) if line.pen.dashes else "-",
                marker="o" if line.dotted else "",
                markersize=3,
            )
        names = [*(line.name for line in chart.lines), *levels]
        return _with_legend(figure, [*handles, *levels.values()], names, handle_length=3)


def label_mix_png(mix: LabelMix) -> bytes:
    with _style():
        figure = Figure((_WIDTH, 1.1 + (0.2 * len(mix.rows) if mix.named else 4)), layout="constrained")
        labels, sizes = figure.subplots(1, 2, width_ratios=(6, 1))
        height = 0.8 if mix.named else 1
        rows = np.arange(len(mix.rows))
        shares = np.array([row.shares for row in mix.rows])
        # One outline for each label draws far faster than a bar for each client and label.
        edges = np.column_stack([rows - height / 2, rows + height / 2]).ravel()
        for (_, colour), ends in reversed(list(zip(mix.labels, shares.cumsum(axis=1).T, strict=True))):
            labels.stairs(_spaced(ends.tolist()), edges, orientation="horizontal", fill=True, color=colour)
        counts = _spaced([row.size for row in mix.rows])
        sizes.stairs(counts, edges, orientation="horizontal", fill=True, color="#aab2bf")
        for axes in labels, sizes:
            axes.set(ylim=(len(rows) - 0.5, -0.5), yticks=[])
        if mix.named:
            labels.set_yticks(rows, [shortened(row.client, 24) for row in mix.rows])
        labels.set(xlim=(0, 1), xlabel=textwrap.fill(mix.note, 70))
        labels.xaxis.set_major_formatter("{x:.0%}")
        labels.set_title(f"Label mix: {shortened(', '.join(mix.runs), 56)}", weight="bold", size=11)
        sizes.set(xlim=(0, mix.largest), xlabel="Examples")
        sizes.set_xticks([mix.largest], [f"{mix.largest:,}"])
        handles: list[Patch] = [Rectangle((0, 0), 1, 1, color=colour) for _, colour in mix.labels]
        return _with_legend(figure, handles, [name for name, _ in mix.labels], handle_length=1)


def comparison_png(scores: Mapping[str, Summary]) -> bytes:
    """A bar for each way to train, from the baseline to the figure that it is judged by."""
    first = next(iter(scores.values()))
    name = first.headline[-1]
    start, values = (
        first.baselines.get(name, 0.0),
        [each.figures.get(name, np.nan) for each in scores.values()],
    )
    with _style():
        figure = Figure((_WIDTH, 3), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            list(scores), np.subtract(values, start), 0.6, left=start, color=COLOURS[: len(values)]
        )
        axes.bar_label(bars, [figure_text(name, value) for value in values], padding=4)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.grid(axis="x")
        axes.xaxis.set_major_formatter(lambda value, _: measure_of(name).unit.text(value))
        axes.set_title(
            f"{title_of(name)} on the same {first.count:,} validation labels", weight="bold", size=11
        )
        if name in first.baselines:
            axes.axvline(start, color=_BASELINE, linewidth=2, clip_on=False)
            axes.set_xlabel(f"Bars start at the baseline, {first.baseline_name}: {figure_text(name, start)}")
        return _saved(figure)


def _spaced(values: Sequence[float]) -> list[float]:
    return [each for value in values for each in (value, 0)][:-1]


@contextlib.contextmanager
def _style() -> Iterator[None]:
    """The same picture whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _with_legend(figure: Figure, handles: Sequence[Artist], names: list[str], *, handle_length: int) -> bytes:
    names = [shortened(" ".join(name.split()), _LEGEND_CHARACTERS - 20) for name in names]
    columns = min(len(names), 10, _LEGEND_CHARACTERS // (max(map(len, names)) + 3 * handle_length + 4))
    legend = figure.legend(
        handles, ["-"] * len(names), loc="outside lower center", ncols=columns, handlelength=handle_length
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # Given as a label, a name that starts with "_" would be left out.
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW * -(-len(names) // columns))
    return _saved(figure)


def _saved(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()

"""A model's scores as tables of text, for the terminal and the report."""

from collections.abc import Mapping

from pocketfed.federated.metrics import figure_of
from pocketfed.federated.metrics.summary import Summary, figure_text

Rows = list[list[str]]  # The first is the heading.

_COUNTS = ("labels", "predicted")


def title_of(name: str) -> str:
    title = figure_of(name).title
    return title[0].upper() + title[1:]


def figures_table(columns: Mapping[str, Summary]) -> Rows:
    """A row for each figure, with each summary's value and then its baseline."""
    names = dict.fromkeys(name for summary in columns.values() for name in summary.figures)
    heading = ["", *(cell for title in columns for cell in (title, "Baseline"))]
    sources = [source for summary in columns.values() for source in (summary.figures, summary.baselines)]
    return [heading, *([title_of(name), *(cell(source, name) for source in sources)] for name in names)]


def rows_table(summary: Summary) -> Rows:
    """A row for each class or output, or nothing."""
    names = dict.fromkeys(name for figures in summary.rows.values() for name in figures)
    rows = [[row, *(cell(figures, name) for name in names)] for row, figures in summary.rows.items()]
    return [["", *map(title_of, names)], *rows] if rows else []


def confusion_table(summary: Summary) -> Rows:
    """A row for each true class and a column for each answer, or nothing."""
    pairs = zip(summary.rows, summary.confusion, strict=False)
    rows = [[name, *(f"{count:,}" for count in counts)] for name, counts in pairs]
    return [["Label \\ answer", *summary.rows], *rows] if rows else []


def caption(summary: Summary) -> str:
    baseline = f" The baseline is always answering {summary.baseline_name}." * bool(summary.baseline_name)
    positive = f" Precision, recall and F1 are those of {summary.positive!r}." * (
        summary.positive is not None
    )
    return f"Scored on {summary.count:,} labels.{baseline}{positive}"


def cell(figures: Mapping[str, float], name: str) -> str:
    if name not in figures:
        return "-"
    return f"{figures[name]:,.0f}" if name in _COUNTS else figure_text(name, figures[name])

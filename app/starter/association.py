"""Measures how much a column says of the label, and finds the columns that give it away."""

from collections.abc import Iterator

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.inputs.formats.base import Source
from pocketfed.inputs.parsing.categories import listed

_MOST_ROWS = 20_000
_MOST_CLASSES = 50
_MOST_SUMMED_COLUMNS = 200
_MOST_NOTES = 10
_GROUPS = 32
_LEAST_ROWS = 5
_NEARLY_ALL = 0.9
_REMEDY = "If that is not known when you predict, the score means nothing: start again with --drop."


def explained_share(source: Source, at: int) -> float:
    """Returns the share of the label's variance that column `at` explains alone, in rows left out in turn."""
    rows = _sampled(source)
    values, y = source.examples.x[rows, at], source.examples.y[rows]
    if source.schema.columns[at].scaling is not None and len(np.unique(values)) > _GROUPS:
        count = min(_GROUPS, max(len(rows) // 10, 2))
        edges = np.nanquantile(values, np.arange(1, count) / count)
        values = np.where(np.isnan(values), -1, np.searchsorted(edges, values))
    groups = np.unique(values, return_inverse=True)[1]
    others, error, variance = np.bincount(groups)[groups] - 1, 0.0, 0.0
    classes = np.argsort(-np.bincount(y))[:_MOST_CLASSES] if source.schema.label_names else ()
    for target in [1.0 * (y == each) for each in classes] or [y]:
        target = target - target.mean()
        guess = (np.bincount(groups, target)[groups] - target) / np.maximum(others, 1)
        error, variance = error + np.square(target - guess).sum(), variance + np.square(target).sum()
    return float(1 - error / variance) if variance else 0.0


def giveaways(source: Source) -> Iterator[str]:
    """Yields a note on the columns from which the label follows, alone or together."""
    columns = source.schema.columns
    inputs = [at for at, column in enumerate(columns) if column.cycles is None]
    alone = [at for at in inputs if explained_share(source, at) > _NEARLY_ALL]
    for at in alone[:_MOST_NOTES]:
        name = f"{columns[at].name!r:.60}"
        if source.owners and all(np.ptp(source.examples.x[rows, at]) == 0 for rows in source.owners.values()):
            yield f"Note: {name} tells the clients apart, and so their labels. That fails for new clients."
        else:
            yield f"Note: {name} alone nearly gives the label away. {_REMEDY}"
    rest = [at for at in inputs if at not in alone]
    together = _causes(source, rest) if source.schema.label_names else _terms(source, rest)
    if len(together) > 1:
        yield f"Note: {listed([columns[at].name for at in together])} together give the label away. {_REMEDY}"


def _causes(source: Source, inputs: list[int]) -> list[int]:
    """Finds flags that each imply a class other than the commonest, and between them cover it."""
    rows = _sampled(source)
    x, y = source.examples.x[rows], source.examples.y[rows]
    usual, found, covered = np.bincount(y).argmax(), [], np.zeros(len(y), bool)
    for at in inputs:
        values, index, counts = np.unique(x[:, at], return_inverse=True, return_counts=True)
        is_set = index != counts.argmax()
        if len(values) <= _GROUPS and is_set.sum() >= _LEAST_ROWS and (y[is_set] != usual).mean() > 0.98:
            found.append(at)
            covered |= is_set
    return found if found and covered[y != usual].mean() > _NEARLY_ALL else []


def _terms(source: Source, inputs: list[int]) -> list[int]:
    """Finds numbers of which the label is a weighted sum, as a total is of its parts."""
    numeric = [at for at in inputs if source.schema.columns[at].scaling is not None]
    rows = _sampled(source)
    x, y = source.examples.x[rows][:, numeric], source.examples.y[rows]
    whole = ~np.isnan(x).any(axis=1)
    if not 1 < len(numeric) <= min(_MOST_SUMMED_COLUMNS, whole.sum() // 5):
        return []
    x, y = x[whole] - x[whole].mean(axis=0), y[whole] - y[whole].mean()
    weights = np.linalg.lstsq(x, y)[0]
    if np.square(x @ weights - y).mean() >= 1e-4 * y.var():
        return []
    return [
        at for at, part in zip(numeric, np.abs(weights) * x.std(axis=0), strict=True) if part > 0.01 * y.std()
    ]


def _sampled(source: Source) -> Array:
    count = len(source.examples)
    return np.linspace(0, count - 1, min(count, _MOST_ROWS)).astype(np.int64)

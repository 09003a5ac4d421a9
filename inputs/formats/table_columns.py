"""Fits the encoding of each column of a table to the sample, and applies it.

With `data.bins`, a number is encoded piecewise-linearly between quantiles (Gorishniy et al., 2022, "On
Embeddings for Numerical Features in Tabular Deep Learning"). What is fitted here goes to every device, so
nothing of it may be one person's value.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.formats.base import Source, fit_scaling, standardised
from pocketfed.inputs.parsing.categories import in_order, positions
from pocketfed.inputs.parsing.times import DAY
from pocketfed.runtime.schema import HARMONICS, MAX_CATEGORIES, MAX_DEVIATIONS, Column, Cycle, Scaling

PERIODS: dict[Cycle, float] = {"day": DAY, "week": 7 * DAY, "year": 365.2425 * DAY}
# Seen fewer times than this, a cycle would tell the model where in the log it is.
_LEAST_CYCLES: dict[Cycle, int] = {"day": 3, "week": 4, "year": 2}
_LEAST_ROWS_BEYOND = 5  # The outermost quantiles.
_YEAR_1971 = PERIODS["year"]


def encode_columns(x: Array, columns: Sequence[Column]) -> Array:
    """Returns the model's inputs for stored rows. A missing cell leaves its inputs at 0, but for its flag."""
    starts = np.cumsum([0, *(column.width for column in columns)])
    encoded = np.zeros((len(x), starts[-1]), np.float32)
    plain = {at: each.scaling for at, each in enumerate(columns) if each.scaling and not each.knots}
    encoded[:, starts[list(plain)]] = np.nan_to_num(standardised(x[:, list(plain)], list(plain.values())))
    for at, column in enumerate(columns):
        if at not in plain and column.width:
            encode = _piecewise if column.knots else _one_hot if column.cycles is None else _cyclic
            encode(x[:, at], column, encoded[:, starts[at] : starts[at + 1]])
    return encoded


def _piecewise(values: Array, column: Column, out: Array) -> None:
    assert column.scaling is not None
    knots, mean, is_missing = np.array(column.knots), column.scaling.mean, np.isnan(values)
    values, widths = np.where(is_missing, mean, values), np.diff(knots)
    # This input alone still changes beyond the outermost knots, ever more slowly.
    out[:, 0] = np.arcsinh((values - mean) / column.scaling.scale).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    filled = values[:, None].clip(knots[:-1], knots[1:]) - np.clip(mean, knots[:-1], knots[1:])
    out[:, 1 : len(knots)] = filled / np.where(widths > 0, widths, 1)
    if column.flags_missing:
        out[:, -1] = is_missing


def _one_hot(codes: Array, column: Column, out: Array) -> None:
    found = positions(codes, column.categories)
    rows = np.flatnonzero(~np.isnan(codes) if column.pools else found >= 0)
    out[rows, found[rows]] = 1  # Any other value is at -1, the pool's place.


def _cyclic(seconds: Array, column: Column, out: Array) -> None:
    rates = [(at + 1) / PERIODS[cycle] for cycle in column.cycles or () for at in range(HARMONICS[cycle])]
    angles = 2 * np.pi * (seconds[:, None] * rates % 1)
    out[:, 0::2], out[:, 1::2] = np.nan_to_num(np.sin(angles)), np.nan_to_num(np.cos(angles))


def fit_columns(source: Source, rows: Array, *, bins: int | None, pool_below: int | None) -> list[Column]:
    """Fits each column to the training `rows`.

    What decides the width of a pooled, piecewise or time column comes from all rows, and never from labels.
    So a model still fits when the split or the partition changes.
    """
    x, clients = source.examples.x, np.zeros(len(source.examples), np.int64)
    for number, owned in enumerate((source.owners or {}).values()):
        clients[owned] = number
    least = least_clients(len(source.owners or ()))
    fitted = []
    for column, values in zip(source.schema.columns, x.T, strict=False):
        if column.cycles is not None:
            fitted.append(
                dataclasses.replace(column, cycles=() if source.schema.is_anomaly else cycles_in(values))
            )
        elif column.scaling is None and pool_below is not None:
            common = _common_codes(values, clients, pool_below, least)
            fitted.append(Column(column.name, None, categories_of(common, source.spellings), pools=True))
        elif column.scaling is None:
            fitted.append(_with_every_category(column, categories_of(values[rows], source.spellings)))
        elif bins is None:
            fitted.append(Column(column.name, fit_scaling(values[rows])))
        else:
            scaling, knots = _fit_piecewise(values[rows], clients[rows], bins, least)
            has_gaps = bool(np.isnan(values).any())
            fitted.append(Column(column.name, scaling, knots=knots, flags_missing=has_gaps))
    return fitted


def least_clients(named: int) -> int:
    """Returns how many of the named clients must share a fact before a plan may hold it."""
    return 3 if named >= 10 else 2 if named >= 2 else 1


def categories_of(codes: Array, spellings: Mapping[float, str]) -> tuple[str, ...]:
    return in_order(spellings[code] for code in np.unique(codes[~np.isnan(codes)]).tolist())


def cycles_in(seconds: Array) -> tuple[Cycle, ...]:
    """Returns the cycles that these times vary in, and go through often enough to learn from."""
    known = seconds[~np.isnan(seconds)]
    if not len(known):
        return ()
    if known.min() >= 0 and known.max() <= DAY:  # Times of day, or seconds since a start.
        wraps = int((np.diff(known) < -DAY / 4).sum())
        return ("day",) if wraps >= _LEAST_CYCLES["day"] - 1 else ()
    if np.abs(known).max() < 10 * _YEAR_1971:  # Counted from a start, so the calendar says nothing.
        return ()

    def is_learnable(cycle: Cycle) -> bool:
        turns, least = known / PERIODS[cycle], _LEAST_CYCLES[cycle]
        varies = len(np.unique(np.floor(turns % 1 * 24))) > 1
        return bool(varies and np.ptp(turns) >= least - 0.1 and len(np.unique(np.floor(turns))) >= least)

    return tuple(filter(is_learnable, PERIODS))


def _with_every_category(column: Column, categories: tuple[str, ...]) -> Column:
    if len(categories) > MAX_CATEGORIES:
        raise PocketfedError(
            f"column {column.name!r:.60} holds {len(categories):,} different words, and a category may have "
            f"{MAX_CATEGORIES:,}; add it to data.drop, or set data.pool_below"
        )
    return Column(column.name, categories=categories)


def _common_codes(codes: Array, clients: Array, least_rows: int, least_clients: int) -> Array:
    known = ~np.isnan(codes)
    distinct, index, counts = np.unique(codes[known], return_inverse=True, return_counts=True)
    pairs = np.unique(clients[known] * len(distinct) + index)
    holders = np.bincount(pairs % max(len(distinct), 1), minlength=len(distinct))
    common = np.flatnonzero((counts >= least_rows) & (holders >= least_clients))
    kept: Array = distinct[common[np.argsort(-counts[common], kind="stable")[:MAX_CATEGORIES]]]
    return kept


def _fit_piecewise(
    values: Array, clients: Array, bins: int, least_clients: int
) -> tuple[Scaling, tuple[float, ...]]:
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    ordered, owners = values[order], clients[order]
    first = _first_shared(owners, least_clients)
    last = len(ordered) - 1 - _first_shared(owners[::-1], least_clients)
    if first >= last or ordered[first] == ordered[last]:
        return _rough_scaling(ordered), (0.0,) * (bins + 1)
    ranks = ((np.arange(bins + 1) + 0.25) / (bins + 0.5) * len(ordered)).astype(int).clip(first, last)
    quantiles, index = np.unique(ordered[ranks], return_inverse=True)
    if len(quantiles) == 1:
        return _rough_scaling(ordered.clip(ordered[first], ordered[last])), (0.0,) * (bins + 1)
    # Each moves to a grid that is coarse beside its bins. A third of a step is in no decimal number.
    widths = np.diff(quantiles)
    steps = 2.0 ** np.floor(np.log2(np.minimum([*widths, math.inf], [math.inf, *widths]) / 4))
    knots = (np.floor(quantiles / steps) + 1 / 3) * steps
    return _rough_scaling(ordered.clip(knots[0], knots[-1])), tuple(knots[index].tolist())


def _first_shared(owners: Array, least_clients: int) -> int:
    """Returns the first place with enough rows before it, and enough clients up to it."""
    arrivals = np.sort(np.unique(owners, return_index=True)[1])
    if len(arrivals) < least_clients:
        return len(owners)
    return max(int(arrivals[least_clients - 1]), _LEAST_ROWS_BEYOND)


def _rough_scaling(values: Array) -> Scaling:
    """Rounds the mean and deviation, from which a column's one unusual value could be worked out."""
    exact = fit_scaling(values)
    scale = 2.0 ** round(math.log2(exact.scale))
    return Scaling(round(exact.mean / scale * 4) * scale / 4, scale)

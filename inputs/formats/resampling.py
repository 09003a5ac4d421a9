"""Finds the rate of a log, and brings readings that were taken at any other rate, or unevenly, to it."""

import math

import numpy as np

from pocketfed.core.arrays import Array

_ON_TIME = 0.01  # Of a period. A reading this close to when it is due is taken as it is.
_AVERAGED_SPAN = 0.75  # Of a period. Below 1, so that readings at the right rate are not averaged.
_MOST_AVERAGED = 1024


def usual_period(steps: Array) -> float | None:
    """Returns the time between readings, rounded, or None if most `steps` do not go forward."""
    median = float(np.median(steps)) if len(steps) else 0.0
    if not median > 0:
        return None
    # A clock that counts whole milliseconds shows 30 Hz as 33, 33, 34.
    usual = steps[np.abs(steps - median) < median / 2]
    period = float(usual.mean()) if len(usual) else median
    rounded = float(f"{period:.2g}")
    return rounded if math.isclose(rounded, period, rel_tol=1e-3) else float(f"{period:.4g}")


class Resampler:
    """Gives one reading each `period`, from the time `start` on, however its input is divided.

    Slower and uneven readings are interpolated along straight lines. Faster ones are first averaged, against
    aliasing. With `hold`, a value is that of the reading nearest its time, or else of the last before it: a
    forecast's input must not be drawn towards what it is to predict.
    """

    def __init__(self, start: float, period: float, *, hold: bool) -> None:
        self._start, self._period, self._hold = start, period, hold
        self._count = 0
        self._recent: tuple[Array, Array] | None = None

    def feed(self, times: Array, values: Array) -> tuple[Array, Array, Array]:
        """Returns the new readings' times and values, and the position in `times` that completed each."""
        phases, kept = (times - self._start) / self._period, 0
        if self._recent is not None:
            kept = len(self._recent[0])
            phases, values = np.concatenate([self._recent[0], phases]), np.vstack([self._recent[1], values])
        first = _first_averaged(phases, np.array(len(phases) - 1))
        self._recent = phases[first:].copy(), values[first:].copy()

        slack = 0.5 if self._hold else _ON_TIME
        due = np.arange(self._count, math.floor(phases[-1] + slack) + 1)
        self._count += len(due)
        after = np.searchsorted(phases + slack, due)
        late = phases[after] - due
        if self._hold:
            resampled = values[after - (late >= slack)]
        else:
            resampled, between = _averaged(phases, values, after), np.flatnonzero(late > slack)
            before = after[between] - 1
            share = late[between] / (phases[before + 1] - phases[before])
            resampled[between] += share[:, None] * (_averaged(phases, values, before) - resampled[between])
        return self._start + due * self._period, resampled, after - kept


def _first_averaged(phases: Array, last: Array) -> Array:
    recent = np.searchsorted(phases, phases[last] - _AVERAGED_SPAN, "right")
    return np.asarray(np.maximum(recent, last + 1 - _MOST_AVERAGED))


def _averaged(phases: Array, values: Array, last: Array) -> Array:
    """Averages each reading at `last` with those just before it. Missing values do not count."""
    first = _first_averaged(phases, last)
    if np.array_equal(first, last):
        return values.take(last, axis=0)
    padded = np.vstack([values, values[:1]])  # `reduceat` takes no bound past the end.
    bounds, is_known = np.column_stack([first, last + 1]).ravel(), ~np.isnan(padded)
    sums = np.add.reduceat(np.where(is_known, padded, 0), bounds)[::2]
    with np.errstate(invalid="ignore"):
        means: Array = sums / np.add.reduceat(is_known, bounds, dtype=np.int64)[::2]
    return means

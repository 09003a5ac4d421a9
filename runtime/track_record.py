"""Damps a forecast by how well the model has lately done on the same log.

A model that was trained in one week may be far worse than the last value in the next. So the change that it
predicts is multiplied by the weight from 0 to 1 that would have given its earlier forecasts the least squared
error: a combination of two forecasts (Bates and Granger, 1969), the other being the last value.
"""

import collections

import numpy as np

from pocketfed.core.arrays import Array

MEMORY = 50  # In horizons. Older forecasts fade by a factor of e in this time.


class TrackRecord:
    """The forecasts for one client's log. Times are in readings."""

    def __init__(self, horizon: int, outputs: int) -> None:
        self._horizon, self._fading = horizon, 1 - 1 / (MEMORY * horizon)
        self._open: collections.deque[tuple[float, Array, Array]] = collections.deque()
        self._agreement, self._boldness = np.zeros((2, outputs))

    def weigh(self, time: float, last: Array, change: Array) -> Array:
        """Records a forecast of `change` from the value `last`, and returns the weight that it deserves."""
        if self._open and time < self._open[-1][0]:  # The clock was set back.
            self._open.clear()
        while self._open and (wait := self._open[0][0] + self._horizon - time) < 0.5:
            _, start, predicted = self._open.popleft()
            if wait > -0.5:
                self._agreement = self._fading * self._agreement + predicted * (last - start)
                self._boldness = self._fading * self._boldness + predicted**2
        self._open.append((time, last, change))
        weights = np.divide(self._agreement, self._boldness, np.ones(len(last)), where=self._boldness > 0)
        return weights.clip(0, 1)

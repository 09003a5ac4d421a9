"""Units, and axes with round ticks."""

import math
from dataclasses import dataclass

import numpy as np

from pocketfed.pages.history import Column

_MOST_STEPS = 5  # As many labels as fit across a phone.
_SMALLEST = 1e-100


@dataclass(frozen=True)
class Unit:
    """`multiples` are (size, suffix), from the smallest. A `whole` unit has no fractions."""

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
    """It runs from its first tick to its last. `ticks` are (value, label)."""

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
        """0 at the axis's start and 1 at its end. What is far outside is brought to just outside."""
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

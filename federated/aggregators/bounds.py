"""Bounds on example count and update norm, fixed before each attempt at a round.

An update whose norm is far out of line for its number of steps is rejected. One from a client that is far
larger than the others counts, with a capped weight. Within the bounds FedAvg is exact.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from pocketfed.core.arrays import Vector, norm
from pocketfed.core.settings import TrainingSettings
from pocketfed.runtime.manifest import Scale

MARGIN = 30  # About halfway, in ratio, between an honest update and one inflated a thousandfold.
MAX_GROWTH = 4  # Per attempt, so that one odd cohort cannot throw the bounds open.
DECAY = 0.95
FLOOR = 0.1  # Of the plan's sizes: near convergence most updates vanish while a hard client's does not.


@dataclass(frozen=True)
class UpdateSize:
    """An update's `norm`, and the norms of its two parts relative to its number of steps."""

    examples: int
    update_size: float
    statistics_size: float
    norm: float


def growth(examples: int, training: TrainingSettings) -> float:
    """SGD's noise, and so an update's norm, grows with steps and shrinks with batch size."""
    steps = training.steps_for(examples)
    if training.is_adaptive:
        # Steps are as long at any batch size. They add up to between the root of their number and all of it.
        return math.pow(steps, 0.75)
    gain = min((steps + 1) / 2, 1 / (1 - training.option("momentum")))  # Momentum takes steps to build up.
    return gain * math.sqrt(steps / training.batch_for(examples))


def measure(update: Vector, examples: int, training: TrainingSettings, trainable_size: int) -> UpdateSize:
    """Measures an update so that clients of any size compare."""
    expected = growth(examples, training)
    trainable, others = norm(update[:trainable_size]), norm(update[trainable_size:])
    return UpdateSize(examples, trainable / expected, others / expected, trainable)


def why_rejected(found: UpdateSize, scale: Scale) -> str | None:
    """Why an update is out of bounds, if it is."""
    for name, excess in _excesses(found, scale).items():
        if excess > MARGIN:
            return f"changes the {name} {excess:,.0f} times more than usual, over the bound of {MARGIN}"
    return None


def influence(found: UpdateSize, scale: Scale, training: TrainingSettings) -> tuple[float, float]:
    """An accepted update's weight in the mean, and a factor to scale it by: usually its examples, and 1."""
    credited = min(found.examples, scale.most_examples)
    # Claiming more examples must not buy a longer update without end.
    excess = max(_excesses(found, scale).values(), default=0.0)
    excess *= growth(found.examples, training) / growth(credited, training)
    # Weight and norm share one margin, since their product is what moves the model.
    spare = MARGIN / max(excess, 1e-9)
    return min(credited, scale.largest_client * max(1.0, spare)), min(1.0, spare)


def _excesses(found: UpdateSize, scale: Scale) -> dict[str, float]:
    sizes = {
        "weights": (found.update_size, scale.update_size),
        "statistics": (found.statistics_size, scale.statistics_size),
    }
    return {name: size / usual for name, (size, usual) in sizes.items() if usual > 0}


@dataclass(frozen=True)
class RecentUpdates:
    """How many devices there are, and the latest update of each that a round's attempts heard from."""

    population: int
    seen: Mapping[str, UpdateSize]

    @property
    def may_widen(self) -> bool:
        return len(self.seen) >= min(2, self.population)


def next_scale(scale: Scale, recent: RecentUpdates, *, planned: Scale, committed: bool) -> Scale:
    """The scale for the next attempt. In a fleet of two or more, no single device can raise it."""
    seen = list(recent.seen.values())
    if not seen:
        return scale

    def high(values: list[float]) -> float:
        # A failed attempt is judged on rejected updates too, so it takes a majority to move anything.
        return sorted(values)[-2:][0] if committed else statistics.median_low(values)

    def follow(now: float, observed: float, least: float) -> float:
        if not recent.may_widen:
            return max(least, min(observed, now))
        return max(least, min(observed, MAX_GROWTH * now) if now > 0 else observed)

    def follow_size(now: float, sizes: list[float], at_first: float) -> float:
        return follow(now, high(sizes), max(DECAY * now, FLOOR * at_first))

    counts = [float(each.examples) for each in seen]
    return Scale(
        follow(scale.typical_client, statistics.median_low(counts), scale.typical_client),
        follow(scale.largest_client, high(counts), scale.largest_client),
        follow_size(scale.update_size, [each.update_size for each in seen], planned.update_size),
        follow_size(scale.statistics_size, [each.statistics_size for each in seen], planned.statistics_size),
    )

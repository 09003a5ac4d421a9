"""Rounds to a target, as McMahan et al. (2017) count them."""

from collections.abc import Iterable

Curve = list[tuple[int, float]]  # Test accuracy at each round that was evaluated, in order.


def best_so_far(curves: Iterable[Curve]) -> Curve:
    """At each round, the best accuracy that any of the curves has had up to then."""
    best: dict[int, float] = {}
    highest = 0.0
    for number, accuracy in sorted(point for curve in curves for point in curve):
        best[number] = highest = max(highest, accuracy)
    return list(best.items())


def rounds_to_target(curves: Iterable[Curve], target: float) -> float | None:
    """Where `best_so_far` crosses the target, with straight lines between its points.

    Nothing is known from before the first evaluation, so a target that is met there counts as met then.
    """
    before: tuple[int, float] | None = None
    for number, accuracy in best_so_far(curves):
        if accuracy >= target:
            if before is None:
                return float(number)
            return before[0] + (number - before[0]) * (target - before[1]) / (accuracy - before[1])
        before = number, accuracy
    return None

"""Who is invited to a round, and how many must report (Bonawitz et al., 2019)."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from pocketfed.models.experiment.settings import Settings
from pocketfed.models.rounds.randomness import permutation

_SLACK = 1e-9  # So that 0.29 * 100 is 29 and 1.1 * 10 is 11.


@dataclass(frozen=True)
class Quota:
    """A round invites `invited` devices, closes at `goal` updates, and is retried below `quorum`."""

    invited: int
    goal: int
    quorum: int


def quota_for(settings: Settings, *, eligible: int) -> Quota:
    # A fleet that has shrunk keeps the goal of its intended size, so a few devices cannot steer it.
    population = max(eligible, settings.fleet.min_devices or 0)
    goal = max(1, math.floor(settings.training.fraction * population + _SLACK))
    return Quota(
        invited=min(eligible, math.ceil(goal * (1 + settings.fleet.over_selection) - _SLACK)),
        goal=goal,
        quorum=max(1, math.ceil(goal * settings.fleet.quorum - _SLACK)),
    )


def invite(eligible: Collection[str], count: int, *, seed: int, round_number: int, attempt: int) -> list[str]:
    """A uniform sample without replacement, in random order, that depends on nothing but its arguments."""
    ordered = sorted(eligible)
    return [ordered[at] for at in permutation(len(ordered), "cohort", seed, round_number, attempt)[:count]]

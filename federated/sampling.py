"""Who is invited to a round, and how many must report (Bonawitz et al., 2019)."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from pocketfed.core.randomness import sample
from pocketfed.core.settings import Settings

SLACK = 1e-9  # So that 0.29 * 100 is 29 and 1.1 * 10 is 11.


@dataclass(frozen=True)
class Quota:
    """A round invites `invited` clients, closes at `goal` updates, and fails below `quorum`."""

    invited: int
    goal: int
    quorum: int


def quota_for(settings: Settings, *, eligible: int, most: float = math.inf) -> Quota:
    """The quota for the share C of the `eligible` clients, with a goal of at `most` so many."""
    # A fleet that has shrunk keeps the goal of its intended size, so a few devices cannot steer it.
    population = max(eligible, settings.fleet.min_devices or 0)
    goal = max(1, math.floor(min(settings.training.fraction * population + SLACK, most)))
    invited = min(eligible, math.ceil(goal * (1 + settings.fleet.over_selection) - SLACK))
    return Quota(invited, goal, quorum=max(1, math.ceil(goal * settings.fleet.quorum - SLACK)))


def invite(eligible: Collection[str], count: int, *, seed: int, round_number: int, attempt: int) -> list[str]:
    """A uniform sample that depends on nothing but its arguments, so that a resumed run draws it again."""
    return sample(eligible, count, "cohort", seed, round_number, attempt)

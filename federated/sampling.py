"""Who is invited to a round, and how many must report (Bonawitz et al., 2019)."""

import math
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from pocketfed.core.randomness import sample
from pocketfed.core.settings import Settings
from pocketfed.federated.privacy.mechanism import poisson_sample
from pocketfed.federated.secagg.formats import MAX_MEMBERS

_SLACK = 1e-9  # So that 0.29 * 100 is 29 and 1.1 * 10 is 11.


@dataclass(frozen=True)
class Quota:
    """A round invites `invited` devices, closes at `goal` updates, and is retried below `quorum`."""

    invited: int
    goal: int
    quorum: int


def choose(
    settings: Settings, eligible: Collection[str], *, round_number: int, attempt: int
) -> tuple[list[str], Quota]:
    if settings.privacy.epsilon is None:
        quota, seed = quota_for(settings, eligible=len(eligible)), settings.training.seed
        return invite(eligible, quota.invited, seed=seed, round_number=round_number, attempt=attempt), quota
    cohort = poisson_sample(eligible, settings.training.fraction)
    if not settings.privacy.secure_aggregation:
        return cohort, Quota(len(cohort), len(cohort), quorum=0)
    if len(cohort) > MAX_MEMBERS:
        cohort = sorted(secrets.SystemRandom().sample(cohort, MAX_MEMBERS))
    return cohort, Quota(len(cohort), len(cohort), _threshold(settings, len(cohort)))


def is_enough(settings: Settings, *, eligible: int) -> bool:
    """Whether a round is worth starting. A private one spends its budget however few take part."""
    if settings.privacy.epsilon is None:
        return eligible >= quota_for(settings, eligible=eligible).quorum
    expected = eligible * settings.training.fraction + _SLACK
    if settings.privacy.secure_aggregation and expected < settings.privacy.least_cohort:
        return False
    return eligible >= max(1, settings.fleet.quorum * (settings.fleet.min_devices or 0))


def quota_for(settings: Settings, *, eligible: int) -> Quota:
    # A fleet that has shrunk keeps the goal of its intended size, so a few devices cannot steer it.
    population = max(eligible, settings.fleet.min_devices or 0)
    goal = max(1, math.floor(settings.training.fraction * population + _SLACK))
    if settings.privacy.secure_aggregation:
        goal = min(goal, MAX_MEMBERS)
        quorum = _threshold(settings, goal)
    else:
        quorum = max(1, math.ceil(goal * settings.fleet.quorum - _SLACK))
    return Quota(min(eligible, math.ceil(goal * (1 + settings.fleet.over_selection) - _SLACK)), goal, quorum)


def _threshold(settings: Settings, members: int) -> int:
    """Of a secure sum: more than two thirds unless set, and always a majority."""
    return max(settings.privacy.threshold or 2 * members // 3 + 1, members // 2 + 1, 2)


def invite(eligible: Collection[str], count: int, *, seed: int, round_number: int, attempt: int) -> list[str]:
    return sample(eligible, count, "cohort", seed, round_number, attempt)

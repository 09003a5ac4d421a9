"""Secure aggregation (Bonawitz et al., 2017), alone or under differential privacy.

The server sees only the cohort's sum. The protocol that hides the rest is in `secagg/`.
"""

import math
import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pocketfed.core.arrays import Words
from pocketfed.core.settings import MAX_SECURE_COHORT, Settings
from pocketfed.federated.aggregator import SLACK, Aggregator, AggregatorState, Outcome, quota_for
from pocketfed.federated.aggregators.bounds import growth
from pocketfed.federated.aggregators.private import PrivateAggregator
from pocketfed.federated.backend import AttemptFailed, Backend, Quota, Script, SecureSum, Terms
from pocketfed.federated.privacy import Mechanism
from pocketfed.federated.round_metrics import CohortMetrics
from pocketfed.federated.secagg.formats import FixedPoint
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.manifest import Manifest

_WIDENING = 16


class SecureAggregator(Aggregator):
    """The mean by examples. No bound can be applied to a masked update, but one too large is scaled down."""

    shares_scores = False
    is_secure = True

    def encode(self, update: LocalUpdate, terms: Terms, client: str) -> Words:
        return FixedPoint.of(terms).weighted(update)

    def summand(self, update: LocalUpdate, terms: Terms) -> tuple[LocalUpdate, bool]:
        factor = FixedPoint.of(terms).factor_to_fit(update)
        if factor is None:
            return LocalUpdate(update.delta, 0, 0.0), False
        return replace(update, delta=update.delta * np.float32(factor)), factor < 1

    def quota(self, eligible: int) -> Quota:
        quota = quota_for(self.settings, eligible=eligible, most=MAX_SECURE_COHORT)
        return replace(quota, quorum=_threshold(self.settings, quota.goal))

    def attempt(
        self, backend: Backend, state: AggregatorState, cohort: list[str], quota: Quota, number: int
    ) -> Script[Outcome]:
        limit = state.secure or first_limit(self.manifest)
        terms = Terms(round=number, cohort=quota.goal, limit=limit)
        try:
            total = yield from backend.train_securely(terms, cohort, quota, self.manifest.model.size)
        except AttemptFailed as failure:
            return Outcome(state, failure=str(failure))
        if total.examples == 0:
            return Outcome(state, failure="no update in the secure sum was finite", at_fault=total.clients)
        if total.diverged:
            backend.notify(
                f"round {number}: updates not finite, and left out of the secure sum: {total.diverged}"
            )
        if total.clipped:
            backend.notify(f"round {number}: updates scaled down to fit the secure sum: {total.clipped}")
        metrics = CohortMetrics(
            cohort=tuple(total.clients),
            train_loss=total.loss / total.examples,
            rejected=total.rejected + total.diverged,
        )
        state = replace(state, secure=next_limit(limit, total, self.manifest))
        return Outcome(state, (total.values / total.examples).astype(np.float32), metrics)


class PrivateSecureAggregator(PrivateAggregator):
    """Each device clips its own update, and the server adds noise to their secure sum."""

    is_secure = True

    def encode(self, update: LocalUpdate, terms: Terms, client: str) -> Words:
        return FixedPoint.of(terms).bounded(self.summand(update, terms)[0].delta)

    def summand(self, update: LocalUpdate, terms: Terms) -> tuple[LocalUpdate, bool]:
        return LocalUpdate(Mechanism(self.manifest, terms.clip).contribution(update.delta), 1, 0.0), False

    def is_enough(self, eligible: int) -> bool:
        expected = eligible * self.settings.training.fraction + SLACK
        return expected >= self.settings.privacy.least_cohort and super().is_enough(eligible)

    def sample(self, eligible: Collection[str]) -> tuple[list[str], Quota]:
        cohort, _ = super().sample(eligible)
        if len(cohort) > MAX_SECURE_COHORT:
            cohort = sorted(secrets.SystemRandom().sample(cohort, MAX_SECURE_COHORT))
        return cohort, Quota(len(cohort), len(cohort), _threshold(self.settings, len(cohort)))

    def sum_contributions(
        self, backend: Backend, mechanism: Mechanism, cohort: list[str], quota: Quota, number: int
    ) -> Script[tuple[NDArray[np.float64], Sequence[str]]]:
        terms = Terms(
            round=number, cohort=max(1, quota.goal), limit=mechanism.sensitivity, clip=mechanism.clip
        )
        total = yield from backend.train_securely(terms, cohort, quota, mechanism.size)
        return total.values, total.clients


def first_limit(manifest: Manifest) -> float:
    """A few times the norm of the largest client's weighted update, which no single value of it can reach."""
    scale, training = manifest.scale, manifest.settings.training
    examples = math.ceil(scale.largest_client)
    usual_norm = growth(examples, training) * math.hypot(scale.update_size, scale.statistics_size)
    return 4 * examples * (usual_norm or 1.0)


def next_limit(limit: float, total: SecureSum, manifest: Manifest) -> float:
    """Wider if an update did not fit, but never so wide that a wild one costs the others their precision."""
    widest = 4 * first_limit(manifest) * max(1.0, total.examples / manifest.scale.largest_client)
    return max(limit, min(_WIDENING * limit, widest)) if total.clipped else limit


def _threshold(settings: Settings, members: int) -> int:
    """The fewest clients that a sum may have: more than two thirds unless set, and always a majority."""
    return max(settings.privacy.threshold or 2 * members // 3 + 1, members // 2 + 1, 2)

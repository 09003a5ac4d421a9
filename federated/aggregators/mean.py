"""FedAvg's own rule: the mean of the updates, weighted by examples, within the bounds on any one client."""

import math
from dataclasses import replace

import numpy as np

from pocketfed.core.arrays import Vector, is_float32, norm
from pocketfed.federated.aggregator import Aggregator, AggregatorState, Outcome, Upload
from pocketfed.federated.aggregators import bounds
from pocketfed.federated.backend import Accumulator, Backend, Quota, Script, Terms
from pocketfed.federated.compression.levels import encode_update, noise_allowance
from pocketfed.federated.round_metrics import CohortMetrics
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.manifest import Manifest, Scale


class MeanAggregator(Aggregator):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._failed: dict[str, bounds.UpdateSize] = {}  # What this round's failed attempts have seen.

    def encode(self, update: LocalUpdate, terms: Terms, client: str) -> Upload:
        payload = encode_update(
            update, self.manifest, cohort=terms.cohort or 1, client=client, round_number=terms.round
        )
        return Upload(payload, update.examples, update.loss)

    def combiner(self, backend: Backend) -> Accumulator:
        """What the accepted updates are given to. Another rule, such as a median, overrides this."""
        return backend.accumulator(self.manifest.model.size)

    def attempt(
        self, backend: Backend, state: AggregatorState, cohort: list[str], quota: Quota, number: int
    ) -> Script[Outcome]:
        population, combiner = len(backend.clients), self.combiner(backend)
        updates = UpdateFilter(self.manifest, quota, state.scale, combiner)
        # Only `max` compression depends on the cohort's size.
        terms = Terms(round=number, cohort=quota.goal if self.settings.compression.level == "max" else None)
        rejected = yield from backend.train(terms, cohort, quota, updates.accept)

        accepted, has_quorum = updates.accepted, len(updates.accepted) >= quota.quorum
        # Once an attempt has its quorum, only what it accepted moves the bounds.
        self._failed = {} if has_quorum else self._failed | accepted | updates.out_of_bounds
        recent = bounds.RecentUpdates(population, accepted if has_quorum else self._failed)
        scale = bounds.next_scale(state.scale, recent, planned=self.manifest.scale, committed=has_quorum)
        is_widened = scale.typical_client > state.scale.typical_client
        state = replace(
            state, scale=scale, rejected=tuple(sorted({*state.rejected, *rejected} - set(accepted)))
        )

        if not has_quorum:
            failure = f"{len(accepted)} of the {quota.quorum} updates needed were accepted"
            for client, reason in list(rejected.items())[:1]:
                failure += f" and {len(rejected)} rejected (device {client}: {reason})"
            is_cause = len(accepted) + len(rejected) >= quota.quorum
            return Outcome(state, failure=failure, at_fault=list(rejected) if is_cause else ())
        if is_widened and 2 * len(updates.capped) > len(
            accepted
        ):  # Capping most would only distort the mean.
            return Outcome(
                state, failure="most devices hold far more data than expected, so the bounds widen"
            )
        backend.note_weights(dict.fromkeys(accepted) | updates.capped, number)
        update = combiner.mean().astype(np.float32)
        return Outcome(state, update, updates.metrics(update, rejected=len(rejected)))


class UpdateFilter:
    """Decides which of one attempt's updates count, and for how much, and passes those on."""

    def __init__(self, manifest: Manifest, quota: Quota, scale: Scale, combiner: Accumulator) -> None:
        self._manifest, self._quota, self._scale, self._combiner = manifest, quota, scale, combiner
        self.accepted: dict[str, bounds.UpdateSize] = {}
        self.out_of_bounds: dict[str, bounds.UpdateSize] = {}
        self.capped: dict[str, float] = {}
        self._weight = self._loss = self._squares = 0.0

    def accept(self, client: str, update: LocalUpdate) -> str | None:
        """Returns why the update is rejected, or None."""
        manifest, training = self._manifest, self._manifest.settings.training
        if update.examples == 0:
            return "malformed: it was trained on no examples"
        size = bounds.measure(update.delta, update.examples, training, manifest.model.trainable_size)
        if allowance := noise_allowance(manifest, examples=update.examples, cohort=self._quota.goal):
            size = replace(size, update_size=size.update_size / math.sqrt(1 + allowance))
        if not (math.isfinite(size.update_size + size.statistics_size) and is_float32(update.loss)):
            return "not finite: it holds NaN or infinity"
        weight, factor = float(update.examples), 1.0
        if manifest.settings.fleet.bounds:
            if reason := bounds.why_rejected(size, self._scale):
                self.out_of_bounds[client] = size
                return reason
            weight, factor = bounds.influence(size, self._scale, training)
        if weight < update.examples:
            self.capped[client] = weight
        self.accepted[client] = size
        self._combiner.add(update.delta if factor == 1 else update.delta * np.float32(factor), weight)
        self._weight += weight
        self._loss += weight * update.loss
        self._squares += weight * (factor * size.norm) ** 2
        return None

    def metrics(self, mean: Vector, *, rejected: int) -> CohortMetrics:
        """Drift is the weighted root mean square distance of the updates from their `mean`."""
        centre = norm(mean[: self._manifest.model.trainable_size])
        return CohortMetrics(
            cohort=tuple(sorted(self.accepted)),
            train_loss=self._loss / self._weight,
            rejected=rejected,
            drift=math.sqrt(max(0.0, self._squares / self._weight - centre**2)),
        )

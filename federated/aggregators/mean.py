"""The verdicts of one attempt at a round."""

import dataclasses
import math
from collections.abc import Collection

import numpy as np

from pocketfed.core.arrays import Vector
from pocketfed.core.errors import DivergedError, PocketfedError
from pocketfed.federated.aggregator import Attendance, Limits
from pocketfed.federated.aggregators import bounds
from pocketfed.federated.compression.uploads import noise_allowance
from pocketfed.federated.sampling import Quota
from pocketfed.runtime.manifest import Manifest


def is_float32(number: float) -> bool:
    """Whether it is finite even in single precision, so that no sum of such numbers overflows a double."""
    return abs(number) < 3.4e38


class Tally:
    """Decides which updates count. It keeps none of them: the caller folds in those that are admitted."""

    def __init__(self, manifest: Manifest, quota: Quota, scale: bounds.Scale) -> None:
        self.quota = quota
        self.accepted: dict[str, bounds.Measure] = {}
        self.rejected: dict[str, str] = {}
        self.weights: dict[str, float] = {}
        self._squares = 0.0
        self._manifest = manifest
        self._scale = scale
        self._out_of_bounds: dict[str, bounds.Measure] = {}

    @property
    def is_full(self) -> bool:
        return len(self.accepted) >= self.quota.goal

    @property
    def has_quorum(self) -> bool:
        return len(self.accepted) >= self.quota.quorum

    @property
    def capped(self) -> dict[str, float]:
        """The weight of each accepted update that counts for less than its examples."""
        return {c: weight for c, weight in self.weights.items() if weight < self.accepted[c].examples}

    def admit(self, client: str, update: Vector, *, examples: int, loss: float) -> Vector | None:
        """The update as it counts, with its weight in `weights`; or None, with the reason in `rejected`."""
        manifest, settings = self._manifest, self._manifest.settings
        found = bounds.measure(update, examples, settings.training, manifest.model.trainable_size)
        if allowance := noise_allowance(manifest, examples=examples, cohort=self.quota.goal):
            found = dataclasses.replace(found, update_size=found.update_size / math.sqrt(1 + allowance))
        if not (math.isfinite(found.update_size + found.statistics_size) and is_float32(loss)):
            self.rejected[client] = "not finite: it holds NaN or infinity"
            return None
        weight, factor = float(examples), 1.0
        # Under privacy, clipping bounds an update instead, or else its mask hides it.
        if settings.fleet.bounds and not settings.privacy.is_on:
            if reason := bounds.objection(found, self._scale):
                self.rejected[client], self._out_of_bounds[client] = reason, found
                return None
            weight, factor = bounds.influence(found, self._scale, settings.training)
        self.accepted[client], self.weights[client] = found, weight
        self._squares += weight * (factor * found.norm) ** 2
        return update if factor == 1 else update * np.float32(factor)

    def attendance(self, mean: Vector, train_loss: float) -> Attendance:
        """Drift is the root mean square distance of the updates from their `mean`, weighted by examples."""
        centre = bounds.norm(mean[: self._manifest.model.trainable_size])
        mean_square = self._squares / sum(self.weights.values())
        is_hidden = self._manifest.settings.privacy.secure_aggregation
        return Attendance(
            cohort=tuple(sorted(self.accepted)),
            train_loss=train_loss,
            rejected=len(self.rejected),
            drift=None if is_hidden else math.sqrt(max(0.0, mean_square - centre**2)),
        )

    def close(self, limits: Limits, witnesses: bounds.Witnesses) -> tuple[Limits, str | None]:
        """The limits for the next attempt, and why this one failed if it did.

        Adds this attempt to `witnesses`. Once a round succeeds, only what it accepted counts.
        """
        witnesses.seen = (
            self.accepted if self.has_quorum else witnesses.seen | self.accepted | self._out_of_bounds
        )
        scale = bounds.adjusted(
            self._scale, witnesses, planned=self._manifest.scale, committed=self.has_quorum
        )
        rejected = {*limits.rejected, *self.rejected} - self.accepted.keys()
        limits = dataclasses.replace(limits, scale=scale, rejected=tuple(sorted(rejected)))
        if not self.has_quorum:
            return limits, self.shortfall()
        # Capping most of a cohort would only distort its mean.
        if 2 * len(self.capped) > len(self.accepted) and scale.typical_client > self._scale.typical_client:
            return limits, "most devices hold far more data than the plan expected, so its bounds are widened"
        return limits, None

    @property
    def at_fault(self) -> list[str]:
        """The clients whose rejected updates kept the attempt from its quorum."""
        is_cause = len(self.accepted) < self.quota.quorum <= len(self.accepted) + len(self.rejected)
        return list(self.rejected) if is_cause else []

    def shortfall(self) -> str:
        """Why the attempt failed, in words."""
        text = f"{len(self.accepted)} of the {self.quota.quorum} updates needed were accepted"
        for client, reason in list(self.rejected.items())[:1]:
            text += f" and {len(self.rejected)} rejected (device {client}: {reason})"
        return text


class Persistence:
    """When to stop retrying a round.

    In a simulation or a rehearsal no help will come. A real fleet is waited for, unless its own updates
    keep failing the round; no single device can end the run of a larger fleet.
    """

    MAX_ATTEMPTS = 1000
    MAX_WITH_REJECTIONS = 10

    def __init__(self, *, is_local: bool, fleet: int) -> None:
        self._is_local, self._fleet = is_local, fleet
        self._attempts = self._with_rejections = 0
        self._at_fault: set[str] = set()

    @property
    def is_diverging(self) -> bool:
        return len(self._at_fault) >= (1 if self._is_local else min(2, self._fleet))

    def note_failure(self, round_number: int, shortfall: str, *, at_fault: Collection[str]) -> None:
        self._attempts += 1
        self._with_rejections += bool(at_fault)
        self._at_fault.update(at_fault)
        if self._with_rejections >= self.MAX_WITH_REJECTIONS and self.is_diverging:
            raise DivergedError(round_number, shortfall)
        if self._is_local and self._attempts >= self.MAX_ATTEMPTS:
            raise PocketfedError(f"round {round_number} failed {self._attempts:,} times: {shortfall}")


class EmptySums:
    """Stops a private run that would spend its budget on noise alone.

    An update that is not finite contributes zeros, so a sum of exactly zero holds no other kind.
    """

    def __init__(self) -> None:
        self._clients: set[str] = set()

    def note(self, round_number: int, clients: Collection[str], *, is_zero: bool, population: int) -> None:
        self._clients = {*self._clients, *clients} if is_zero else set()
        if len(self._clients) >= min(10, population // 2 + 1):
            raise DivergedError(round_number, "no device's update is finite, so no more budget is spent")

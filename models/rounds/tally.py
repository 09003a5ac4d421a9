"""The verdicts of one attempt at a round."""

import dataclasses
import math

from pocketfed.models.compression.uploads import noise_allowance
from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import DivergedError, PocketfedError
from pocketfed.models.plan.manifest import Manifest
from pocketfed.models.rounds import bounds
from pocketfed.models.rounds.outcome import Attendance
from pocketfed.models.rounds.selection import Quota


def is_float32(number: float) -> bool:
    """Whether it is finite even in single precision, so that no sum of such numbers overflows a double."""
    return abs(number) < 3.4e38


class Tally:
    """Decides which updates count. It keeps none of them: the caller folds in those that are admitted."""

    def __init__(self, manifest: Manifest, quota: Quota, scale: bounds.Scale) -> None:
        self.quota = quota
        self.accepted: dict[str, bounds.Measure] = {}
        self.rejected: dict[str, str] = {}
        self._manifest = manifest
        self._scale = scale
        self._out_of_bounds: dict[str, bounds.Measure] = {}

    @property
    def is_full(self) -> bool:
        return len(self.accepted) >= self.quota.goal

    @property
    def has_quorum(self) -> bool:
        return len(self.accepted) >= self.quota.quorum

    def admit(self, client: str, update: Vector, *, examples: int, loss: float) -> bool:
        """Whether the update counts. If it does not, the reason is in `rejected`."""
        manifest, settings = self._manifest, self._manifest.settings
        found = bounds.measure(update, examples, settings.training, manifest.model.trainable_size)
        if allowance := noise_allowance(manifest, examples=examples, cohort=self.quota.goal):
            found = dataclasses.replace(found, update_size=found.update_size / math.sqrt(1 + allowance))
        # Under privacy, clipping bounds an update instead, or else its mask hides it.
        is_bounded = settings.fleet.bounds and not settings.privacy.is_on
        if not (math.isfinite(found.update_size + found.statistics_size) and is_float32(loss)):
            self.rejected[client] = "not finite: it holds NaN or infinity"
        elif is_bounded and (reason := bounds.objection(found, self._scale)):
            self.rejected[client] = reason
            self._out_of_bounds[client] = found
        else:
            self.accepted[client] = found
        return client in self.accepted

    def attendance(self, mean: Vector, train_loss: float) -> Attendance:
        """Drift is the root mean square distance of the updates from their `mean`, weighted by examples."""
        seen, centre = self.accepted.values(), bounds.norm(mean[: self._manifest.model.trainable_size])
        mean_square = sum(each.examples * each.norm**2 for each in seen) / sum(each.examples for each in seen)
        is_hidden = self._manifest.settings.privacy.secure_aggregation
        return Attendance(
            cohort=tuple(sorted(self.accepted)),
            train_loss=train_loss,
            rejected=len(self.rejected),
            drift=None if is_hidden else math.sqrt(max(0.0, mean_square - centre**2)),
        )

    def next_scale(self, witnesses: bounds.Witnesses) -> bounds.Scale:
        """Adds this attempt to `witnesses`. Once a round succeeds, only what it accepted counts."""
        witnesses.seen = (
            self.accepted if self.has_quorum else witnesses.seen | self.accepted | self._out_of_bounds
        )
        return bounds.adjusted(
            self._scale, witnesses, planned=self._manifest.scale, committed=self.has_quorum
        )

    def shortfall(self) -> str:
        """Why the attempt failed, in words."""
        text = f"{len(self.accepted)} of the {self.quota.quorum} updates needed were accepted"
        for client, reason in list(self.rejected.items())[:1]:
            text += f" and {len(self.rejected)} rejected (device {client}: {reason})"
        return text


class Persistence:
    """When to stop retrying a round whose clients are all on this machine, so that no help will come."""

    MAX_ATTEMPTS = 1000
    MAX_WITH_REJECTIONS = 10

    def __init__(self) -> None:
        self._attempts = self._with_rejections = 0

    def note_failure(self, round_number: int, shortfall: str, *, rejections: bool) -> None:
        self._attempts += 1
        self._with_rejections += rejections
        if self._with_rejections >= self.MAX_WITH_REJECTIONS:
            raise DivergedError(round_number, shortfall)
        if self._attempts >= self.MAX_ATTEMPTS:
            raise PocketfedError(f"round {round_number} failed {self._attempts:,} times: {shortfall}")

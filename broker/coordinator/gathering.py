"""One attempt at getting the mean of a cohort's updates: in the clear, or as a secure sum."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pocketfed.broker.coordinator.answers import Updates
from pocketfed.broker.coordinator.dispatch import Dispatcher
from pocketfed.broker.coordinator.machine import Script, Work
from pocketfed.broker.protocol.messages import Answer, secure_terms
from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.aggregator import Attendance, Limits
from pocketfed.federated.aggregators.bounds import Witnesses
from pocketfed.federated.aggregators.mean import EmptySums, Tally
from pocketfed.federated.compression.payload import exact_size
from pocketfed.federated.privacy.mechanism import Mechanism
from pocketfed.federated.sampling import Quota
from pocketfed.federated.secagg.fixed_point import FixedPoint, Totals, first_limit, next_limit
from pocketfed.federated.secagg.formats import GREETING_BYTES, STEPS, Step
from pocketfed.runtime.manifest import Manifest

if TYPE_CHECKING:
    from pocketfed.federated.secagg.server import Collector


@dataclass(frozen=True, eq=False)
class Gathered:
    """With no `mean` it failed: `shortfall` says why, and `at_fault` whose updates caused that."""

    limits: Limits
    mean: Vector | None = None
    attendance: Attendance | None = None
    shortfall: str = ""
    at_fault: Collection[str] = ()
    weights: Mapping[str, float | None] = field(default_factory=dict)  # None unless it was capped.


class Gathering:
    def __init__(
        self,
        dispatcher: Dispatcher,
        manifest: Manifest,
        number: int,
        limits: Limits,
        witnesses: Witnesses,
        empty_sums: EmptySums,
    ) -> None:
        self._dispatcher, self._manifest, self._number, self._limits = dispatcher, manifest, number, limits
        self._witnesses, self._empty_sums = witnesses, empty_sums
        self._mechanism = None if manifest.budget is None else Mechanism(manifest, limits.clip)

    def run(self, cohort: list[str], quota: Quota) -> Script[Gathered]:
        is_secure = self._manifest.settings.privacy.secure_aggregation
        return self._securely(cohort, quota) if is_secure else self._in_the_clear(cohort, quota)

    def _in_the_clear(self, cohort: list[str], quota: Quota) -> Script[Gathered]:
        spec, tally = self._manifest.model, Tally(self._manifest, quota, self._limits.scale)
        updates = Updates(tally, spec, self._mechanism)
        # Only `max` needs the cohort's size, and under differential privacy it is a secret.
        size = quota.goal if self._manifest.settings.compression.level == "max" else None
        task = self._dispatcher.task("train", self._number, cohort=size)
        call = yield from self._dispatcher.assign(
            task, cohort, updates.judge, quota, max_bytes=exact_size(spec.size)
        )
        if self._mechanism is not None:
            return (yield from self._release(self._mechanism, updates.mean.total(), call.accepted))
        tally.rejected.update(call.rejected)
        limits, shortfall = tally.close(self._limits, self._witnesses)
        if shortfall is not None:
            return Gathered(limits, shortfall=shortfall, at_fault=tally.at_fault)
        mean, weights = updates.mean.update(), dict.fromkeys(tally.accepted) | tally.capped
        return Gathered(limits, mean, tally.attendance(mean, updates.mean.loss()), weights=weights)

    def _securely(self, cohort: list[str], quota: Quota) -> Script[Gathered]:
        mechanism, limits = self._mechanism, self._limits
        limit = (limits.secure or first_limit(self._manifest)) if mechanism is None else mechanism.sensitivity
        coding = FixedPoint(limit, max(1, quota.goal))
        try:
            totals, summed, rejected = yield from self._secure_sum(cohort, quota, coding)
        except PocketfedError as fault:
            return Gathered(limits, shortfall=str(fault))
        if mechanism is not None:
            return (yield from self._release(mechanism, totals.values, summed))
        if totals.examples == 0:
            return Gathered(limits, shortfall="no update in the secure sum was finite", at_fault=summed)
        for count, fate in (
            (totals.diverged, "not finite, and left out of"),
            (totals.cramped, "scaled down to fit"),
        ):
            if count:
                self._dispatcher.board.notices.append(
                    f"round {self._number}: updates {fate} the secure sum: {count}"
                )
        return Gathered(
            dataclasses.replace(limits, secure=next_limit(coding.limit, totals, self._manifest)),
            (totals.values / totals.examples).astype(np.float32),
            Attendance(
                cohort=tuple(summed),
                train_loss=totals.loss / totals.examples,
                rejected=rejected + totals.diverged,
            ),
        )

    def _secure_sum(
        self, cohort: list[str], quota: Quota, coding: FixedPoint
    ) -> Script[tuple[Totals, list[str], int]]:
        from pocketfed.federated.secagg.server import Collector

        dispatcher, mechanism, greetings = self._dispatcher, self._mechanism, dict[str, bytes]()

        def greet(device: str, answer: Answer, content: bytes) -> str | None:
            if len(content) != GREETING_BYTES:
                return "malformed: it does not hold keys for a secure sum"
            greetings[device] = content
            return None

        _require(len(cohort), quota.quorum, "were sampled")
        clip = None if mechanism is None else mechanism.clip
        task = dispatcher.task("train", self._number, cohort=coding.cohort, limit=coding.limit, clip=clip)
        call = yield from dispatcher.assign(task, cohort, greet, quota, max_bytes=GREETING_BYTES)
        _require(len(call.accepted), quota.quorum, "trained")
        collector = Collector(
            greetings,
            terms=secure_terms(task, dispatcher.board.shelf.offer.ref, dispatcher.downlink.model),
            threshold=quota.quorum,
            size=coding.words_for(self._manifest.model.size if mechanism is None else mechanism.size),
        )
        rejected = len(call.rejected)
        for step in STEPS:
            judge, size = functools.partial(_relay, collector, step), collector.answer_bytes(step)
            call = yield from dispatcher.ask(
                step, self._number, collector.questions(step), judge, max_bytes=size
            )
            _require(len(call.accepted), quota.quorum, f"answered the step {step!r}")
            rejected += len(call.rejected)
        total = yield Work(collector.total)
        return coding.totals(total), collector.summed, rejected

    def _release(
        self, mechanism: Mechanism, total: NDArray[np.float64], summed: list[str]
    ) -> Script[Gathered]:
        self._empty_sums.note(
            self._number, summed, is_zero=not total.any(), population=self._witnesses.population
        )
        noisy = yield Work(lambda: ((total + mechanism.noise()) / mechanism.denominator).astype(np.float32))
        weights = self._dispatcher.downlink.model.weights
        return Gathered(self._limits.after_release(mechanism, noisy, weights, self._number), noisy[:-1])


def _require(devices: int, threshold: int, did: str) -> None:
    if devices < threshold:
        raise PocketfedError(f"{devices} devices {did}, below the secure sum's threshold of {threshold}")


def _relay(collector: "Collector", step: Step, device: str, answer: Answer, content: bytes) -> str | None:
    try:
        collector.take(step, device, content)
    except PocketfedError as fault:
        return str(fault) if content else "it declined; its log has the cause"
    return None

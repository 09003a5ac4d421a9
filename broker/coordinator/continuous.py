"""The backend of `serve --forever`: paced rounds, releases, and rest until there is new data."""

import math
from collections.abc import Callable
from dataclasses import replace

from pocketfed.broker.coordinator.backend import FleetBackend, Phase
from pocketfed.broker.coordinator.machine import Until
from pocketfed.broker.protocol.machine import Job
from pocketfed.broker.protocol.messages import DeviceTask
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.federated.backend import Script, Work
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.runs.releases import ReleaseIndex

PATIENCE = 5  # Evaluated rounds that give no release, after which training on unchanged data rests.
_GONE_HEARTBEATS, _GONE_PERIODS = 36, 3  # After the longer of these, a fleet that has shrunk goes on.
_POLL_SECONDS = 0.25


class ContinuousBackend(FleetBackend):
    """Rounds start at most once in `every` seconds."""

    every = 0.0
    _due = -math.inf
    _has_new_data = False

    def is_finished(self, checkpoint: Checkpoint) -> bool:
        budget = self._manifest.budget
        return budget is not None and checkpoint.rounds_done >= budget.rounds

    def start(self, checkpoint: Checkpoint) -> Script[None]:
        self._follow_releases(self._machine.now)
        return super().start(checkpoint)

    def before_round(self, checkpoint: Checkpoint) -> Script[Checkpoint]:
        machine, releaser = self._machine, self.releaser
        if not self._is_worth_a_round():
            self.enter(Phase.RESTING, "resting until devices have new data")
        elif machine.now < self._due:
            self.enter(Phase.RESTING, "resting until the next round is due")
        yield Until(lambda: machine.now >= self._due and self._is_worth_a_round())
        self._due, self._round_started, self._has_new_data = (
            machine.now + self.every,
            machine.now,
            self._is_new(),
        )

        # Without this, what is remembered of devices that have left for good would grow for ever.
        members, progress = machine.roster.members, checkpoint.progress
        self.capped = {device: weight for device, weight in self.capped.items() if device in members}
        state = replace(
            progress.limits, rejected=tuple(each for each in progress.limits.rejected if each in members)
        )
        checkpoint = replace(checkpoint, progress=replace(progress, limits=state))

        index = releaser.index
        if (release := index.current) is None or index.rollbacks == progress.rollbacks:
            return checkpoint
        # Training goes back too, or its next release would bring back what the operator has just withdrawn.
        self.notify(f"training goes on from release {release.number}")
        weights = yield Work(lambda: self._services.releases.weights(release))
        progress = replace(checkpoint.progress, rollbacks=index.rollbacks)
        return Checkpoint(weights, self._manifest.initial_optimizer(), progress)

    def wait_for(self, is_enough: Callable[[int], bool]) -> Script[None]:
        machine, patience = (
            self._machine,
            max(_GONE_HEARTBEATS * self._machine.timing.heartbeat, _GONE_PERIODS * self.every),
        )
        while not is_enough(len(self.clients)) and not self._manifest.uses_dp:
            self.enter(Phase.WAITING, "waiting for a quorum of devices")
            give_up_at = machine.now + patience
            yield Until(lambda at=give_up_at: is_enough(len(self.clients)) or machine.now >= at)  # type: ignore[misc]
            if not is_enough(count := len(self.clients)) and self._aggregator.expect_devices(count):
                self.notify(f"the fleet has shrunk, and goes on with {count:,} devices")
        yield from super().wait_for(is_enough)

    def commit(self, checkpoint: Checkpoint) -> Script[Checkpoint]:
        """Releases take the place of the best round, whose scores would go stale as the data changes."""
        checkpoint = replace(
            checkpoint, progress=replace(checkpoint.progress, best=None), earlier_weights=None
        )
        yield from super().commit(checkpoint)
        number, training, index = (
            checkpoint.rounds_done,
            self._manifest.settings.training,
            self.releaser.index,
        )
        new_data, improved = number if self._has_new_data else index.new_data, index.improved
        is_last = number - max(new_data, 1) + 1 >= training.rounds or checkpoint.latest().is_on_target(
            training.targets
        )
        if is_last or training.evaluates(number) or self.is_finished(checkpoint):
            self.enter(Phase.RELEASING, "comparing the new model with the one in use")
            if (yield from self.releaser.consider(checkpoint, checkpoint.weights, number, is_final=False)):
                improved = number
        # A new plan gets all its rounds to catch up with the model that devices have from an earlier one.
        is_behind = self.releaser.index.in_use is None
        has_stalled = number - max(improved, new_data) >= PATIENCE * training.evaluate_every
        is_settled = is_last or (has_stalled and not is_behind)
        if is_settled and is_behind:
            self.releaser.explain_withholding()
        record = {"considered": number, "improved": improved, "new_data": new_data, "is_settled": is_settled}

        def note() -> tuple[ReleaseIndex, tuple[DeviceTask, Blob] | None]:
            index = self._services.releases.note(rollbacks=checkpoint.progress.rollbacks, **record)
            return index, self.releaser.standing_task(index)

        self.releaser.index, standing = yield Work(note)
        self._machine.offer_release(standing)
        return checkpoint

    def _is_new(self) -> bool:
        members = self._machine.roster.members
        return any(members[device].status.new_data for device in self.clients)

    def _is_worth_a_round(self) -> bool:
        """Under differential privacy the clock alone decides, since when rounds happen is not kept secret."""
        return self._manifest.uses_dp or not self.releaser.index.is_settled or self._is_new()

    def _follow_releases(self, now: float) -> None:
        """Looks for a rollback several times a second, whatever the round is doing, and passes it on."""
        releaser, known = (
            self.releaser,
            self.releaser.index.rollbacks if self._machine.blobs.release else None,
        )

        def look() -> tuple[ReleaseIndex, tuple[DeviceTask, Blob] | None] | None:
            index = self._services.releases.index()
            return None if index.rollbacks == known else (index, releaser.standing_task(index))

        def done(found: tuple[ReleaseIndex, tuple[DeviceTask, Blob] | None] | None, now: float) -> None:
            if found is not None:
                releaser.index = found[0]
                self._machine.offer_release(found[1])
            self._machine.timer = now + _POLL_SECONDS, self._follow_releases

        self._machine.jobs.append(Job(look, done))

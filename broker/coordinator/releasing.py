"""Decides whether a model goes into use on the devices, and gets the one in use to all of them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pocketfed.broker.protocol.messages import DeviceTask
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.arrays import Vector
from pocketfed.federated.aggregator import Aggregator
from pocketfed.federated.backend import Script, Work
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.compression.levels import Downlink
from pocketfed.federated.evaluation import BestRound, ClientScore, Evaluation
from pocketfed.federated.metrics import figure_of
from pocketfed.federated.runs.releases import Release, ReleaseIndex

if TYPE_CHECKING:
    from pocketfed.broker.coordinator.backend import Dispatcher, Services

# Whoever runs a plan to its end has asked for its model, so that is withheld only if it is clearly worse.
_FINAL_MARGIN, _FINAL_ERROR_MARGIN = 0.02, 0.05


class Releaser:
    """Each device compares a new model with the one that it uses, which may well come from another plan."""

    def __init__(self, dispatcher: "Dispatcher", aggregator: Aggregator, services: "Services") -> None:
        self._dispatcher, self._machine, self._manifest = dispatcher, dispatcher.machine, aggregator.manifest
        self._aggregator, self._services, self._store = aggregator, services, services.releases
        self.index = self._store.index()

    def consider(
        self, checkpoint: Checkpoint, weights: Vector, number: int, *, is_final: bool
    ) -> Script[bool]:
        """Releases `weights`, of round `number`, if they are no worse than the model in use."""
        yield from self._dispatcher.publish(weights, final=True)
        new, old = yield from self._compare(checkpoint, weights, number)
        parts = tuple(map(_with_margin, old.parts)) if is_final else old.parts
        is_comparable = self._aggregator.shares_scores and self._manifest.schema.has_validation
        if parts:
            is_better = BestRound(number, parts).is_matched_by(new.parts, asked=old.asked)
        else:  # Where a comparison was to be had and nobody gave one, the model in use stays.
            is_better = not old.asked and (is_final or not is_comparable or self.index.in_use is None)
        release = Release(
            number=1,
            round=number,
            time=self._services.time(),
            loss=new.score.loss if new.score else None,
            accuracy=new.score.accuracy if new.score else None,
            previous_loss=old.score.loss if old.score else None,
            previous_accuracy=old.score.accuracy if old.score else None,
            withheld=not is_better,
            threshold=checkpoint.threshold_of(number),
        )
        rollbacks = checkpoint.progress.rollbacks
        self.index = yield Work(lambda: self._store.add(release, weights, rollbacks=rollbacks))
        is_released = is_better and self.index.rollbacks == rollbacks
        if is_released and not is_final:
            self._machine.notices.append(f"round {number}: release {self.index.in_use} goes into use")
        elif not is_better and is_final:
            self.explain_withholding()
        return is_released

    def explain_withholding(self) -> None:
        release = self.index.releases[-1]
        self._machine.notices.append(
            f"the model of round {release.round} is not as good as the one that devices use, so they keep "
            f"that; `pocketfed rollback RUN --to {release.number}` overrules this"
        )

    def standing_task(self, index: ReleaseIndex) -> tuple[DeviceTask, Blob] | None:
        """The task that brings a device to the release in use, and its download. It reads a file."""
        if (release := index.current) is None:
            return None
        downlink = Downlink(self._manifest)
        downlink.publish(self._store.weights(release), final=True)
        blob, model = Blob.of(downlink.whole), downlink.model.id
        task = DeviceTask(token=model, kind="release", round=release.round, model=model, blob=blob.ref)
        return replace(task, threshold=release.threshold), blob

    def _compare(
        self, checkpoint: Checkpoint, weights: Vector, number: int
    ) -> Script[tuple[Evaluation, Evaluation]]:
        """The scores of the published model and of the one in use, on the same rows where both have them.

        Devices' validation rows are current, so the server's test set decides only where there are none.
        """
        dispatcher, members, state = (
            self._dispatcher,
            self._machine.roster.members,
            checkpoint.progress.limits,
        )
        users = [device for device in self._machine.roster.ready if members[device].status.in_use]
        if devices := self._aggregator.evaluators(users, state, number):
            new, _ = yield from dispatcher.evaluate(devices, number)
            old, silent = yield from dispatcher.evaluate(devices, number, in_use=True)
            most = self._aggregator.most_labels(state)
            # A device that could evaluate the model in use, and not the new one, counts against the new one.
            if old or 2 * silent > len(devices):
                shared = {device: score for device, score in new.items() if device in old}
                asked = len(old) + silent
                return Evaluation(None, shared).capped(most), Evaluation(None, old, asked).capped(most)
        current, evaluate = self.index.current, self._services.evaluate
        on_server = yield Work(lambda: evaluate(weights))
        if on_server is None or current is None:
            return Evaluation(on_server), Evaluation()
        return Evaluation(on_server), Evaluation(
            (yield Work(lambda: evaluate(self._store.weights(current)))), asked=1
        )


def _with_margin(score: ClientScore) -> ClientScore:
    def lowered(value: float | None) -> float | None:
        if value is None or score.criterion is None:
            return None
        return (
            value * (1 + _FINAL_ERROR_MARGIN)
            if figure_of(score.criterion).is_error
            else value - _FINAL_MARGIN
        )

    return replace(
        score,
        loss=score.loss * (1 + _FINAL_ERROR_MARGIN),
        accuracy=score.accuracy and max(0.0, score.accuracy - _FINAL_MARGIN),
        pooled=lowered(score.pooled),
        without=lowered(score.without),
    )

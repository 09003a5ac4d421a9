"""Federated averaging over a fleet, as a script for the switchboard: each `yield` waits for something."""

import dataclasses
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from pocketfed.broker.coordinator.answers import Scores, Updates
from pocketfed.broker.coordinator.call import Call, Judge, Patience
from pocketfed.broker.coordinator.switchboard import Script, Switchboard, Until, Work
from pocketfed.broker.protocol.messages import Task, TaskKind, new_token
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.models.codec import encode_vector, encoded_size
from pocketfed.models.data.examples import Vector
from pocketfed.models.plan.manifest import Manifest
from pocketfed.models.plan.runtime import Score
from pocketfed.models.plan.server_step import ServerStep
from pocketfed.models.rounds.bounds import Scale
from pocketfed.models.rounds.evaluation import Evaluation, evaluators
from pocketfed.models.rounds.selection import invite, quota_for
from pocketfed.models.rounds.tally import Persistence, Tally
from pocketfed.models.runs.checkpoint import Checkpoint, Progress
from pocketfed.models.runs.metrics import RoundCost, summarise


@dataclass(frozen=True, kw_only=True)
class Services:
    """What the script needs from outside. It calls them only through `Work`."""

    step: ServerStep
    evaluate: Callable[[Vector], Score | None]
    commit: Callable[[Checkpoint], None]
    restate: Callable[[Checkpoint], None]


class Rounds:
    def __init__(
        self,
        manifest: Manifest,
        checkpoint: Checkpoint,
        services: Services,
        patience: Patience,
        *,
        rehearsal: int | None,
    ) -> None:
        self.checkpoint = checkpoint
        self.activity = "starting"
        self.greeting: str | None = None
        self._manifest, self._settings = manifest, manifest.settings
        self._services, self._patience, self._rehearsal = services, patience, rehearsal

    def script(self, board: Switchboard) -> Script[None]:
        self._board = board
        board.notices.extend(filter(None, [self.greeting]))
        self._model = self._publish(self.checkpoint.weights)
        yield from self._gather()
        while not self.checkpoint.completes(self._settings.training):
            yield from self._round(self.checkpoint.rounds_done + 1)
        yield from self._dismiss()

    def _gather(self) -> Script[None]:
        board = self._board
        if self._rehearsal or self.checkpoint.rounds_done == 0:
            expected, give_up_at = self._rehearsal or self._settings.fleet.min_devices or 1, math.inf
        else:  # Give those who were here time to return, so that the cohorts go on as if never stopped.
            expected, give_up_at = (
                self.checkpoint.progress.population,
                board.now + self._patience.timing.absence,
            )
        self.activity = f"waiting for {expected:,} devices"
        yield Until(lambda: len(board.roster.ready) >= expected or board.now >= give_up_at)

    def _round(self, number: int) -> Script[None]:
        board, ready = self._board, self._board.roster.ready
        board.cost.started = board.now
        scale, persistence = self.checkpoint.progress.scale, Persistence()
        while True:
            self.activity = "waiting for a quorum of devices"
            yield Until(lambda: len(ready) >= quota_for(self._settings, eligible=len(ready)).quorum)
            self.activity = "training"
            population = len(ready)
            updates = yield from self._attempt(number, ready, scale)
            tally = updates.tally
            scale = tally.next_scale()
            if tally.has_quorum:
                break
            if self._rehearsal:
                persistence.note_failure(number, tally)
            board.notices.append(f"round {number} will be tried again: {tally.shortfall()}")
            yield from self._pause(board.cost.attempts)

        before, services, mean = self.checkpoint, self._services, updates.mean.update()
        weights, optimizer = yield Work(lambda: services.step.apply(before.weights, before.optimizer, mean))
        stepped = Checkpoint(weights, optimizer, before.progress)
        self._model = self._publish(weights)
        evaluation = yield from self._evaluate(number, weights, scale)

        self.activity = "committing"
        cost, board.cost = board.cost, RoundCost(board.now)
        metrics = summarise(
            number,
            tally,
            cost,
            mean=mean,
            train_loss=updates.mean.loss(),
            evaluation=evaluation,
            now=board.now,
        )
        after = dataclasses.replace(
            stepped, progress=Progress(scale=scale, population=population, latest=metrics)
        )
        yield Work(lambda: services.commit(after))
        self.checkpoint = after

    def _attempt(self, number: int, eligible: Collection[str], scale: Scale) -> Script[Updates]:
        cost, seed = self._board.cost, self._settings.training.seed
        quota = quota_for(self._settings, eligible=len(eligible))
        cohort = invite(eligible, quota.invited, seed=seed, round_number=number, attempt=cost.attempts)
        cost.attempts += 1
        updates = Updates(Tally(self._manifest, quota, scale), self._manifest.model.size)
        call = self._call(cohort, "train", number, updates.judge, goal=quota.goal, quorum=quota.quorum)
        yield call
        updates.tally.rejected.update(call.rejected)
        return updates

    def _evaluate(self, number: int, weights: Vector, scale: Scale) -> Script[Evaluation]:
        if not self._settings.training.evaluates(number):
            return Evaluation()
        self.activity = "evaluating"
        scores = Scores(self._manifest.model, scale)
        if chosen := evaluators(self._manifest, self._board.roster.ready, number):
            yield self._call(
                chosen, "evaluate", number, scores.judge, goal=len(chosen), quorum=len(chosen) // 2
            )
        on_server = yield Work(lambda: self._services.evaluate(weights))
        return Evaluation.of(on_server, scores.in_order())

    def _pause(self, failures: int) -> Script[None]:
        timing = self._patience.timing
        longest = timing.retry if self._rehearsal else timing.stall
        resume_at = self._board.now + min(timing.retry * 2 ** min(failures - 1, 16), longest)
        yield Until(lambda: self._board.now >= resume_at)

    def _dismiss(self) -> Script[None]:
        """Hand out the final model, to those who join meanwhile too."""
        self.activity = "handing out the final model"
        board, called = self._board, set[str]()
        while online := [
            d for d, member in board.roster.members.items() if member.online and d not in called
        ]:
            called.update(online)
            rounds = self.checkpoint.rounds_done
            yield self._call(
                online, "finish", rounds, lambda *_: None, goal=len(online), quorum=len(online) // 2
            )
        self.checkpoint = self.checkpoint.charged(board.cost)
        yield Work(lambda: self._services.restate(self.checkpoint))
        self.activity = "finished"

    def _publish(self, weights: Vector) -> Blob:
        model = Blob.of(encode_vector(weights))
        self._board.share(model)
        return model

    def _call(
        self, devices: Collection[str], kind: TaskKind, number: int, judge: Judge, *, goal: int, quorum: int
    ) -> Call:
        return Call(
            dict.fromkeys(devices, Task(token=new_token(), kind=kind, round=number, blob=self._model.ref)),
            judge,
            goal=goal,
            quorum=max(1, quorum),
            max_blob_bytes=encoded_size(self._manifest.model.size) if kind == "train" else 0,
            patience=self._patience,
            now=self._board.now,
        )

"""Federated averaging over a fleet, as a script for the switchboard: each `yield` waits for something."""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from pocketfed.broker.coordinator.call import Call, Patience
from pocketfed.broker.coordinator.switchboard import Script, Switchboard, Until, Work
from pocketfed.broker.protocol.messages import Answer, Task, new_token
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.models.codec import decode_vector, encode_vector, encoded_size
from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import PocketfedError
from pocketfed.models.plan.manifest import Manifest
from pocketfed.models.plan.runtime import Score
from pocketfed.models.plan.server_step import ServerStep
from pocketfed.models.rounds.bounds import Scale
from pocketfed.models.rounds.mean import RunningMean
from pocketfed.models.rounds.selection import invite, quota_for
from pocketfed.models.rounds.tally import Persistence, Tally
from pocketfed.models.runs.checkpoint import Checkpoint
from pocketfed.models.runs.metrics import RoundCost, summarise


@dataclass(frozen=True, kw_only=True)
class Services:
    """What the script needs from outside. It calls them only through `Work`."""

    step: ServerStep
    evaluate: Callable[[Vector], Score | None]
    commit: Callable[[Checkpoint], None]


class Rounds:
    def __init__(
        self,
        manifest: Manifest,
        checkpoint: Checkpoint,
        services: Services,
        patience: Patience,
        *,
        gives_up: bool,
    ) -> None:
        self.checkpoint = checkpoint
        self.activity = "starting"
        self._manifest, self._settings = manifest, manifest.settings
        self._services, self._patience, self._gives_up = services, patience, gives_up

    def script(self, board: Switchboard) -> Script[None]:
        self._board = board
        yield from self._gather()
        while not self.checkpoint.completes(self._settings.training):
            yield from self._round(self.checkpoint.rounds_done + 1)
        yield from self._dismiss()

    def _gather(self) -> Script[None]:
        board = self._board
        if self.checkpoint.rounds_done == 0:
            expected, give_up_at = self._settings.fleet.min_devices or 1, math.inf
        else:  # Give those who were here time to return, so that the cohorts go on as if never stopped.
            expected, give_up_at = self.checkpoint.population, board.now + self._patience.timing.absence
        self.activity = f"waiting for {expected:,} devices"
        yield Until(lambda: len(board.roster.ready) >= expected or board.now >= give_up_at)

    def _round(self, number: int) -> Script[None]:
        board, ready = self._board, self._board.roster.ready
        board.cost.started = board.now
        weights = Blob.of(encode_vector(self.checkpoint.weights))
        board.share(weights)
        scale, persistence = self.checkpoint.scale, Persistence()
        while True:
            self.activity = "waiting for a quorum of devices"
            yield Until(lambda: len(ready) >= quota_for(self._settings, eligible=len(ready)).quorum)
            self.activity = "training"
            population = len(ready)
            tally, mean = yield from self._attempt(number, weights, ready, scale)
            scale = tally.next_scale()
            if tally.has_quorum:
                break
            if self._gives_up:
                persistence.note_failure(number, tally)
            board.notices.append(f"round {number} will be tried again: {tally.shortfall()}")
            yield from self._pause(board.cost.attempts)

        self.activity = "committing"
        cost, board.cost = board.cost, RoundCost(board.now)
        before, services = self.checkpoint, self._services
        stepped, optimizer = yield Work(
            lambda: services.step.apply(before.weights, before.optimizer, mean.update())
        )
        score = yield Work(lambda: services.evaluate(stepped))
        metrics = summarise(number, tally, cost, train_loss=mean.loss(), score=score, now=board.now)
        after = Checkpoint(
            weights=stepped, optimizer=optimizer, scale=scale, population=population, latest=metrics
        )
        yield Work(lambda: services.commit(after))
        self.checkpoint = after

    def _attempt(
        self, number: int, weights: Blob, eligible: Collection[str], scale: Scale
    ) -> Script[tuple[Tally, RunningMean]]:
        board, size = self._board, self._manifest.model.size
        quota = quota_for(self._settings, eligible=len(eligible))
        cohort = invite(
            eligible,
            quota.invited,
            seed=self._settings.training.seed,
            round_number=number,
            attempt=board.cost.attempts,
        )
        board.cost.attempts += 1
        tally, mean = Tally(self._manifest, quota, scale), RunningMean(size)
        call = Call(
            dict.fromkeys(cohort, Task(token=new_token(), kind="train", round=number, blob=weights.ref)),
            functools.partial(_fold_in, tally, mean, size),
            goal=quota.goal,
            quorum=quota.quorum,
            max_blob_bytes=encoded_size(size),
            patience=self._patience,
            now=board.now,
        )
        yield call
        tally.rejected.update(call.rejected)
        return tally, mean

    def _pause(self, failures: int) -> Script[None]:
        timing = self._patience.timing
        longest = timing.retry if self._gives_up else timing.stall
        resume_at = self._board.now + min(timing.retry * 2 ** min(failures - 1, 16), longest)
        yield Until(lambda: self._board.now >= resume_at)

    def _dismiss(self) -> Script[None]:
        self.activity = "finished"
        online = [device for device, member in self._board.roster.members.items() if member.online]
        yield Call(
            dict.fromkeys(online, Task(token=new_token(), kind="finish", round=self.checkpoint.rounds_done)),
            lambda device, answer, content: None,
            goal=len(online),
            quorum=len(online),
            max_blob_bytes=0,
            patience=self._patience,
            now=self._board.now,
        )


def _fold_in(
    tally: Tally, mean: RunningMean, size: int, device: str, answer: Answer, content: bytes
) -> str | None:
    if answer.examples == 0:
        return "malformed: it was trained on no examples"
    try:
        update = decode_vector(content, size)
    except PocketfedError as fault:
        return str(fault)
    loss = math.nan if answer.loss is None else answer.loss
    if not tally.admit(device, update, examples=answer.examples, loss=loss):
        return tally.rejected[device]
    mean.add(update, loss=loss, weight=answer.examples)
    return None

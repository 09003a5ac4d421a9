"""Federated averaging over a fleet, as a script for the switchboard: each `yield` waits for something."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pocketfed.broker.coordinator.answers import Scores
from pocketfed.broker.coordinator.dispatch import Dispatcher
from pocketfed.broker.coordinator.gathering import Gathered, Gathering
from pocketfed.broker.coordinator.machine import Script, Switchboard, Until, Work
from pocketfed.broker.coordinator.task_group import Patience
from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.aggregator import Limits
from pocketfed.federated.aggregators.bounds import Witnesses
from pocketfed.federated.aggregators.mean import EmptySums, Persistence
from pocketfed.federated.checkpoint import Checkpoint, require_finite
from pocketfed.federated.evaluation import Evaluation, evaluators
from pocketfed.federated.round_metrics import RoundCost, summarise
from pocketfed.federated.sampling import choose, is_enough
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.server_step import ServerStep
from pocketfed.runtime.signatures import Score

_MOST_WASTED_ROUNDS = 5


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
        self.failure: str | None = None
        self.shortfall = ""  # Why the round's latest attempt failed.
        self.capped: dict[str, float | None] = {}
        self._rounds_wasted, self._empty_sums = 0, EmptySums()
        self._manifest, self._settings = manifest, manifest.settings
        self._services, self._patience, self._rehearsal = services, patience, rehearsal

    def script(self, board: Switchboard) -> Script[None]:
        self._board, self._dispatcher = board, Dispatcher(board, self._manifest, self._patience)
        self._published: Vector | None = None
        board.notices.extend(filter(None, [self.greeting]))
        yield from self._await_devices()
        board.cost.started = board.now
        while not self.checkpoint.completes(self._manifest):
            yield from self._round(self.checkpoint.rounds_done + 1)
        yield from self._dismiss()

    def _await_devices(self) -> Script[None]:
        board = self._board
        if self._rehearsal or self.checkpoint.rounds_done == 0:
            expected, give_up_at = self._rehearsal or self._settings.fleet.min_devices or 1, math.inf
        else:  # Give those who were here time to return, so that the cohorts go on as if never stopped.
            expected = self.checkpoint.progress.population or self._settings.fleet.min_devices or 1
            give_up_at = board.now + self._patience.timing.absence
        self.activity = f"waiting for {expected:,} devices"
        yield Until(lambda: len(board.roster.ready) >= expected or board.now >= give_up_at)

    def _round(self, number: int) -> Script[None]:
        board, services, before = self._board, self._services, self.checkpoint
        yield from self._publish(before.weights)
        gathered, population = yield from self._gather(number)
        weights, optimizer, mean = before.weights, before.optimizer, gathered.mean
        if mean is not None:
            weights, optimizer = yield Work(
                lambda: services.step.apply(before.weights, before.optimizer, mean)
            )
        require_finite(weights, number)
        evaluation = yield from self._evaluate(number, weights, gathered.limits)

        self.activity = "committing"
        cost, board.cost = board.cost, RoundCost(board.now)

        def commit(now: float = board.now) -> Checkpoint:
            metrics = summarise(self._manifest, number, gathered.attendance, evaluation, cost, now=now)
            after = before.after(
                weights, optimizer, gathered.limits, metrics, evaluation, population=population
            )
            services.commit(after)
            return after

        self.checkpoint = yield Work(commit)
        self._rounds_wasted = self._rounds_wasted + 1 if mean is None else 0
        if self._rounds_wasted >= _MOST_WASTED_ROUNDS:
            raise PocketfedError(
                f"{self._rounds_wasted} private rounds in a row have failed ({gathered.shortfall}); "
                "stopping, to save the rest of the budget. The same command resumes"
            )
        if mean is None:
            yield from self._pause(self._rounds_wasted)

    def _gather(self, number: int) -> Script[tuple[Gathered, int]]:
        """Try until there is a mean. Returns it, and how many devices its cohort was chosen among."""
        board, ready = self._board, self._board.roster.ready
        limits, witnesses = self.checkpoint.progress.limits, Witnesses()
        persistence = Persistence(is_local=bool(self._rehearsal), fleet=self._settings.fleet.min_devices or 1)
        while True:
            self.activity = "waiting for a quorum of devices"
            yield Until(lambda: is_enough(self._settings, eligible=len(ready)))
            self.activity, population = "training", len(ready)
            cohort, quota = choose(self._settings, ready, round_number=number, attempt=board.cost.attempts)
            board.cost.attempts += 1
            witnesses.population = population
            attempt = Gathering(self._dispatcher, self._manifest, number, limits, witnesses, self._empty_sums)
            gathered = yield from attempt.run(cohort, quota)
            if gathered.mean is not None:
                self.shortfall = ""
                for device, weight in gathered.weights.items():
                    if weight and not self.capped.get(device):
                        board.notices.append(
                            f"round {number}: device {device} weighs as {weight:,.0f} examples"
                        )
                self.capped |= gathered.weights
                return gathered, population
            if self._manifest.budget is not None:  # A second draw would favour the cohorts that succeed.
                board.notices.append(f"round {number} leaves the model as it is: {gathered.shortfall}")
                return gathered, population
            limits, self.shortfall = gathered.limits, gathered.shortfall
            persistence.note_failure(number, gathered.shortfall, at_fault=gathered.at_fault)
            board.notices.append(f"round {number} will be tried again: {gathered.shortfall}")
            # Waiting brings absent devices back, but mends no update.
            yield from self._pause(
                1 if gathered.at_fault and persistence.is_diverging else board.cost.attempts
            )

    def _evaluate(self, number: int, weights: Vector, limits: Limits) -> Script[Evaluation]:
        if not self._settings.training.evaluates(number):
            return Evaluation()
        self.activity = "evaluating"
        scores, dispatcher = Scores(self._manifest.model), self._dispatcher
        if chosen := evaluators(self._manifest, limits, self._board.roster.ready, number):
            yield from self._publish(weights)
            yield from dispatcher.assign(dispatcher.task("evaluate", number), chosen, scores.judge)
        on_server = yield Work(lambda: self._services.evaluate(weights))
        return Evaluation.of(self._manifest, limits, on_server, scores.by_device, asked=len(chosen))

    def _publish(self, weights: Vector) -> Script[None]:
        if weights is not self._published:
            self._published = weights
            yield from self._dispatcher.publish(weights, final=False)

    def _pause(self, failures: int) -> Script[None]:
        timing = self._patience.timing
        longest = timing.retry if self._rehearsal else timing.stall
        resume_at = self._board.now + min(timing.retry * 2 ** min(failures - 1, 16), longest)
        yield Until(lambda: self._board.now >= resume_at)

    def _dismiss(self) -> Script[None]:
        """Hand out the final model, to those who join meanwhile too."""
        self.activity = "handing out the final model"
        board, dispatcher, called = self._board, self._dispatcher, set[str]()
        yield from dispatcher.publish(self.checkpoint.best_weights, final=True)
        while online := [
            d for d, member in board.roster.members.items() if member.online and d not in called
        ]:
            called.update(online)
            task = dispatcher.task("finish", self.checkpoint.best_round)
            yield from dispatcher.assign(task, online, lambda *_: None)
        self.checkpoint = self.checkpoint.charged(board.cost)
        yield Work(lambda: self._services.restate(self.checkpoint))
        self.activity = "finished"

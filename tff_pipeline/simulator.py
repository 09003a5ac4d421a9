"""Simulating an experiment: clients train on LiteRT, and TFF averages their updates and steps the server."""

import dataclasses
import time
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array, Vector
from pocketfed.core.randomness import uniforms
from pocketfed.federated.aggregator import Attendance, Limits
from pocketfed.federated.aggregators.bounds import Witnesses
from pocketfed.federated.aggregators.mean import EmptySums, Persistence, Tally
from pocketfed.federated.checkpoint import Checkpoint, require_finite
from pocketfed.federated.evaluation import Evaluation, evaluators
from pocketfed.federated.privacy.mechanism import Mechanism, announce
from pocketfed.federated.round_metrics import RoundCost, summarise
from pocketfed.federated.runs.observer import Observer
from pocketfed.federated.runs.writer import RunWriter
from pocketfed.federated.sampling import Quota, choose
from pocketfed.runtime.pool import RuntimePool
from pocketfed.runtime.server_step import OptimizerState
from pocketfed.tff_pipeline.clients import Clients
from pocketfed.tff_pipeline.in_process import Round
from pocketfed.tff_pipeline.scoring import Scorer
from pocketfed.tff_pipeline.setup import Setup

_SAVE_SECONDS = 5.0  # A simulated round can be computed again, so not every one is forced to disk.


def simulate(setup: Setup, run: RunWriter, observer: Observer, *, threads: int | None = None) -> None:
    manifest = run.plan.manifest
    announce(manifest)
    observer.begin(manifest, run.checkpoint.rounds_done)
    # A private round cannot be computed again: its noise is secret, and its budget spent.
    record = run.advance if manifest.budget is None else run.commit
    with RuntimePool(run.plan.model_graph, manifest.model, threads=threads) as pool:
        simulator = _Simulator(setup, run, pool)
        save_at = time.monotonic() + _SAVE_SECONDS
        try:
            while not run.checkpoint.completes(manifest):
                record(simulator.round(run.checkpoint))
                if time.monotonic() >= save_at:
                    run.save()
                    save_at = time.monotonic() + _SAVE_SECONDS
                observer.round_done(run.checkpoint.latest())
        finally:
            run.save()


@dataclasses.dataclass(frozen=True, eq=False)
class _Stepped:
    weights: Vector
    optimizer: OptimizerState
    limits: Limits
    attendance: Attendance | None = None


class _Simulator:
    def __init__(self, setup: Setup, run: RunWriter, pool: RuntimePool) -> None:
        self._manifest, fedavg = run.plan.manifest, setup.fedavg
        self._settings, self._names, budget = (
            self._manifest.settings,
            setup.federation.sizes,
            self._manifest.budget,
        )
        self._tff = Round(
            fedavg.server_round if budget is None else fedavg.private_round(budget.expected_cohort)
        )
        self._slots = fedavg.initial_optimizer
        self._clients = Clients(setup.federation, run.plan, pool)
        self._scorer = Scorer(setup.federation, self._manifest, pool)
        self._empty_sums = EmptySums()

    def round(self, before: Checkpoint) -> Checkpoint:
        number, cost = before.rounds_done + 1, RoundCost(time.monotonic())
        if number == 1:
            self._clients.join(cost)
        self._clients.publish(before.weights)
        stepped = self._plain(before, cost) if self._manifest.budget is None else self._private(before, cost)
        require_finite(stepped.weights, number)
        evaluation = self._evaluate(stepped.weights, stepped.limits, number, cost)
        metrics = summarise(
            self._manifest, number, stepped.attendance, evaluation, cost, now=time.monotonic()
        )
        after = before.after(
            stepped.weights,
            stepped.optimizer,
            stepped.limits,
            metrics,
            evaluation,
            population=len(self._names),
        )
        if not after.completes(self._manifest):
            return after
        self._clients.dismiss(farewell := RoundCost(0.0), after.best_weights)
        return after.charged(farewell)

    def _plain(self, before: Checkpoint, cost: RoundCost) -> _Stepped:
        number, limits = before.rounds_done + 1, before.progress.limits
        persistence = Persistence(is_local=True, fleet=len(self._names))
        witnesses = Witnesses(len(self._names))
        while True:
            cohort, waiting, quota = self._draw(number, cost)
            tally, uploads = Tally(self._manifest, quota, limits.scale), dict.fromkeys(cohort, 0)
            aggregation = self._tff.begin(self._state(before))
            while waiting and not tally.is_full:
                room = quota.goal - len(tally.accepted)
                reporting, waiting = waiting[:room], waiting[room:]
                for client, update, uploads[client] in self._clients.train(
                    reporting, number=number, cohort=quota.goal
                ):
                    delta = tally.admit(client, update.delta, examples=update.examples, loss=update.loss)
                    if delta is not None:
                        aggregation.add(delta, update.loss, tally.weights[client])
            self._clients.charge_training(cost, uploads)
            limits, shortfall = tally.close(limits, witnesses)
            if shortfall is None:
                weights, *slots, _, mean, loss = map(np.asarray, aggregation.finish())
                return _Stepped(weights, self._optimizer(slots), limits, tally.attendance(mean, float(loss)))
            persistence.note_failure(number, shortfall, at_fault=tally.at_fault)

    def _private(self, before: Checkpoint, cost: RoundCost) -> _Stepped:
        number, limits = before.rounds_done + 1, before.progress.limits
        _, present, quota = self._draw(number, cost)
        if len(present) < quota.quorum:  # A secure sum that fails.
            return _Stepped(before.weights, before.optimizer, limits)
        mechanism = Mechanism(self._manifest, limits.clip)
        aggregation = self._tff.begin([*self._state(before), mechanism.noise().astype(np.float32)])
        is_zero = True
        for _, update, _ in self._clients.train(present, number=number, cohort=quota.goal):
            aggregation.add(contribution := mechanism.contribution(update.delta))
            is_zero = is_zero and not contribution.any()
        self._empty_sums.note(number, present, is_zero=is_zero, population=len(self._names))
        weights, *slots, _, _, noisy_mean = map(np.asarray, aggregation.finish())
        return _Stepped(
            weights,
            self._optimizer(slots),
            limits.after_release(mechanism, noisy_mean, before.weights, number),
        )

    def _draw(self, number: int, cost: RoundCost) -> tuple[list[str], list[str], Quota]:
        """The cohort of a new attempt, those of it who do not drop out, and its quota."""
        settings, attempt = self._settings, cost.attempts
        cost.attempts += 1
        cohort, quota = choose(settings, self._names, round_number=number, attempt=attempt)
        luck = uniforms(len(cohort), "presence", settings.training.seed, number, attempt)
        present = [
            client
            for client, draw in zip(cohort, luck, strict=True)
            if draw >= settings.fleet.simulated_dropout
        ]
        return cohort, present, quota

    def _evaluate(self, weights: Vector, limits: Limits, number: int, cost: RoundCost) -> Evaluation:
        if not self._settings.training.evaluates(number):
            return Evaluation()
        as_received = weights
        if chosen := evaluators(self._manifest, limits, self._names, number):
            as_received = self._clients.publish(weights)
            self._clients.charge_scoring(cost, chosen)
        return self._scorer.evaluate(weights, as_received, chosen, limits)

    def _state(self, checkpoint: Checkpoint) -> list[Any]:
        slots = (
            checkpoint.optimizer[name].reshape(like.shape).astype(like.dtype, copy=False)
            for name, like in self._slots.items()
        )
        return [checkpoint.weights, *slots, checkpoint.rounds_done]

    def _optimizer(self, slots: list[Array]) -> OptimizerState:
        return {
            name: slot.astype(np.float32, copy=False).ravel()
            for name, slot in zip(self._slots, slots, strict=True)
        }

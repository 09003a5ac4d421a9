"""Simulating an experiment: clients train on LiteRT, and TFF averages their updates and steps the server."""

import time
from collections.abc import Iterator

import numpy as np

from pocketfed.broker.protocol.traffic import Traffic, join_traffic, task_traffic
from pocketfed.models.codec import encoded_size
from pocketfed.models.data.examples import Vector
from pocketfed.models.files import to_json
from pocketfed.models.plan.local_update import LocalUpdate, local_update
from pocketfed.models.plan.pool import RuntimePool
from pocketfed.models.plan.runtime import Runtime
from pocketfed.models.rounds.bounds import Scale
from pocketfed.models.rounds.evaluation import evaluators
from pocketfed.models.rounds.randomness import uniforms
from pocketfed.models.rounds.selection import invite, quota_for
from pocketfed.models.rounds.tally import Persistence, Tally
from pocketfed.models.runs.checkpoint import Checkpoint, Progress
from pocketfed.models.runs.metrics import RoundCost, summarise
from pocketfed.models.runs.observer import Observer
from pocketfed.models.runs.writer import RunWriter
from pocketfed.tff_pipeline.in_process import Aggregation, Round
from pocketfed.tff_pipeline.scoring import Scorer
from pocketfed.tff_pipeline.setup import Setup

_SAVE_SECONDS = 5.0  # A simulated round can be computed again, so not every one is forced to disk.


def simulate(setup: Setup, run: RunWriter, observer: Observer, *, threads: int | None = None) -> None:
    manifest = run.plan.manifest
    observer.begin(manifest, run.checkpoint.rounds_done)
    with RuntimePool(run.plan.model_graph, manifest.model, threads=threads) as pool:
        simulator = _Simulator(setup, run, pool)
        save_at = time.monotonic() + _SAVE_SECONDS
        try:
            while not run.checkpoint.completes(manifest.settings.training):
                run.advance(simulator.round(run.checkpoint))
                if time.monotonic() >= save_at:
                    run.save()
                    save_at = time.monotonic() + _SAVE_SECONDS
                observer.round_done(run.checkpoint.latest())
        finally:
            run.save()


class _Simulator:
    def __init__(self, setup: Setup, run: RunWriter, pool: RuntimePool) -> None:
        self._federation, self._manifest, self._pool = setup.federation, run.plan.manifest, pool
        self._settings, self._clients = self._manifest.settings, setup.federation.sizes
        self._server_round = Round(setup.fedavg.server_round)
        self._optimizer_like = setup.fedavg.initial_optimizer
        self._scorer = Scorer(setup.federation, self._manifest, pool)
        self._model_bytes = encoded_size(self._manifest.model.size)
        self._holders: set[str] = set()  # Those who fetched the current model in order to score it.

    def round(self, before: Checkpoint) -> Checkpoint:
        number, cost = before.rounds_done + 1, RoundCost(time.monotonic())
        if number == 1:
            plan = {"manifest": len(to_json(self._manifest)), "graph": self._manifest.model_graph.size}
            _charge(cost, join_traffic(**plan), times=len(self._clients))
        scale, persistence = before.progress.scale, Persistence()
        while True:
            tally, aggregation = self._attempt(number, before, scale, cost)
            scale = tally.next_scale()
            if tally.has_quorum:
                break
            persistence.note_failure(number, tally)

        weights, *slots, _, mean, train_loss = (np.asarray(tensor) for tensor in aggregation.finish())
        optimizer = {
            name: slot.astype(np.float32, copy=False).ravel()
            for name, slot in zip(self._optimizer_like, slots, strict=True)
        }
        evaluation = self._scorer.evaluate(weights, number)
        is_evaluated = self._settings.training.evaluates(number)
        self._holders = set(evaluators(self._manifest, self._clients, number) if is_evaluated else ())
        _charge(cost, task_traffic(download=self._model_bytes, upload=0), times=len(self._holders))
        metrics = summarise(
            number,
            tally,
            cost,
            mean=mean,
            train_loss=float(train_loss),
            evaluation=evaluation,
            now=time.monotonic(),
        )
        after = Checkpoint(
            weights, optimizer, Progress(scale=scale, population=len(self._clients), latest=metrics)
        )
        if not after.completes(self._settings.training):
            return after
        farewell = RoundCost(0.0)
        for client in self._clients:
            _charge(farewell, task_traffic(download=self._download(client), upload=0))
        return after.charged(farewell)

    def _attempt(
        self, number: int, before: Checkpoint, scale: Scale, cost: RoundCost
    ) -> tuple[Tally, Aggregation]:
        seed, attempt = self._settings.training.seed, cost.attempts
        cost.attempts += 1
        quota = quota_for(self._settings, eligible=len(self._clients))
        cohort = invite(self._clients, quota.invited, seed=seed, round_number=number, attempt=attempt)
        stays = (
            uniforms(len(cohort), "presence", seed, number, attempt) >= self._settings.fleet.simulated_dropout
        )
        waiting = [client for client, present in zip(cohort, stays, strict=True) if present]
        tally = Tally(self._manifest, quota, scale)
        slots = (
            before.optimizer[k].reshape(v.shape).astype(v.dtype, copy=False)
            for k, v in self._optimizer_like.items()
        )
        aggregation = self._server_round.begin([before.weights, *slots, before.rounds_done])
        uploads = dict.fromkeys(cohort, 0)
        while waiting and not tally.is_full:
            room = quota.goal - len(tally.accepted)
            reporting, waiting = waiting[:room], waiting[room:]
            for client, update in self._train(reporting, before.weights, number):
                uploads[client] = self._model_bytes
                if tally.admit(client, update.delta, examples=update.examples, loss=update.loss):
                    aggregation.add(update.delta, update.loss, update.examples)
        for client, upload in uploads.items():
            _charge(cost, task_traffic(download=self._download(client), upload=upload))
        self._holders.update(cohort)
        return tally, aggregation

    def _train(self, clients: list[str], weights: Vector, number: int) -> Iterator[tuple[str, LocalUpdate]]:
        manifest = self._manifest

        def train(runtime: Runtime, client: str) -> tuple[str, LocalUpdate]:
            return client, local_update(
                runtime,
                weights,
                self._federation.client(client, manifest.model),
                manifest.settings.training,
                manifest.schema,
                client=client,
                round_number=number,
                on_progress=self._pool.stop_if_closing,
            )

        # The largest go first, so that no core is left working alone at the end.
        return self._pool.map(train, sorted(clients, key=self._clients.__getitem__, reverse=True))

    def _download(self, client: str) -> int:
        return 0 if client in self._holders else self._model_bytes


def _charge(cost: RoundCost, traffic: Traffic, *, times: int = 1) -> None:
    cost.bytes_up += times * traffic.up
    cost.bytes_down += times * traffic.down

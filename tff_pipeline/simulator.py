"""The round loop's simulated backend: clients train on LiteRT, and TFF averages and steps the server."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Collection, Iterable

import numpy as np

from pocketfed.broker.protocol import traffic
from pocketfed.broker.protocol.messages import new_token
from pocketfed.core.arrays import Vector
from pocketfed.core.randomness import uniforms
from pocketfed.federated.aggregator import Aggregator, Upload
from pocketfed.federated.aggregators import aggregator_for
from pocketfed.federated.backend import (
    Acceptor,
    Accumulator,
    Backend,
    Quota,
    Script,
    SecureSum,
    Terms,
    Work,
    require_threshold,
)
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.compression.codec import decode_vector, exact_size
from pocketfed.federated.compression.levels import Downlink
from pocketfed.federated.evaluation import Evaluation
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.confusion import class_recalls
from pocketfed.federated.metrics.score import Score, score_on_all_cores
from pocketfed.federated.privacy import announce
from pocketfed.federated.round_metrics import Observer, RoundCost
from pocketfed.federated.rounds import run_rounds
from pocketfed.federated.runs.writer import RunWriter
from pocketfed.federated.secagg.formats import FixedPoint
from pocketfed.inputs.federation import Federation
from pocketfed.runtime.litert import OptimizerState
from pocketfed.runtime.local_update import LocalUpdate, local_update
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.plan import pack
from pocketfed.runtime.pool import RuntimePool
from pocketfed.runtime.signatures import Runtime
from pocketfed.tff_pipeline.server import TffServer
from pocketfed.tff_pipeline.setup import Setup

_SAVE_SECONDS = 5.0  # A simulated round can be computed again, so not every one is forced to disk.


def simulate(setup: Setup, run: RunWriter, observer: Observer, *, threads: int | None = None) -> None:
    """Runs the rest of `run` in this process."""
    manifest, aggregator = run.plan.manifest, aggregator_for(run.plan.manifest)
    announce(manifest)
    observer.begin(manifest, run.checkpoint.rounds_done)
    with RuntimePool(run.plan.model_graph, manifest.model, threads=threads) as pool:
        backend = SimulatedBackend(setup, run, aggregator, pool, observer)
        script, result = run_rounds(manifest, run.checkpoint, backend, aggregator), None
        try:
            with contextlib.suppress(StopIteration):
                while True:  # Nothing here waits, so all that the loop yields is work.
                    result = script.send(result).run()
        finally:
            run.save()


class SimulatedBackend(Backend):
    """Counts the bytes that the protocol would send, and drops `fleet.simulated_dropout` of a cohort."""

    is_local = is_simulated = True

    def __init__(
        self, setup: Setup, run: RunWriter, aggregator: Aggregator, pool: RuntimePool, observer: Observer
    ) -> None:
        self._federation, self._server = setup.federation, TffServer(setup.fedavg)
        self._run, self._aggregator, self._pool, self._observer = run, aggregator, pool, observer
        self._manifest = manifest = run.plan.manifest
        self._is_compressed = manifest.settings.compression.level != "none"
        self._downloads = _Downloads(manifest, pool)
        self._metrics = MetricSet.of(manifest)
        self._test = _TestSet(setup.federation, self._metrics)
        self._cost, self._attempt = RoundCost(), 0
        self._round_started = self._saved_at = time.monotonic()

    @property
    def clients(self) -> Collection[str]:
        return self._federation.sizes

    def is_finished(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.is_finished(self._manifest)

    def start(self, checkpoint: Checkpoint) -> Script[None]:
        if checkpoint.rounds_done == 0:
            offer, graph = yield Work(lambda: pack(self._manifest, self._run.plan.model_graph))
            self._charge([traffic.joining(len(offer), len(graph))] * len(self.clients))

    def publish(self, weights: Vector) -> Script[Vector]:
        yield Work(lambda: self._downloads.publish(weights))
        return self._downloads.model

    def train(
        self, terms: Terms, cohort: list[str], quota: Quota, accept: Acceptor
    ) -> Script[dict[str, str]]:
        uploads, rejected = yield Work(lambda: self._train(terms, cohort, quota, accept))
        downloads = self._downloads.fetch(cohort)
        self._charge(traffic.training(download=downloads[c], upload=uploads.get(c, 0)) for c in cohort)
        return dict(rejected)

    def train_securely(self, terms: Terms, cohort: list[str], quota: Quota, size: int) -> Script[SecureSum]:
        """Leaves out the masks, which cancel, and the rounding to fixed point."""
        total, accumulator = SecureSum(np.zeros(size)), self.accumulator(size)

        def accept(client: str, update: LocalUpdate) -> None:
            update, is_clipped = self._aggregator.summand(update, terms)
            if update.examples:
                accumulator.add(update.delta, update.examples)
            total.examples += update.examples
            total.loss += update.examples * update.loss
            total.clipped += is_clipped
            total.diverged += not update.examples

        members, _ = yield Work(lambda: self._train(terms, cohort, quota, accept))
        self._charge(
            traffic.secure_training(download=download, members=len(members), words=FixedPoint.words_for(size))
            if client in members
            else traffic.training(download=download, upload=0)
            for client, download in self._downloads.fetch(cohort).items()
        )
        require_threshold(len(members), quota.quorum, "trained")
        values = accumulator.mean() * total.examples if total.examples else total.values
        return dataclasses.replace(total, values=values, clients=sorted(members))

    def accumulator(self, size: int) -> Accumulator:
        return self._server.accumulator(size)

    def step(self, checkpoint: Checkpoint, update: Vector) -> tuple[Vector, OptimizerState]:
        return self._server.step(checkpoint.weights, checkpoint.optimizer, update)

    def evaluate(self, weights: Vector, clients: list[str], number: int) -> Script[Evaluation]:
        """The server evaluates its exact `weights`, and `clients` the model as it reaches them."""

        def score(runtime: Runtime, client: str) -> Score | None:
            rows = self._federation.validation(client, self._manifest.model)
            return Score.of(runtime, self._downloads.model, rows, self._metrics) if rows else None

        if clients:
            yield from self.publish(weights)
        scores = {c: found for c, found in zip(clients, self._pool.map(score, clients), strict=True) if found}
        downloads = self._downloads.fetch(clients)
        self._charge(traffic.scoring(download=downloads[c], score=scores.get(c)) for c in clients)
        on_server, estimated = self._test.evaluate(self._pool, weights)
        return Evaluation(on_server, scores, len(clients), estimated)

    def take_cost(self) -> RoundCost:
        cost, self._cost, self._attempt = self._cost, RoundCost(), 0
        return dataclasses.replace(cost, seconds=round(time.monotonic() - self._round_started, 6))

    def commit(self, checkpoint: Checkpoint) -> Script[Checkpoint]:
        """The last round also pays for the release, since an observer may stop the loop before that."""
        if checkpoint.is_finished(self._manifest):
            yield Work(lambda: self._downloads.publish(checkpoint.best_weights, final=True))
            self._charge(
                traffic.finishing(download=size) for size in self._downloads.fetch(self.clients).values()
            )
            checkpoint = checkpoint.charged(self._cost)
        (self._run.commit if self._aggregator.is_secret else self._run.advance)(checkpoint)
        if time.monotonic() >= self._saved_at + _SAVE_SECONDS:
            self._run.save()
            self._saved_at = time.monotonic()
        self._observer.round_done(checkpoint.latest())
        self._round_started = time.monotonic()
        return checkpoint

    def _train(
        self, terms: Terms, cohort: list[str], quota: Quota, accept: Acceptor
    ) -> tuple[dict[str, int], dict[str, str]]:
        """The size of each upload, and the reason for each rejection."""
        settings, sizes = self._manifest.settings, self._federation.sizes
        draws = uniforms(len(cohort), "presence", settings.training.seed, terms.round, self._attempt)
        waiting = [
            c for c, draw in zip(cohort, draws, strict=True) if draw >= settings.fleet.simulated_dropout
        ]
        uploads, rejected = dict[str, int](), dict[str, str]()
        self._attempt += 1
        while waiting and (room := quota.goal - len(uploads) + len(rejected)):
            # The largest go first, so that no core is left working alone at the end.
            reporting, waiting = sorted(waiting[:room], key=sizes.__getitem__, reverse=True), waiting[room:]
            results = self._pool.map(functools.partial(self._train_client, terms), reporting)
            for client, (update, uploads[client]) in zip(reporting, results, strict=True):
                if reason := accept(client, update):
                    rejected[client] = reason
        return uploads, rejected

    def _train_client(self, terms: Terms, runtime: Runtime, client: str) -> tuple[LocalUpdate, int]:
        """A client's update as the server decodes it, and the size of its payload."""
        manifest = self._manifest
        update = local_update(
            runtime,
            self._downloads.model,
            self._federation.client(client, manifest.model),
            manifest.settings.training,
            manifest.schema,
            client=client,
            round_number=terms.round,
            on_progress=self._pool.stop_if_closing,
        )
        if (
            self._aggregator.is_secure or not self._is_compressed
        ):  # There is nothing to learn from encoding it.
            return update, exact_size(manifest.model.size)
        upload = self._aggregator.encode(update, terms, client)
        assert isinstance(upload, Upload)
        return dataclasses.replace(update, delta=decode_vector(upload.payload, manifest.model)), len(
            upload.payload
        )

    def _charge(self, exchanges: Iterable[traffic.Traffic]) -> None:
        for exchange in exchanges:
            self._cost.bytes_up += exchange.up
            self._cost.bytes_down += exchange.down


class _Downloads:
    """The published model, and which model each client holds, which decides what it has to download."""

    model: Vector

    def __init__(self, manifest: Manifest, pool: RuntimePool) -> None:
        self._pool, self._exact_size = pool, exact_size(manifest.model.size)
        self._downlink = Downlink(manifest) if manifest.settings.compression.level != "none" else None
        self._published: Vector | None = None
        self._holds: dict[str, str] = {}
        self._id = ""

    def publish(self, weights: Vector, *, final: bool = False) -> None:
        is_new, self._published = weights is not self._published, weights
        if self._downlink is not None and (is_new or final):
            self._downlink.publish(weights, final=final)
            self.model, self._id = self._downlink.model.weights, self._downlink.model.id
        elif is_new:
            self.model, self._id = weights, new_token()

    def fetch(self, clients: Collection[str]) -> dict[str, int]:
        """The size of each client's download of the model."""
        held = {client: self._holds.get(client) for client in clients}
        self._holds.update(dict.fromkeys(clients, self._id))
        bases, downlink = list(set(held.values()) - {self._id}), self._downlink
        sizes = dict.fromkeys(bases, self._exact_size)
        if downlink is not None:
            found = self._pool.map(lambda _, base: len(downlink.difference(base) or downlink.whole), bases)
            sizes = dict(zip(bases, found, strict=True))
        return {client: sizes.get(base, 0) for client, base in held.items()}


class _TestSet:
    """The server's test set. Without validation rows, it also estimates each client's accuracy."""

    def __init__(self, federation: Federation, metrics: MetricSet) -> None:
        self._test, self._metrics, self._mix = federation.test(metrics.spec), metrics, None
        test = self._test
        mix = None if test is None or metrics.schema.has_validation else federation.label_mix()
        if test is not None and mix is not None and metrics.spec.task in ("classification", "binary"):
            counts = np.array(list(mix.values()), np.float64)
            if test.y.ndim == 1 and np.array_equal(np.unique(test.y), np.arange(counts.shape[1])):
                self._mix = counts / counts.sum(axis=1, keepdims=True)

    def evaluate(self, pool: RuntimePool, weights: Vector) -> tuple[Score | None, tuple[float, ...]]:
        """Its score, and each class's accuracy weighed by each client's mix of classes."""
        if self._test is None:
            return None, ()
        score = score_on_all_cores(pool, weights, self._test, self._metrics)
        if self._mix is None or (recalls := class_recalls(score.sums)) is None:
            return score, ()
        return score, tuple(np.einsum("kc,c", self._mix, recalls[: self._mix.shape[1]]).tolist())

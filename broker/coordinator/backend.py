"""The round loop's backend for a fleet: each step becomes tasks for devices, and a wait for their answers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pocketfed.broker.coordinator.machine import CoordinatorMachine, Until
from pocketfed.broker.coordinator.releasing import Releaser
from pocketfed.broker.coordinator.task_group import AnswerHandler, DeadlinePolicy, TaskGroup
from pocketfed.broker.protocol.messages import Answer, DeviceTask, TaskKind, inline, new_token, secure_terms
from pocketfed.broker.protocol.scores import decode_score, most_score_bytes
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PeerError
from pocketfed.federated.aggregator import Aggregator
from pocketfed.federated.backend import (
    Acceptor,
    Accumulator,
    AttemptFailed,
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
from pocketfed.federated.metrics.score import Score
from pocketfed.federated.round_metrics import RoundCost
from pocketfed.federated.runs.releases import ReleaseStore
from pocketfed.federated.secagg.formats import KEYS_BYTES, STEPS, FixedPoint, Step
from pocketfed.runtime.litert import OptimizerState, ServerStep
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.manifest import Manifest

if TYPE_CHECKING:
    from pocketfed.federated.secagg.server import SecAggServer

_BLOCK = 2**15


class Phase(StrEnum):
    """What a coordinator is doing."""

    STARTING = auto()
    WAITING = auto()
    TRAINING = auto()
    EVALUATING = auto()
    COMMITTING = auto()
    RELEASING = auto()
    RESTING = auto()
    FINISHED = auto()
    STOPPED = auto()
    FAILED = auto()


@dataclass(frozen=True, kw_only=True)
class Services:
    """The files and graphs that the coordinator needs. They are called only off the network thread."""

    step: ServerStep
    evaluate: Callable[[Vector], Score | None]
    commit: Callable[[Checkpoint], None]
    restate: Callable[[Checkpoint], None]
    releases: ReleaseStore
    time: Callable[[], int]  # Unix seconds.


class FleetBackend(Backend):
    """A `rehearsal` is of so many devices, which take turns on this machine and are all the fleet has."""

    is_simulated = False

    def __init__(
        self, dispatcher: "Dispatcher", aggregator: Aggregator, services: Services, *, rehearsal: int | None
    ) -> None:
        self._dispatcher, self._machine = dispatcher, dispatcher.machine
        self._aggregator, self._manifest = aggregator, aggregator.manifest
        self.releaser = Releaser(dispatcher, aggregator, services)
        self._services, self._rehearsal, self.is_local = services, rehearsal, bool(rehearsal)
        self._round_started = 0.0
        # For `status`.
        self.phase, self.activity = Phase.STARTING, "starting"
        self.capped: dict[str, float | None] = {}
        self._last_failure: str | None = None

    @property
    def clients(self) -> Collection[str]:
        return self._machine.roster.ready

    def is_finished(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.is_finished(self._manifest)

    def start(self, checkpoint: Checkpoint) -> Script[None]:
        machine, least = self._machine, self._manifest.settings.fleet.min_devices or 1
        if self._rehearsal or checkpoint.rounds_done == 0:
            expected, give_up_at = self._rehearsal or least, math.inf
        else:  # Give those who were here time to return, so that the cohorts go on as if never stopped.
            expected, give_up_at = (
                checkpoint.progress.population or least,
                machine.now + machine.timing.absence,
            )
        self.enter(Phase.WAITING, f"waiting for {expected:,} devices")
        yield Until(lambda: len(self.clients) >= expected or machine.now >= give_up_at)
        self._round_started = machine.now

    def wait_for(self, is_enough: Callable[[int], bool]) -> Script[None]:
        self.enter(Phase.WAITING, "waiting for a quorum of devices")
        yield Until(lambda: is_enough(len(self.clients)))
        self.enter(Phase.TRAINING, self._last_failure)

    def back_off(self, failures: int, notice: str) -> Script[None]:
        self.notify(notice)
        self._last_failure = None if self._manifest.uses_dp else notice
        self.enter(self.phase, self._last_failure)
        timing = self._machine.timing
        longest = timing.retry if self.is_local else timing.stall
        resume_at = self._machine.now + min(timing.retry * 2 ** min(failures - 1, 16), longest)
        yield Until(lambda: self._machine.now >= resume_at)

    def notify(self, notice: str) -> None:
        self._machine.notices.append(notice)

    def note_weights(self, capped: Mapping[str, float | None], number: int) -> None:
        for device, weight in capped.items():
            if weight and not self.capped.get(device):
                self.notify(f"round {number}: device {device} weighs as {weight:,.0f} examples")
        self.capped |= capped

    def publish(self, weights: Vector) -> Script[Vector]:
        yield from self._dispatcher.publish(weights, final=False)
        return self._dispatcher.downlink.model.weights

    def train(
        self, terms: Terms, cohort: list[str], quota: Quota, accept: Acceptor
    ) -> Script[dict[str, str]]:
        spec, task = self._manifest.model, self._dispatcher.task("train", **vars(terms))

        def take(device: str, answer: Answer, content: bytes) -> str | None:
            loss = math.nan if answer.loss is None else answer.loss
            return accept(device, LocalUpdate(decode_vector(content, spec), answer.examples, loss))

        group = yield from self._dispatcher.assign(task, cohort, take, quota, max_bytes=exact_size(spec.size))
        return group.rejected

    def train_securely(self, terms: Terms, cohort: list[str], quota: Quota, size: int) -> Script[SecureSum]:
        from pocketfed.federated.secagg.server import SecAggServer  # It needs `cryptography`.

        dispatcher, coding, keys = self._dispatcher, FixedPoint.of(terms), dict[str, bytes]()

        def take_keys(device: str, answer: Answer, content: bytes) -> None:
            if len(content) != KEYS_BYTES:
                raise PeerError("malformed: it does not hold keys for a secure sum")
            keys[device] = content

        require_threshold(len(cohort), quota.quorum, "were sampled")
        task = dispatcher.task("train", **vars(terms))
        group = yield from dispatcher.assign(task, cohort, take_keys, quota, max_bytes=KEYS_BYTES)
        require_threshold(len(group.accepted), quota.quorum, "trained")
        agreed = secure_terms(task, self._machine.blobs.offer.ref, dispatcher.downlink.model)
        server = SecAggServer(keys, terms=agreed, threshold=quota.quorum, size=coding.words_for(size))
        rejected = len(group.rejected)
        for step in STEPS:
            take, most = functools.partial(_take_step, server, step), server.answer_bytes(step)
            group = yield from dispatcher.ask(step, terms.round, server.questions(step), take, max_bytes=most)
            require_threshold(len(group.accepted), quota.quorum, f"answered the step {step!r}")
            rejected += len(group.rejected)
        try:
            words = yield Work(server.total)
        except PeerError as fault:
            raise AttemptFailed(fault) from fault
        return dataclasses.replace(coding.totals(words), clients=server.summed, rejected=rejected)

    def accumulator(self, size: int) -> Accumulator:
        return RunningMean(size)

    def step(self, checkpoint: Checkpoint, update: Vector) -> tuple[Vector, OptimizerState]:
        return self._services.step.apply(checkpoint.weights, checkpoint.optimizer, update)

    def evaluate(self, weights: Vector, clients: list[str], number: int) -> Script[Evaluation]:
        self.enter(Phase.EVALUATING)
        scores: dict[str, Score] = {}
        if clients:
            yield from self.publish(weights)
            scores, _ = yield from self._dispatcher.evaluate(clients, number)
        on_server = yield Work(lambda: self._services.evaluate(weights))
        return Evaluation(on_server, scores, asked=len(clients))

    def take_cost(self) -> RoundCost:
        machine, started = self._machine, self._round_started
        cost, machine.cost, self._round_started = machine.cost, RoundCost(), machine.now
        return dataclasses.replace(cost, seconds=round(machine.now - started, 6))

    def commit(self, checkpoint: Checkpoint) -> Script[Checkpoint]:
        self.enter(Phase.COMMITTING)
        self._last_failure = None
        yield Work(lambda: self._services.commit(checkpoint))
        return checkpoint

    def release(self, checkpoint: Checkpoint) -> Script[None]:
        """Hands out the best model, unless the one in use is better, also to those who join meanwhile."""
        self.enter(Phase.RELEASING, "handing out the final model")
        members, dispatcher, store = self._machine.roster.members, self._dispatcher, self._services.releases
        index, done = (yield Work(store.index)), checkpoint.rounds_done
        if index.considered < done:
            followed = dataclasses.replace(checkpoint.progress, rollbacks=index.rollbacks)
            final = dataclasses.replace(checkpoint, progress=followed)
            yield from self.releaser.consider(final, final.best_weights, final.best_round, is_final=True)
            index = yield Work(lambda: store.note(rollbacks=followed.rollbacks, considered=done))
        self.releaser.index, release, told = index, index.current or index.releases[-1], set[str]()
        self._machine.offer_release(None)
        yield from dispatcher.publish((yield Work(lambda: store.weights(release))), final=True)
        while online := [
            device for device, member in members.items() if member.online and device not in told
        ]:
            told.update(online)
            task = dispatcher.task(
                "finish", round=release.round, withheld=release.withheld, threshold=release.threshold
            )
            yield from dispatcher.assign(task, online, lambda *_: None)
        charged = checkpoint.charged(self._machine.cost)
        yield Work(lambda: self._services.restate(charged))
        self.enter(Phase.FINISHED)

    def enter(self, phase: Phase, activity: str | None = None) -> None:
        self.phase, self.activity = phase, activity or phase.value


class RunningMean:
    """Sums in float64, so that the order in which updates arrive hardly ever shows in the result."""

    def __init__(self, size: int) -> None:
        self._sum, self._weight = np.zeros(size, np.float64), 0.0

    def add(self, vector: Vector, weight: float) -> None:
        for start in range(0, len(vector), _BLOCK):  # A block's products stay in the cache.
            block = slice(start, start + _BLOCK)
            self._sum[block] += np.multiply(vector[block], weight, dtype=np.float64)
        self._weight += weight

    def mean(self) -> NDArray[np.float64]:
        return self._sum / self._weight


def _take_step(server: "SecAggServer", step: Step, device: str, answer: Answer, content: bytes) -> None:
    if not content and server.answer_bytes(step):
        raise PeerError("it declined; its log has the cause")
    server.take(step, device, content)


class Dispatcher:
    """Gives devices their tasks, and the model that those start from."""

    def __init__(self, machine: CoordinatorMachine, manifest: Manifest, policy: DeadlinePolicy) -> None:
        self.machine, self.downlink, self._policy = machine, Downlink(manifest), policy
        self._metrics = MetricSet.of(manifest)
        self._published: tuple[Vector | None, bool] = None, False
        self._is_compressed = manifest.settings.compression.level != "none"

    def publish(self, weights: Vector, *, final: bool) -> Script[None]:
        def encode() -> Blob:
            self.downlink.publish(weights, final=final)
            return Blob.of(self.downlink.whole)

        if weights is not self._published[0] or final != self._published[1]:
            self._published = weights, final
            self.machine.blobs.put_model((yield Work(encode)))

    def evaluate(
        self, devices: list[str], number: int, *, in_use: bool = False
    ) -> Script[tuple[dict[str, Score], int]]:
        """The scores of the published model, or of the one `in_use`, and how many devices did not answer."""
        scores = {}

        def take(device: str, answer: Answer, content: bytes) -> None:
            if answer.examples:  # Otherwise it has nothing to evaluate.
                scores[device] = decode_score(answer, content, self._metrics)

        task = self.task("evaluate", round=number, sums=True)
        task = dataclasses.replace(task, model=None, in_use=True) if in_use else task
        group = yield from self.assign(task, devices, take, max_bytes=most_score_bytes(self._metrics))
        return scores, len(devices) - len(group.accepted)

    def task(self, kind: TaskKind, **terms: Any) -> DeviceTask:
        return DeviceTask(token=new_token(), kind=kind, model=self.downlink.model.id, **terms)

    def assign(
        self,
        task: DeviceTask,
        devices: Collection[str],
        handler: AnswerHandler,
        quota: Quota | None = None,
        *,
        max_bytes: int = 0,
    ) -> Script[TaskGroup]:
        """Give `devices` one task that starts from the current model, and wait for their answers."""
        blobs, members = self.machine.blobs, self.machine.roster.members
        held = {members[device].status.holds for device in devices if task.model and device in members} - {
            task.model
        }
        bases = [base for base in held if self._is_compressed and base and not blobs.has_difference(base)]
        if bases:
            found = yield Work(lambda: {base: self.downlink.difference(base) for base in bases})
            blobs.put_differences({base: Blob.of(payload) for base, payload in found.items() if payload})
        return (yield from self._wait_for(dict.fromkeys(devices, task), handler, quota, max_bytes))

    def ask(
        self,
        kind: TaskKind,
        number: int,
        questions: Mapping[str, bytes],
        handler: AnswerHandler,
        *,
        max_bytes: int,
    ) -> Script[TaskGroup]:
        """Give each device bytes of its own to answer."""
        tasks, blobs = {}, []
        for device, content in questions.items():
            if (data := inline(content)) is None:
                blobs.append(Blob.of(content))
            blob = blobs[-1].ref if data is None else None
            tasks[device] = DeviceTask(token=new_token(), kind=kind, round=number, data=data, blob=blob)
        self.machine.blobs.put_questions(blobs)
        return (yield from self._wait_for(tasks, handler, None, max_bytes))

    def _wait_for(
        self, tasks: dict[str, DeviceTask], handler: AnswerHandler, quota: Quota | None, max_bytes: int
    ) -> Script[TaskGroup]:
        group = TaskGroup(
            tasks,
            handler,
            goal=len(tasks) if quota is None else quota.goal,
            quorum=max(1, len(tasks) // 2 if quota is None else quota.quorum),
            max_blob_bytes=max_bytes,
            policy=self._policy,
            now=self.machine.now,
        )
        yield group
        return group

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
from pocketfed.broker.coordinator.task_group import AnswerHandler, DeadlinePolicy, TaskGroup
from pocketfed.broker.protocol.messages import Answer, DeviceTask, TaskKind, inline, new_token, secure_terms
from pocketfed.broker.protocol.scores import decode_score, most_score_bytes
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PeerError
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
    FINISHED = auto()
    FAILED = auto()


@dataclass(frozen=True, kw_only=True)
class Services:
    """The files and graphs that the coordinator needs. They are called only off the network thread."""

    step: ServerStep
    evaluate: Callable[[Vector], Score | None]
    commit: Callable[[Checkpoint], None]
    restate: Callable[[Checkpoint], None]


class FleetBackend(Backend):
    """A `rehearsal` is of so many devices, which take turns on this machine and are all the fleet has."""

    is_simulated = False

    def __init__(
        self, dispatcher: "Dispatcher", manifest: Manifest, services: Services, *, rehearsal: int | None
    ) -> None:
        self._dispatcher, self._machine, self._manifest = dispatcher, dispatcher.machine, manifest
        self._services, self._rehearsal, self.is_local = services, rehearsal, bool(rehearsal)
        self._published: Vector | None = None
        self._round_started = 0.0
        # For `status`.
        self.phase, self.activity = Phase.STARTING, "starting"
        self.capped: dict[str, float | None] = {}
        self._last_failure: str | None = None

    @property
    def clients(self) -> Collection[str]:
        return self._machine.roster.ready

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
        if weights is not self._published:
            self._published = weights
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
        metrics, dispatcher, scores = MetricSet.of(self._manifest), self._dispatcher, dict[str, Score]()

        def take(device: str, answer: Answer, content: bytes) -> None:
            if answer.examples:  # Otherwise it has no validation rows.
                scores[device] = decode_score(answer, content, metrics)

        if clients:
            yield from self.publish(weights)
            task = dispatcher.task("evaluate", round=number)
            yield from dispatcher.assign(task, clients, take, max_bytes=most_score_bytes(metrics))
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
        """Those who join meanwhile get the model too."""
        self.enter(Phase.RELEASING, "handing out the final model")
        members, dispatcher, told = self._machine.roster.members, self._dispatcher, set[str]()
        yield from dispatcher.publish(checkpoint.best_weights, final=True)
        while online := [
            device for device, member in members.items() if member.online and device not in told
        ]:
            told.update(online)
            yield from dispatcher.assign(
                dispatcher.task("finish", round=checkpoint.best_round), online, lambda *_: None
            )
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
        self._is_compressed = manifest.settings.compression.level != "none"

    def publish(self, weights: Vector, *, final: bool) -> Script[None]:
        def encode() -> Blob:
            self.downlink.publish(weights, final=final)
            return Blob.of(self.downlink.whole)

        self.machine.blobs.put_model((yield Work(encode)))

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
        held = {members[device].status.holds for device in devices} - {task.model}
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

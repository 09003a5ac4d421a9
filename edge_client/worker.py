"""What a device does with its data. Only what `perform` returns ever leaves it."""

import contextlib
import dataclasses
import importlib.util
import logging
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from pocketfed.broker.protocol.messages import Answer, DeviceTask, Problem, rounded_loss, secure_terms
from pocketfed.broker.protocol.scores import encode_score
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.errors import PeerError, PocketfedError, ResourceError, explained, missing_install
from pocketfed.edge_client.assignment import Assignment, DataHealth, DeviceError, TaskResult
from pocketfed.edge_client.in_use import ModelInUse
from pocketfed.edge_client.plans import LoadedPlan, PlanCache
from pocketfed.edge_client.state import ModelRecord, ModelWriter
from pocketfed.federated.aggregator import Upload
from pocketfed.federated.backend import Terms
from pocketfed.federated.compression.codec import decode_vector
from pocketfed.federated.compression.levels import PublishedModel
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score
from pocketfed.federated.secagg.formats import STEPS, Step
from pocketfed.inputs.local import LocalData, LocalSplit
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.manifest import BlobRef

if TYPE_CHECKING:
    from pocketfed.federated.secagg.client import SecAggClient

log = logging.getLogger("pocketfed")


class LocalWorker:
    """With `secure_cohort`, it follows no plan without secure aggregation, and joins no smaller sum.

    Without `data` it only takes models. Without a `writer` it keeps none.
    """

    def __init__(
        self,
        *,
        device: str,
        data: LocalData | None,
        plans: PlanCache,
        writer: ModelWriter | None = None,
        may_train: Callable[[], bool] = lambda: True,
        secure_cohort: int | None = None,
        on_release: Callable[[int], None] = lambda round_number: None,
    ) -> None:
        self._device, self._data, self._plans = device, data, plans
        self._in_use, self._on_release = ModelInUse(writer) if writer else None, on_release
        self._split: LocalSplit | None = None
        self._trained_on: object = None
        self._writer, self._may_train, self._secure_cohort = writer, may_train, secure_cohort
        self._secagg: SecAggClient | None = None
        self._model: PublishedModel | None = None
        self.health = DataHealth()
        self.busy = threading.Lock()  # Held while it works.

    def may_train(self) -> bool:
        return self._data is not None and self._may_train()

    def holds(self) -> str | None:
        model = self._model
        return None if model is None else model.id

    def in_use(self) -> str | None:
        return self._in_use.id if self._in_use else None

    def load_plan(self, offer: BlobRef, fetched: Blob | None, *, needs_data: bool = True) -> BlobRef | None:
        with _blamed_on("plan", "cannot follow the coordinator's plan"):
            plan = self._plans.load(offer, fetched)
            if not isinstance(plan, LoadedPlan):
                return plan
            if self._secure_cohort is not None and not plan.aggregator.is_secure:
                raise PocketfedError("it has no secure aggregation, which this device requires")
            if plan.aggregator.is_secure and importlib.util.find_spec("cryptography") is None:
                raise missing_install("secure aggregation", "privacy")
        self._plan, self._trained_on = plan, None
        with self.busy, _blamed_on("data", "the data does not fit the plan"):
            self._read_data() if needs_data else self._usable_data()
        if self._model is None or len(self._model.weights) != plan.manifest.model.size:
            self._model = self._plans.kept_model(plan)
        return None

    def perform(self, assignment: Assignment, content: bytes) -> TaskResult | None:
        task = assignment.task
        with self.busy, _blamed_on("training", f"cannot {task.kind} in round {task.round}"):
            if task.kind in STEPS:
                return TaskResult.carrying(self._secure_step(task.kind, content, task.round))
            if task.kind == "evaluate" and not self._plan.aggregator.shares_scores:
                return TaskResult(Answer())
            if task.in_use:
                # On the rows that the new model was just evaluated on, so the data is not read again.
                if self._in_use is None or self._data is None or self._split is None:
                    return _answer(task, None)
                return _answer(task, self._in_use.score(self._plan, self._split, self._data.path))
            if (model := self._receive(task, content)) is None:
                return None
            if task.kind in ("finish", "release"):
                self._put_into_use(task, model)
                return TaskResult(Answer())
            if (data := self._usable_data()) is None:
                return None
            if task.kind == "train":
                return self._train(assignment, model, data)
            runtime, metrics = self._plan.runtime, MetricSet.of(self._plan.manifest)
            return _answer(
                task, Score.of(runtime, model.weights, data.validation, metrics) if data.validation else None
            )

    def check_data(self) -> None:
        """Reads the data only if it was unfit. Otherwise a look at the files' sizes and times is enough."""
        if self.health.is_unfit:
            with self.busy:
                self._usable_data()
        elif self._data is not None and not self._plan.aggregator.is_secret:
            self.health = dataclasses.replace(self.health, is_new=self._files_now() != self._trained_on)

    def _receive(self, task: DeviceTask, content: bytes) -> PublishedModel | None:
        if task.blob is not None:
            if task.base not in (None, self.holds()):
                return None
            base = self._model.weights if self._model is not None and task.base else None
            self._model = self._plans.shared(
                PublishedModel.of(decode_vector(content, self._plan.manifest.model, base))
            )
            if self._model.id != task.model and base is None:
                raise PeerError("the model does not match its id")
        if self._model is None or self._model.id != task.model:
            return None
        if self._writer is not None and task.kind in ("train", "evaluate"):
            record = ModelRecord(plan=self._plan.ref, round=task.round - (task.kind == "train"))
            self._writer.keep(record, self._model.weights, self._plan.blobs)
        return self._model

    def _put_into_use(self, task: DeviceTask, model: PublishedModel) -> None:
        if self._in_use is None:
            return
        if task.withheld and self._in_use.id is not None:
            log.warning("the run's model is not as good as the one in use, which stays")
            return
        self._in_use.replace(self._plan, model, task.round, task.threshold)
        if task.kind == "release":
            log.info("now using the model of round %d", task.round)
        self._on_release(task.round)

    def _train(self, assignment: Assignment, model: PublishedModel, data: LocalSplit) -> TaskResult:
        manifest, task = self._plan.manifest, assignment.task
        self._trained_on, self.health = self._stamp, dataclasses.replace(self.health, is_new=False)
        update = local_update(
            self._plan.runtime,
            model.weights,
            data.train,
            manifest.settings.training,
            manifest.schema,
            client=self._device,
            round_number=task.round,
            on_progress=assignment.report,
        )
        if not np.isfinite(
            update.delta
        ).all():  # Under privacy no rejection comes, so only the device can say so.
            log.warning(
                "round %d: the update is not finite (NaN or infinity) and counts as nothing; "
                "check this device's data and the plan's learning rate",
                task.round,
            )
        terms = Terms(round=task.round, cohort=task.cohort, limit=task.limit, clip=task.clip)
        upload = self._plan.aggregator.encode(update, terms, self._device)
        if isinstance(upload, Upload):
            blob = Blob.of(upload.payload)
            return TaskResult(
                Answer(blob=blob.ref, examples=upload.examples, loss=rounded_loss(upload.loss)), blob
            )
        from pocketfed.federated.secagg.client import SecAggClient  # It needs `cryptography`.

        # The words stay here until they are masked. For now the coordinator gets only keys.
        agreed = secure_terms(task, self._plan.ref, model)
        self._secagg = SecAggClient(upload, terms=agreed, least=self._secure_cohort or 0)
        return TaskResult.carrying(self._secagg.public_keys)

    def _secure_step(self, step: Step, content: bytes, round_number: int) -> bytes:
        """Returns the reply, or b"" if this device refuses the step."""
        try:
            if self._secagg is None:
                raise PeerError("this device has no sum under way")
            return self._secagg.answer(step, content)
        except PeerError as fault:
            log.warning("round %d: declined to go on with the secure sum: %s", round_number, fault)
            return b""

    def _usable_data(self) -> LocalSplit | None:
        """None while there is too little. A device that is in the fleet stays there, and rests."""
        try:
            return self._read_data()
        except ResourceError:
            raise
        except PocketfedError as fault:
            if not self.health.is_unfit:
                log.warning("%s", fault)
            self._split, self.health = None, DataHealth(is_unfit=True)
            return None

    def _read_data(self) -> LocalSplit | None:
        if self._data is None:
            return None
        manifest, self._stamp = self._plan.manifest, self._files_now()
        self._split = data = self._data.load(manifest.schema, manifest.model)
        # Under privacy not even these counts leave the device.
        omitted = (data.omitted_rows, data.omitted_files) if self._plan.aggregator.shares_scores else (0, 0)
        self.health = DataHealth(*omitted, is_new=self.health.is_new)
        return data

    def _files_now(self) -> object:
        with contextlib.suppress(PocketfedError):
            assert self._data is not None
            return self._data.stamp(self._plan.manifest.schema)
        return self._trained_on


def _answer(task: DeviceTask, score: Score | None) -> TaskResult:
    if score is None:
        return TaskResult(Answer())
    answer, content = encode_score(score)
    return TaskResult.carrying(content, answer) if content and task.sums else TaskResult(answer)


@contextlib.contextmanager
def _blamed_on(problem: Problem, context: str) -> Iterator[None]:
    try:
        with explained(
            context, PeerError, RuntimeError, ValueError, LookupError
        ):  # From a graph that is amiss.
            yield
    except ResourceError:
        raise
    except PocketfedError as fault:
        raise DeviceError(problem, str(fault)) from fault

"""What a device does with its data. Only what `perform` returns ever leaves it."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pocketfed.broker.protocol.messages import Answer, DeviceTask, Problem, rounded_loss, secure_terms
from pocketfed.broker.protocol.scores import encode_score
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PeerError, PocketfedError, ResourceError, explained, missing_install
from pocketfed.edge_client.assignment import Assignment, DataHealth, DeviceError, TaskResult
from pocketfed.edge_client.plans import LoadedPlan, PlanCache
from pocketfed.edge_client.state import ModelRecord, ModelWriter
from pocketfed.federated.aggregator import Upload
from pocketfed.federated.backend import Terms
from pocketfed.federated.compression.codec import decode_vector
from pocketfed.federated.compression.levels import PublishedModel
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score
from pocketfed.federated.secagg.formats import Step
from pocketfed.inputs.local import LocalData, LocalSplit
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.manifest import BlobRef

if TYPE_CHECKING:
    from pocketfed.federated.secagg.client import SecAggClient

log = logging.getLogger("pocketfed")


class LocalWorker:
    """With `secure_cohort`, it follows no plan without secure aggregation, and joins no smaller sum."""

    def __init__(
        self,
        *,
        device: str,
        data: Path,
        plans: PlanCache,
        writer: ModelWriter | None = None,
        may_train: Callable[[], bool] = lambda: True,
        secure_cohort: int | None = None,
    ) -> None:
        self._device, self._data, self._plans = device, LocalData(data), plans
        self._writer, self._may_train, self._secure_cohort = writer, may_train, secure_cohort
        self._secagg: SecAggClient | None = None
        self._model: PublishedModel | None = None
        self.health = DataHealth()

    def may_train(self) -> bool:
        return self._may_train()

    def holds(self) -> str | None:
        model = self._model
        return None if model is None else model.id

    def load_plan(self, offer: BlobRef, fetched: Blob | None) -> BlobRef | None:
        with _blamed_on("plan", "cannot follow the coordinator's plan"):
            plan = self._plans.load(offer, fetched)
            if not isinstance(plan, LoadedPlan):
                return plan
            if self._secure_cohort is not None and not plan.aggregator.is_secure:
                raise PocketfedError("it has no secure aggregation, which this device requires")
            if plan.aggregator.is_secure and importlib.util.find_spec("cryptography") is None:
                raise missing_install("secure aggregation", "privacy")
        self._plan = plan
        with _blamed_on("data", "the data does not fit the plan"):
            self._read_data()
        if self._model is None or len(self._model.weights) != plan.manifest.model.size:
            self._model = self._plans.kept_model(plan)
        return None

    def perform(self, assignment: Assignment, content: bytes) -> TaskResult | None:
        task = assignment.task
        with _blamed_on("training", f"cannot {task.kind} in round {task.round}"):
            if task.kind != "train" and task.kind != "evaluate" and task.kind != "finish":
                return TaskResult.carrying(self._secure_step(task.kind, content, task.round))
            if (model := self._receive(task, content)) is None:
                return None
            if task.kind == "finish" or (task.kind == "evaluate" and not self._plan.aggregator.shares_scores):
                return TaskResult(Answer())
            if (data := self._usable_data()) is None:
                return None
            return (
                self._train(assignment, model, data)
                if task.kind == "train"
                else self._evaluate(model.weights, data)
            )

    def check_data(self) -> None:
        self._usable_data()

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
        if self._writer is not None:
            kept = ModelRecord(plan=self._plan.ref, round=task.round - (task.kind == "train"))
            keep = self._writer.keep_finished if task.kind == "finish" else self._writer.keep
            keep(kept, self._model.weights, self._plan.blobs)
        return self._model

    def _train(self, assignment: Assignment, model: PublishedModel, data: LocalSplit) -> TaskResult:
        manifest, task = self._plan.manifest, assignment.task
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

    def _evaluate(self, weights: Vector, data: LocalSplit) -> TaskResult:
        if not data.validation:
            return TaskResult(Answer())
        metrics = MetricSet.of(self._plan.manifest)
        answer, content = encode_score(Score.of(self._plan.runtime, weights, data.validation, metrics))
        return TaskResult.carrying(content, answer) if content else TaskResult(answer)

    def _usable_data(self) -> LocalSplit | None:
        """None while there is too little. A device that is in the fleet stays there, and rests."""
        try:
            return self._read_data()
        except ResourceError:
            raise
        except PocketfedError as fault:
            if not self.health.is_unfit:
                log.warning("%s", fault)
            self.health = DataHealth(is_unfit=True)
            return None

    def _read_data(self) -> LocalSplit:
        manifest = self._plan.manifest
        data = self._data.load(manifest.schema, manifest.model)
        may_tell = self._plan.aggregator.shares_scores  # Otherwise not even these counts leave the device.
        self.health = DataHealth(data.omitted_rows, data.omitted_files) if may_tell else DataHealth()
        return data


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

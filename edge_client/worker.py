"""What a device does with its data. Only what `perform` returns ever leaves it."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pocketfed.broker.protocol.messages import Answer, Problem, Task
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError, ResourceError, explained
from pocketfed.edge_client.assignment import Assignment, DataHealth, DeviceError, Result
from pocketfed.edge_client.device_state import KeptModel
from pocketfed.edge_client.keeper import Keeper
from pocketfed.edge_client.plans import LoadedPlan, PlanCache
from pocketfed.edge_client.secure import SecureSums
from pocketfed.federated.compression.downloads import Model
from pocketfed.federated.compression.payload import decode_vector
from pocketfed.federated.compression.uploads import encode_update
from pocketfed.inputs.local import Holdings, LocalData
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.manifest import BlobRef

log = logging.getLogger("pocketfed")


class LocalWorker:
    def __init__(
        self,
        *,
        device: str,
        data: Path,
        plans: PlanCache,
        keeper: Keeper | None = None,
        may_train: Callable[[], bool] = lambda: True,
        secure_cohort: int | None = None,
    ) -> None:
        self._device, self._data, self._plans = device, LocalData(data), plans
        self._keeper, self._may_train, self._sums = keeper, may_train, SecureSums(secure_cohort)
        self._model: Model | None = None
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
            self._sums.check(plan.manifest)
        self._plan = plan
        with _blamed_on("data", "the data does not fit the plan"):
            self._read_data()
        if self._model is None or len(self._model.weights) != plan.manifest.model.size:
            self._model = self._plans.kept_model(plan)
        return None

    def perform(self, assignment: Assignment, content: bytes) -> Result | None:
        task = assignment.task
        with _blamed_on("training", f"cannot {task.kind} in round {task.round}"):
            if task.kind != "train" and task.kind != "evaluate" and task.kind != "finish":
                return Result.carrying(self._sums.answer(task.kind, content, task.round))
            if (model := self._receive(task, content)) is None:
                return None
            if task.kind == "finish" or (
                task.kind == "evaluate" and self._plan.manifest.settings.privacy.is_on
            ):
                return Result(Answer())
            if (data := self._usable_data()) is None:
                return None
            return (
                self._train(assignment, model, data)
                if task.kind == "train"
                else self._evaluate(model.weights, data)
            )

    def check_data(self) -> None:
        self._usable_data()

    def _receive(self, task: Task, content: bytes) -> Model | None:
        if task.blob is not None:
            if task.base not in (None, self.holds()):
                return None
            base = self._model.weights if self._model is not None and task.base else None
            self._model = self._plans.shared(
                Model.of(decode_vector(content, self._plan.manifest.model, base))
            )
            if self._model.id != task.model and base is None:
                raise PocketfedError("the model does not match its id")
        if self._model is None or self._model.id != task.model:
            return None
        if self._keeper is not None:
            kept = KeptModel(plan=self._plan.ref, round=task.round - (task.kind == "train"))
            keep = self._keeper.keep_finished if task.kind == "finish" else self._keeper.keep
            keep(kept, self._model.weights, self._plan.blobs)
        return self._model

    def _train(self, assignment: Assignment, model: Model, data: Holdings) -> Result:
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
        if manifest.settings.privacy.is_on and not np.isfinite(update.delta).all():
            # Under privacy the coordinator sends no rejection, so only the device can say so.
            log.warning(
                "round %d: the update is not finite (NaN or infinity) and counts as nothing; "
                "check this device's data and the plan's learning rate",
                task.round,
            )
        if manifest.settings.privacy.secure_aggregation:
            return Result.carrying(self._sums.begin(update, task, self._plan, model))
        payload = encode_update(
            update, manifest, cohort=task.cohort or 1, client=self._device, round_number=task.round
        )
        blob = Blob.of(payload)
        if manifest.budget is not None:  # Its count and loss have no use, so they stay here.
            return Result(Answer(blob=blob.ref), blob)
        return Result(Answer(blob=blob.ref, examples=update.examples, loss=_finite(update.loss)), blob)

    def _evaluate(self, weights: Vector, data: Holdings) -> Result:
        held_back = data.held_back
        if not held_back:
            return Result(Answer())
        score = self._plan.runtime.evaluate(weights, held_back)
        return Result(Answer(examples=score.count, loss=_finite(score.loss), accuracy=score.accuracy))

    def _usable_data(self) -> Holdings | None:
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

    def _read_data(self) -> Holdings:
        manifest = self._plan.manifest
        data = self._data.holdings(manifest.schema, manifest.model)
        is_private = manifest.settings.privacy.is_on  # Then not even these counts leave the device.
        self.health = DataHealth() if is_private else DataHealth(data.omitted_rows, data.omitted_files)
        return data


def _finite(loss: float) -> float | None:
    return float(f"{loss:.7g}") if math.isfinite(loss) else None


@contextlib.contextmanager
def _blamed_on(problem: Problem, context: str) -> Iterator[None]:
    try:
        with explained(context, RuntimeError, ValueError, LookupError):  # From a graph that is amiss.
            yield
    except ResourceError:
        raise
    except PocketfedError as fault:
        raise DeviceError(problem, str(fault)) from fault

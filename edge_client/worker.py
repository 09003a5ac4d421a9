"""What a device does with its data. Only what `perform` returns ever leaves it."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from pocketfed.broker.protocol.messages import Answer, Problem
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.edge_client.assignment import Assignment, DeviceError, Result
from pocketfed.edge_client.plans import LoadedPlan, PlanCache
from pocketfed.models.codec import decode_vector, encode_vector
from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.inputs.local import Holdings, LocalData
from pocketfed.models.plan.local_update import local_update
from pocketfed.models.plan.manifest import BlobRef

log = logging.getLogger("pocketfed")


class LocalWorker:
    def __init__(
        self, *, device: str, data: Path, plans: PlanCache, may_train: Callable[[], bool] = lambda: True
    ) -> None:
        self._device, self._data, self._plans = device, LocalData(data), plans
        self._may_train = may_train
        self._complaint: str | None = None

    def may_train(self) -> bool:
        return self._may_train()

    def load_plan(self, manifest: BlobRef, fetched: Blob | None) -> BlobRef | None:
        with _blamed_on("plan", "cannot load the coordinator's plan"):
            plan = self._plans.load(manifest, fetched)
        if not isinstance(plan, LoadedPlan):
            return plan
        with _blamed_on("data", "the data does not fit the plan"):
            self._holdings = self._data.holdings(plan.manifest.schema, plan.manifest.model)
        self._plan = plan
        return None

    def perform(self, assignment: Assignment, content: bytes) -> Result:
        task = assignment.task
        with _blamed_on("training", f"cannot {task.kind} in round {task.round}"):
            weights = decode_vector(content, self._plan.manifest.model.size)
            try:
                rounds_done = task.round - (task.kind == "train")
                self._plans.keep_model(self._plan, task.blob, weights, rounds_done=rounds_done)
            except OSError as fault:
                if task.kind == "finish":
                    raise PocketfedError(f"cannot keep the final model: {fault}") from fault
                self._complain(f"cannot keep the model: {fault}")
            if task.kind == "finish":
                return Result(Answer())
            return self._train(assignment, weights) if task.kind == "train" else self._evaluate(weights)

    def _train(self, assignment: Assignment, weights: Vector) -> Result:
        manifest = self._plan.manifest
        update = local_update(
            self._plan.runtime,
            weights,
            self._current_holdings().train,
            manifest.settings.training,
            manifest.schema,
            client=self._device,
            round_number=assignment.task.round,
            on_progress=assignment.report,
        )
        blob = Blob.of(encode_vector(update.delta))
        return Result(Answer(blob=blob.ref, examples=update.examples, loss=_finite(update.loss)), blob)

    def _evaluate(self, weights: Vector) -> Result:
        held_back = self._current_holdings().held_back
        if not held_back:
            return Result(Answer())
        score = self._plan.runtime.evaluate(weights, held_back)
        return Result(Answer(examples=score.count, loss=_finite(score.loss), accuracy=score.accuracy))

    def _current_holdings(self) -> Holdings:
        """A log that is half written when a round comes must not take the device out of the fleet."""
        try:
            self._holdings = self._data.holdings(self._plan.manifest.schema, self._plan.manifest.model)
        except PocketfedError as fault:
            self._complain(f"{fault}; going on with the data as it was")
        return self._holdings

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            self._complaint = complaint
            log.warning("%s", complaint)


def _finite(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None


@contextlib.contextmanager
def _blamed_on(problem: Problem, context: str) -> Iterator[None]:
    try:
        with explained(context, RuntimeError, ValueError, MemoryError):  # LiteRT raises the first two.
            yield
    except PocketfedError as fault:
        raise DeviceError(problem, str(fault)) from fault

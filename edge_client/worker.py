"""What a device does with its data. Only what `perform` returns ever leaves it."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from pocketfed.broker.protocol.messages import Answer, Problem
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.edge_client.device import Assignment, DeviceError, Result
from pocketfed.edge_client.plans import LoadedPlan, PlanCache
from pocketfed.models.codec import decode_vector, encode_vector
from pocketfed.models.data.arrays import read_arrays
from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.plan.encoding import encode_examples
from pocketfed.models.plan.local_update import local_update
from pocketfed.models.plan.manifest import BlobRef


class LocalWorker:
    def __init__(self, *, device: str, data: Path, plans: PlanCache) -> None:
        self._device, self._path, self._plans = device, data, plans
        self._stored, _ = read_arrays(data)  # Now, so that a bad path is reported before anything is joined.

    def load_plan(self, manifest: BlobRef, fetched: Blob | None) -> BlobRef | None:
        with _blamed_on("plan", "cannot load the coordinator's plan"):
            plan = self._plans.load(manifest, fetched)
        if not isinstance(plan, LoadedPlan):
            return plan
        with _blamed_on("data", f"{self._path} does not fit the plan"):
            self._examples = encode_examples(self._stored, plan.manifest.model, pixels=plan.manifest.pixels)
        self._plan = plan
        return None

    def perform(self, assignment: Assignment, content: bytes) -> Result:
        task, manifest = assignment.task, self._plan.manifest
        if task.kind == "finish":
            return Result(Answer())
        with _blamed_on("training", f"cannot train in round {task.round}"):
            update = local_update(
                self._plan.runtime,
                decode_vector(content, manifest.model.size),
                self._examples,
                manifest.settings.training,
                client=self._device,
                round_number=task.round,
                on_progress=assignment.report,
            )
        blob = Blob.of(encode_vector(update.delta))
        loss = update.loss if math.isfinite(update.loss) else None
        return Result(Answer(blob=blob.ref, examples=update.examples, loss=loss), blob)


@contextlib.contextmanager
def _blamed_on(problem: Problem, context: str) -> Iterator[None]:
    try:
        with explained(context, RuntimeError, ValueError, MemoryError):  # LiteRT raises the first two.
            yield
    except PocketfedError as fault:
        raise DeviceError(problem, str(fault)) from fault

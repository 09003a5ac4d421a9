"""All that a run needs in order to go on as if it had never stopped. One file, so one atomic write."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import DivergedError, explained
from pocketfed.models.files import from_json, read_npz, to_json, to_npz
from pocketfed.models.plan.folder import Plan
from pocketfed.models.plan.manifest import Manifest
from pocketfed.models.plan.server_step import OptimizerState
from pocketfed.models.records import Whole
from pocketfed.models.rounds.outcome import Limits
from pocketfed.models.runs.metrics import RoundCost, RoundMetrics

_FORMAT: Literal[1] = 1
_SLOT = "optimizer."


@dataclass(frozen=True, kw_only=True)
class Progress:
    """`population` is how many clients the latest round chose among."""

    format: Literal[1] = _FORMAT
    limits: Limits
    population: Whole | None = None
    latest: RoundMetrics | None = None

    @classmethod
    def of(cls, limits: Limits, population: int, latest: RoundMetrics) -> "Progress":
        return cls(limits=limits, population=population if latest.epsilon is None else None, latest=latest)


def require_finite(weights: Vector, round_number: int) -> None:
    if not np.isfinite(weights).all():
        raise DivergedError(round_number, "the weights are no longer finite")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    weights: Vector
    optimizer: OptimizerState
    progress: Progress

    @classmethod
    def initial(cls, plan: Plan) -> "Checkpoint":
        manifest = plan.manifest
        optimizer = {slot.name: np.full(slot.size, slot.initial, np.float32) for slot in manifest.optimizer}
        return cls(
            manifest.model.flatten(plan.initial_weights), optimizer, Progress(limits=Limits(manifest.scale))
        )

    @property
    def rounds_done(self) -> int:
        return 0 if self.progress.latest is None else self.progress.latest.round

    def latest(self) -> RoundMetrics:
        assert self.progress.latest is not None, "no round has been done"
        return self.progress.latest

    def charged(self, cost: RoundCost) -> "Checkpoint":
        """With more bytes on the latest round's account: the last round also pays for the final download."""
        was = self.latest()
        if was.bytes_up is None or was.bytes_down is None:
            return self
        latest = replace(
            was, bytes_up=was.bytes_up + cost.bytes_up, bytes_down=was.bytes_down + cost.bytes_down
        )
        return replace(self, progress=replace(self.progress, latest=latest))

    def completes(self, manifest: Manifest) -> bool:
        training, budget = manifest.settings.training, manifest.budget
        if budget is not None and self.rounds_done >= budget.rounds:
            return True
        latest, target = self.progress.latest, training.target_accuracy
        accuracy = None if latest is None else latest.test_accuracy
        reached = target is not None and accuracy is not None and accuracy >= target
        return reached or self.rounds_done >= training.rounds

    def to_bytes(self) -> bytes:
        arrays = {"progress": np.frombuffer(to_json(self.progress), np.uint8), "weights": self.weights}
        return to_npz(named=arrays | {_SLOT + name: slot for name, slot in self.optimizer.items()})

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        arrays = read_npz(path)
        with explained(f"{path} is not a checkpoint", KeyError):
            progress = from_json(Progress, arrays.pop("progress").tobytes(), newest_format=_FORMAT)
            weights = arrays.pop("weights")
        return cls(weights, {name.removeprefix(_SLOT): slot for name, slot in arrays.items()}, progress)

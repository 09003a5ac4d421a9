"""All that a run needs in order to go on as if it had never stopped. One file, so one atomic write."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from pocketfed.core.arrays import Vector
from pocketfed.core.errors import explained
from pocketfed.core.files import from_json, read_npz, to_json, to_npz
from pocketfed.core.records import Whole, since
from pocketfed.federated.aggregator import AggregatorState, Outcome
from pocketfed.federated.evaluation import SERVER, BestRound, ClientScore, Evaluation, best_after
from pocketfed.federated.round_metrics import RoundCost, RoundMetrics
from pocketfed.runtime.litert import OptimizerState
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.plan import Plan

_FORMAT = 2
_SLOT = "optimizer."


@dataclass(frozen=True, kw_only=True)
class RunState:
    """A checkpoint's part that is not arrays. `population` is how many clients were last sampled from."""

    format: Literal[1, 2] = 1
    limits: AggregatorState
    population: Whole | None = None
    latest: RoundMetrics | None = None
    best: BestRound | None = since(2, None)
    rollbacks: Whole = since(2, 0)  # How many of the run's rollbacks training has followed.


def is_finished(manifest: Manifest, latest: RoundMetrics | None) -> bool:
    """Whether a run ends with the round `latest`: at its last round, its target, or the end of its budget."""
    if latest is None:
        return False
    training, budget = manifest.settings.training, manifest.budget
    last = training.rounds if budget is None else min(training.rounds, budget.rounds)
    return latest.round >= last or latest.is_on_target(training.targets)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A run after some round. `earlier_weights` are the best round's, where that is not the latest."""

    weights: Vector
    optimizer: OptimizerState
    progress: RunState
    earlier_weights: Vector | None = None

    @classmethod
    def initial(cls, plan: Plan) -> "Checkpoint":
        manifest = plan.manifest
        optimizer = manifest.initial_optimizer()
        return cls(
            manifest.model.flatten(plan.initial_weights),
            optimizer,
            RunState(limits=AggregatorState(manifest.scale)),
        )

    @property
    def rounds_done(self) -> int:
        return 0 if self.progress.latest is None else self.progress.latest.round

    def latest(self) -> RoundMetrics:
        assert self.progress.latest is not None, "no round has been done"
        return self.progress.latest

    @property
    def best_round(self) -> int:
        """The round whose model is delivered: the best by validation, or the latest if none was scored."""
        return self.rounds_done if self.progress.best is None else self.progress.best.round

    @property
    def best_weights(self) -> Vector:
        return self.weights if self.earlier_weights is None else self.earlier_weights

    def threshold_of(self, number: int) -> float | None:
        """An anomaly detector's threshold in round `number`, if that is the best or the latest."""
        best, latest = self.progress.best, self.progress.latest
        if best is not None and best.round == number and best.measured is not None:
            return best.measured.figures.get("threshold")
        return (latest.scores or {}).get("threshold") if latest and latest.round == number else None

    def after(
        self,
        weights: Vector,
        optimizer: OptimizerState,
        outcome: Outcome,
        metrics: RoundMetrics,
        evaluation: Evaluation,
    ) -> "Checkpoint":
        """The checkpoint one round later."""
        best = best_after(self.progress.best, metrics.round, evaluation)
        earlier = None if best is None or best.round == metrics.round else self.best_weights
        progress = replace(
            self.progress, limits=outcome.state, population=outcome.population, latest=metrics, best=best
        )
        return Checkpoint(weights, optimizer, progress, earlier)

    def charged(self, cost: RoundCost) -> "Checkpoint":
        """With more bytes on the latest round's account: the last round also pays for the final download."""
        was = self.latest()
        if was.bytes_up is None or was.bytes_down is None:
            return self
        latest = replace(
            was, bytes_up=was.bytes_up + cost.bytes_up, bytes_down=was.bytes_down + cost.bytes_down
        )
        return replace(self, progress=replace(self.progress, latest=latest))

    def is_finished(self, manifest: Manifest) -> bool:
        return is_finished(manifest, self.progress.latest)

    def to_bytes(self) -> bytes:
        arrays = {"progress": np.frombuffer(to_json(self.progress), np.uint8), "weights": self.weights}
        arrays |= {} if self.earlier_weights is None else {"best": self.earlier_weights}
        return to_npz(named=arrays | {_SLOT + name: slot for name, slot in self.optimizer.items()})

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        arrays = read_npz(path)
        with explained(f"{path} is not a checkpoint", KeyError):
            progress = from_json(RunState, arrays.pop("progress").tobytes(), newest_format=_FORMAT)
            weights, earlier = arrays.pop("weights"), arrays.pop("best", None)
        latest = progress.latest
        if progress.best is None and latest is not None and latest.test_loss is not None:
            # Format 1 kept only its latest model, and the whole fleet's score for it.
            score = ClientScore(SERVER, latest.test_loss, latest.test_accuracy, 1)
            progress = replace(progress, best=BestRound(latest.round, (score,)))
        optimizer = {name.removeprefix(_SLOT): slot for name, slot in arrays.items()}
        return cls(weights, optimizer, progress, earlier)

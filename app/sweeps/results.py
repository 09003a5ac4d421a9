"""How far trials and cells have come. Their run folders are the only record."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pocketfed.core.errors import explained
from pocketfed.core.files import read_json, to_json, write_atomically
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.federated.runs.folder import CHECKPOINT, Run
from pocketfed.federated.runs.writer import require_same_settings
from pocketfed.sweeps.curves import Curve, rounds_to_target
from pocketfed.sweeps.grid import RATE, Cell, Trial

DIVERGED = "diverged.json"
_FORMAT: Literal[1] = 1


@dataclass(frozen=True, kw_only=True)
class _Divergence:
    format: Literal[1] = _FORMAT
    reason: str


@dataclass(frozen=True, eq=False)
class Standing:
    """`diverged` says why the trial was abandoned. `is_stuck` if no stint can add a round to it."""

    trial: Trial
    metrics: tuple[RoundMetrics, ...] = ()
    diverged: str | None = None
    is_stuck: bool = False

    @property
    def rounds(self) -> int:
        return len(self.metrics)

    @cached_property
    def curve(self) -> Curve:
        return [(each.round, each.test_accuracy) for each in self.metrics if each.test_accuracy is not None]

    @cached_property
    def best_accuracy(self) -> float | None:
        return max((accuracy for _, accuracy in self.curve), default=None)

    @cached_property
    def best_loss(self) -> float | None:
        return min((each.test_loss for each in self.metrics if each.test_loss is not None), default=None)

    @cached_property
    def reached_in(self) -> int | None:
        return next((at for at, accuracy in self.curve if self.trial.training.is_on_target(accuracy)), None)

    @property
    def rank(self) -> tuple[float, float, float]:
        """Lower is better. A model without an accuracy is ranked by its loss."""
        loss = math.inf if self.best_loss is None else self.best_loss
        return self.reached_in or math.inf, -(self.best_accuracy or 0.0), loss


@dataclass(frozen=True, eq=False)
class CellResult:
    cell: Cell
    standings: tuple[Standing, ...]

    @property
    def best(self) -> Standing:
        """The trial that reached the target first, or else came nearest."""
        return min(self.standings, key=lambda standing: standing.rank)

    @property
    def last_round(self) -> int:
        """Once one rate has reached the target, later rounds of the others cannot change the result."""
        return self.best.reached_in or self.cell.training.rounds

    @property
    def unfinished(self) -> list[Standing]:
        last = self.last_round
        return [
            each
            for each in self.standings
            if each.diverged is None and not each.is_stuck and each.rounds < last
        ]

    @property
    def rounds_to_target(self) -> float | None:
        target = self.cell.training.target_accuracy
        return None if target is None else self.rounds_to(target)

    def rounds_to(self, accuracy: float) -> float | None:
        return rounds_to_target([each.curve for each in self.standings], accuracy)

    @property
    def best_rate_is_at_edge(self) -> bool:
        """Whether a rate outside the grid might have done better."""
        rates = {each.trial.training.learning_rate for each in self.standings}
        return RATE in self.best.trial.rates and self.best.trial.training.learning_rate in (
            min(rates),
            max(rates),
        )


def read_cell(cell: Cell) -> CellResult:
    return CellResult(cell, tuple(map(read_standing, cell.trials)))


def read_standing(trial: Trial) -> Standing:
    with explained(trial.path):
        has_begun, has_diverged = ((trial.path / name).exists() for name in (CHECKPOINT, DIVERGED))
    if not has_begun:
        return Standing(trial)
    run = Run(trial.path)
    rounds = min(run.checkpoint().rounds_done, trial.training.rounds)
    if rounds or has_diverged:
        require_same_settings(run, trial.experiment.settings)
    diverged = None
    if has_diverged and rounds < trial.training.rounds:
        diverged = read_json(_Divergence, trial.path / DIVERGED, newest_format=_FORMAT).reason
    return Standing(trial, tuple(run.metrics()[:rounds]), diverged)


def note_divergence(trial: Trial, reason: str) -> None:
    with explained(f"cannot write to {trial.path}"):
        write_atomically(trial.path / DIVERGED, to_json(_Divergence(reason=reason)))

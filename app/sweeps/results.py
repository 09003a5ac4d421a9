"""Reads how far a sweep's trials and cells have come. Their run folders are the only record."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pocketfed.core.errors import explained
from pocketfed.core.files import read_json, to_json, write_atomically
from pocketfed.federated.checkpoint import is_finished
from pocketfed.federated.metrics import merit
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.federated.runs.folder import CHECKPOINT, Run
from pocketfed.federated.runs.writer import require_same_settings
from pocketfed.sweeps.grid import RATE, Cell, Trial

Curve = list[tuple[int, float]]  # Test accuracy at each round that was evaluated, in order.
DIVERGED = "diverged.json"
_FORMAT: Literal[1] = 1


def best_so_far(curves: Iterable[Curve]) -> Curve:
    """Returns, for each round, the best accuracy that any of the curves has had up to then."""
    best: dict[int, float] = {}
    highest = 0.0
    for number, accuracy in sorted(point for curve in curves for point in curve):
        best[number] = highest = max(highest, accuracy)
    return list(best.items())


def rounds_to_target(curves: Iterable[Curve], target: float) -> float | None:
    """Returns the round where `best_so_far` crosses the target, with straight lines between its points.

    Nothing is known from before the first evaluation, so a target that is met there counts as met then.
    """
    before: tuple[int, float] | None = None
    for number, accuracy in best_so_far(curves):
        if accuracy >= target:
            if before is None:
                return float(number)
            return before[0] + (number - before[0]) * (target - before[1]) / (accuracy - before[1])
        before = number, accuracy
    return None


@dataclass(frozen=True, kw_only=True)
class _Divergence:
    format: Literal[1] = _FORMAT
    reason: str


@dataclass(frozen=True, eq=False)
class TrialResult:
    """A trial's rounds so far. `diverged` says why it was abandoned, if it was."""

    trial: Trial
    metrics: tuple[RoundMetrics, ...] = ()
    diverged: str | None = None
    is_finished: bool = False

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
    def criterion(self) -> str | None:
        """The score that ranks it, where that is neither accuracy nor loss: as with a rare class."""
        headline = next((each.headline for each in reversed(self.metrics) if each.headline), ("loss",))
        name = next(iter(self.trial.training.targets), headline[-1])
        return None if name in ("accuracy", "loss", "r2") else name

    @cached_property
    def best_score(self) -> float | None:
        """The best value of its `criterion`."""
        name = self.criterion or ""
        values = (each.figures[name] for each in self.metrics if name in each.figures)
        return max(values, key=lambda value: merit(name, value), default=None)

    @cached_property
    def reached_in(self) -> int | None:
        targets = self.trial.training.targets
        return next((each.round for each in self.metrics if each.is_on_target(targets)), None)

    @property
    def rank(self) -> tuple[float, float, float]:
        """A sort key that puts the best trial first. A model without an accuracy is ranked by its loss."""
        loss = math.inf if self.best_loss is None else self.best_loss
        if self.criterion is not None:
            score = -math.inf if self.best_score is None else merit(self.criterion, self.best_score)
            return self.reached_in or math.inf, -score, loss
        return self.reached_in or math.inf, -(self.best_accuracy or 0.0), loss


@dataclass(frozen=True, eq=False)
class CellResult:
    """The results of a cell's trials, compared as McMahan et al. (2017) compare learning rates."""

    cell: Cell
    trial_results: tuple[TrialResult, ...]

    @property
    def best(self) -> TrialResult:
        """The trial that reached the target first, or else came nearest."""
        return min(self.trial_results, key=lambda each: each.rank)

    @property
    def last_round(self) -> int:
        """The last round worth running: once one rate has reached the target, the others cannot beat it."""
        return self.best.reached_in or self.cell.training.rounds

    @property
    def unfinished(self) -> list[TrialResult]:
        last = self.last_round
        return [
            each
            for each in self.trial_results
            if each.diverged is None and not each.is_finished and each.rounds < last
        ]

    @property
    def rounds_to_target(self) -> float | None:
        """Interpolated between rounds for an accuracy alone, as the paper does."""
        targets = self.cell.training.targets
        if targets.keys() != {"accuracy"} or self.best.reached_in is None:
            return self.best.reached_in
        return self.rounds_to(targets["accuracy"])

    def rounds_to(self, accuracy: float) -> float | None:
        return rounds_to_target([each.curve for each in self.trial_results], accuracy)

    @property
    def best_rate_is_at_edge(self) -> bool:
        """Whether a rate outside the grid might have done better."""
        rates = {each.trial.training.rate_in(1) for each in self.trial_results}
        best = self.best.trial
        return RATE in best.rates and best.training.rate_in(1) in (min(rates), max(rates))


def read_cell(cell: Cell) -> CellResult:
    return CellResult(cell, tuple(map(read_trial, cell.trials)))


def read_trial(trial: Trial) -> TrialResult:
    with explained(trial.path):
        has_begun, has_diverged = ((trial.path / name).exists() for name in (CHECKPOINT, DIVERGED))
    if not has_begun:
        return TrialResult(trial)
    run = Run(trial.path)
    rounds = min(run.checkpoint().rounds_done, trial.training.rounds)
    if rounds or has_diverged:
        require_same_settings(run, trial.experiment.settings)
    diverged = None
    if has_diverged and rounds < trial.training.rounds:
        diverged = read_json(_Divergence, trial.path / DIVERGED, newest_format=_FORMAT).reason
    metrics = tuple(run.metrics()[:rounds])
    # The grid may ask for more rounds than the run was started with.
    manifest = replace(run.manifest(), settings=trial.experiment.settings)
    return TrialResult(
        trial, metrics, diverged, 0 < rounds == len(metrics) and is_finished(manifest, metrics[-1])
    )


def note_divergence(trial: Trial, reason: str) -> None:
    with explained(f"cannot write to {trial.path}"):
        write_atomically(trial.path / DIVERGED, to_json(_Divergence(reason=reason)))

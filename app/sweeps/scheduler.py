"""Deciding what to run next.

A cell's rates advance together in stages, the leader first. So a poor rate is rarely taken far past the round
at which a good one reaches the target, and the result is that of running every rate to the end.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from pocketfed.federated.round_metrics import Observer
from pocketfed.sweeps.grid import Cell, Trial
from pocketfed.sweeps.results import CellResult, Standing, read_standing
from pocketfed.sweeps.segments import Stint, Workers

_FIRST_STAGE_EPOCHS = 25
_STAGE_GROWTH = 1.5  # Less would waste fewer rounds, but each stint compiles its model again.


class SweepObserver(Observer):
    """Of `Observer`'s methods, only `round_done` is called, and only for rounds on this machine."""

    def stint_started(self, trial: Trial, rounds_done: int, until: int) -> None:
        """A trial is about to go on from `rounds_done`."""

    def cell_done(self, result: CellResult) -> None:
        """Nothing more needs to be run for this cell."""


def race(results: Sequence[CellResult], workers: Workers, observer: SweepObserver) -> list[CellResult]:
    """Run every cell to its end, from where `results` say that it stands."""
    _check_origins(results, workers)
    latest = {result.cell: result for result in results}
    open_cells = dict.fromkeys(result.cell for result in results if result.unfinished)
    running: dict[Trial, Cell] = {}
    while open_cells:
        ready = (each for cell in open_cells for each in next_stints(latest[cell], running))
        for cell, stint, done in list(itertools.islice(ready, max(0, workers.capacity() - len(running)))):
            observer.stint_started(stint.trial, done, stint.until)
            workers.start(stint)
            running[stint.trial] = cell
        trial = workers.wait().trial
        cell = running.pop(trial)
        standings = (_after_stint(old) if old.trial is trial else old for old in latest[cell].standings)
        latest[cell] = CellResult(cell, tuple(standings))
        if not latest[cell].unfinished and cell not in running.values():
            del open_cells[cell]
            observer.cell_done(latest[cell])
    return list(latest.values())


def next_stints(result: CellResult, running: Collection[Trial]) -> Iterator[tuple[Cell, Stint, int]]:
    """What a cell can run now, the most promising first, each with the rounds that it has behind it."""
    unfinished, until, training = result.unfinished, result.last_round, result.cell.training
    if len(unfinished) > 1 and training.target_accuracy is not None and result.best.reached_in is None:
        stage = max(2, _FIRST_STAGE_EPOCHS // training.epochs, training.evaluate_every)
        while stage <= min(each.rounds for each in unfinished):
            stage = math.ceil(stage * _STAGE_GROWTH)
        until = min(until, stage)
    for standing in sorted(unfinished, key=lambda each: each.rank):
        if standing.rounds < until and standing.trial not in running:
            yield result.cell, Stint(standing.trial, until), standing.rounds


def _after_stint(before: Standing) -> Standing:
    """A stint that adds no round would add none the next time either."""
    after = read_standing(before.trial)
    return dataclasses.replace(after, is_stuck=after.rounds <= before.rounds)


def _check_origins(results: Sequence[CellResult], workers: Workers) -> None:
    """Finished runs are not opened again, so ask one for each model and data whether those have changed."""
    witnesses = {}
    for result in results:
        for standing in result.standings:
            if standing.rounds:
                settings = standing.trial.experiment.settings
                witnesses[settings.model, settings.data, settings.training.seed] = standing.trial
    for trial in witnesses.values():
        workers.start(Stint(trial, 0))
        workers.wait()

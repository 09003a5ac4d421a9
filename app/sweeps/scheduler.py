"""Runs a sweep in segments, each some consecutive rounds of one trial, and decides which comes next.

A cell's learning rates advance together in stages, the best so far first. So a poor rate is rarely taken far
past the round where a good one reaches the target, and the result is that of running every rate to the end.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from pocketfed.core.errors import DivergedError
from pocketfed.federated.round_metrics import Observer, RoundMetrics
from pocketfed.federated.runs.folder import CHECKPOINT
from pocketfed.runtime.manifest import Manifest
from pocketfed.sweeps.grid import Cell, Trial
from pocketfed.sweeps.results import CellResult, note_divergence, read_trial

_FIRST_STAGE_EPOCHS = 25
_STAGE_GROWTH = 1.5  # Less would waste fewer rounds, but each segment compiles its model again.


Simulate = Callable[..., object]  # The function `pocketfed.simulate`.


@dataclass(frozen=True, eq=False)
class Segment:
    """A job to run `trial` up to round `until`. At 0, it only checks that the folder has this experiment."""

    trial: Trial
    until: int


class Workers(Protocol):
    """Where segments run: in this process or on a cluster."""

    def capacity(self) -> int:
        """Returns how many segments can run at once."""

    def start(self, segment: Segment) -> None: ...

    def wait(self) -> Segment:
        """Returns the next segment to end, which may be early. Its rounds are in its trial's folder."""


class ThisProcess:
    """Runs one segment at a time, its clients spread over the cores. TFF is imported only once."""

    def __init__(self, simulate: Simulate, observer: Observer, *, threads: int | None) -> None:
        self._simulate, self._observer, self._threads = simulate, observer, threads
        self._waiting: list[Segment] = []

    def capacity(self) -> int:
        return 1

    def start(self, segment: Segment) -> None:
        self._waiting.append(segment)

    def wait(self) -> Segment:
        segment = self._waiting.pop()
        run_segment(self._simulate, segment, self._observer.round_done, threads=self._threads)
        return segment


class Pause(Exception):
    """Ends a segment. Lowering `training.rounds` instead would charge the run for its final download."""


def run_segment(
    simulate: Simulate, segment: Segment, on_round: Callable[[RoundMetrics], None], *, threads: int | None
) -> None:
    trial = segment.trial
    try:
        observer = _Until(segment.until, on_round)
        simulate(trial.experiment, trial.path, follow_up=False, threads=threads, observer=observer)
    except Pause:
        pass
    except DivergedError as fault:
        if not (trial.path / CHECKPOINT).exists():
            raise
        note_divergence(trial, str(fault))


class _Until(Observer):
    def __init__(self, last: int, on_round: Callable[[RoundMetrics], None]) -> None:
        self._last, self._on_round = last, on_round

    def begin(self, manifest: Manifest, rounds_done: int) -> None:
        if rounds_done >= self._last:
            raise Pause

    def round_done(self, metrics: RoundMetrics) -> None:
        self._on_round(metrics)
        if metrics.round >= self._last:
            raise Pause


class SweepObserver(Observer):
    """Follows a sweep. Of `Observer`'s methods only `round_done` is called, for rounds on this machine."""

    def stint_started(self, trial: Trial, rounds_done: int, until: int) -> None:
        """Called when a segment starts: `trial` goes on from `rounds_done`, to round `until` at most."""

    def cell_done(self, result: CellResult) -> None:
        """Called when nothing more needs to be run for a cell."""


def run_to_end(results: Sequence[CellResult], workers: Workers, observer: SweepObserver) -> list[CellResult]:
    """Runs every cell to its end, from the rounds that `results` already have."""
    _check_origins(results, workers)
    latest = {result.cell: result for result in results}
    open_cells = dict.fromkeys(result.cell for result in results if result.unfinished)
    running: dict[Trial, Cell] = {}
    while open_cells:
        ready = (each for cell in open_cells for each in next_segments(latest[cell], running))
        for cell, segment, done in list(itertools.islice(ready, max(0, workers.capacity() - len(running)))):
            observer.stint_started(segment.trial, done, segment.until)
            workers.start(segment)
            running[segment.trial] = cell
        trial = workers.wait().trial
        cell = running.pop(trial)
        trial_results = (
            read_trial(trial) if old.trial is trial else old for old in latest[cell].trial_results
        )
        latest[cell] = CellResult(cell, tuple(trial_results))
        if not latest[cell].unfinished and cell not in running.values():
            del open_cells[cell]
            observer.cell_done(latest[cell])
    return list(latest.values())


def next_segments(result: CellResult, running: Collection[Trial]) -> Iterator[tuple[Cell, Segment, int]]:
    """Yields the segments that a cell can run now, the most promising first, each with its rounds so far."""
    unfinished, until, training = result.unfinished, result.last_round, result.cell.training
    if len(unfinished) > 1 and training.targets and result.best.reached_in is None:
        stage = max(2, _FIRST_STAGE_EPOCHS // training.epochs, training.evaluate_every)
        while stage <= min(each.rounds for each in unfinished):
            stage = math.ceil(stage * _STAGE_GROWTH)
        until = min(until, stage)
    for trial_result in sorted(unfinished, key=lambda each: each.rank):
        if trial_result.rounds < until and trial_result.trial not in running:
            yield result.cell, Segment(trial_result.trial, until), trial_result.rounds


def _check_origins(results: Sequence[CellResult], workers: Workers) -> None:
    """Refuses a changed model or data, which finished trials would not notice, by reopening a run of each."""
    examples = {}
    for result in results:
        for trial_result in result.trial_results:
            if trial_result.rounds:
                settings = trial_result.trial.experiment.settings
                examples[settings.model, settings.data, settings.training.seed] = trial_result.trial
    for trial in examples.values():
        workers.start(Segment(trial, 0))
        workers.wait()

"""The scheduler, on made-up learning curves."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed import Experiment, RoundMetrics
from pocketfed.core.settings import ModelSettings, Settings
from pocketfed.sweeps import scheduler, summary
from pocketfed.sweeps.grid import RATE, SEED, cells_of
from pocketfed.sweeps.results import CellResult, TrialResult, rounds_to_target

ROUNDS, TARGET = 120, 0.9
BASE = Experiment(Settings(model=ModelSettings(name="2nn"))).changed(
    {"training.rounds": ROUNDS, "training.target_accuracy": TARGET}
)
UNMEASURED = {
    "clients": 1,
    "train_loss": None,
    "test_loss": None,
    "bytes_up": 0,
    "bytes_down": 0,
    "seconds": 0,
}


class Playback:
    """Workers that end in any order, and sometimes early. A short curve is a run that diverges."""

    def __init__(self, curves, slots=1, seed=None):
        self.curves, self.slots, self.running = curves, slots, []
        self.random = None if seed is None else np.random.default_rng(seed)
        self.done, self.diverged = dict.fromkeys(curves, 0), set()

    def capacity(self):
        return self.slots

    def start(self, segment):
        assert len(self.running) < self.slots
        assert segment.trial not in [other.trial for other in self.running]
        self.running.append(segment)

    def wait(self):
        segment = self.running.pop(self.random.integers(len(self.running)) if self.random else 0)
        trial, curve = segment.trial, self.curves[segment.trial]
        until = (
            min(segment.until, self.done[trial] + self.random.integers(1, 200))
            if self.random
            else segment.until
        )
        while self.done[trial] < until and max(curve[: self.done[trial]], default=0) < TARGET:
            if self.done[trial] == len(curve):
                self.diverged.add(trial)
                break
            self.done[trial] += 1
        return segment

    def trial_result(self, trial):
        scores = enumerate(self.curves[trial][: self.done[trial]], 1)
        metrics = tuple(RoundMetrics(round=at, test_accuracy=score, **UNMEASURED) for at, score in scores)
        return TrialResult(trial, metrics, "diverged" if trial in self.diverged else None)

    def run(self, cells):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scheduler, "read_trial", self.trial_result)
            results = [CellResult(cell, tuple(map(self.trial_result, cell.trials))) for cell in cells]
            return scheduler.run_to_end(results, self, scheduler.SweepObserver())


def line(reaches_in):
    return [min(1.0, TARGET * number / reaches_in) for number in range(1, ROUNDS + 1)]


@given(st.integers(0, 10**6), st.integers(1, 7))
def test_the_result_is_that_of_running_every_rate_to_the_end(seed, slots):
    random = np.random.default_rng(seed)
    cells = cells_of(BASE, {SEED: [0, 1], RATE: [0.1, 0.2, 0.3]}, Path())
    curves = {
        trial: (np.array(line(random.uniform(2, 200))) * random.uniform(0.8, 1, ROUNDS)).tolist()[
            : random.integers(2 * ROUNDS)
        ]
        for cell in cells
        for trial in cell.trials
    }
    workers = Playback(curves, slots, seed)
    for result in workers.run(cells):
        whole = [list(enumerate(curves[trial], 1)) for trial in result.cell.trials]
        assert result.rounds_to_target == rounds_to_target(whole, TARGET)
        assert not result.unfinished
    assert not workers.running


def test_slower_rates_stop_where_the_fastest_reached_the_target():
    (cell,) = cells_of(BASE, {RATE: [0.1, 0.2, 0.3]}, Path())
    workers = Playback(dict(zip(cell.trials, map(line, (500, 39.5, 100)), strict=True)))
    (result,) = workers.run([cell])
    assert list(workers.done.values()) == [40, 40, 40]
    assert result.best.trial.rates == {RATE: 0.2}
    assert not result.best_rate_is_at_edge


def test_seeds_share_a_row_with_their_median_and_range():
    cells = cells_of(BASE, {SEED: [0, 1, 2], RATE: [0.1]}, Path())
    curves = {cell.trials[0]: line(at) for cell, at in zip(cells, (30.5, 10.5, 1000), strict=True)}
    heading, row = summary.table(Playback(curves).run(cells))
    assert dict(zip(heading, row, strict=True))["rounds to target"] == "30.5 (10.5 to >120)"

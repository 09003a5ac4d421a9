from pathlib import Path

from pocketfed.sweeps.grid import RATE, SEED, cells_of
from pocketfed.sweeps.summary import winner
from tests.app.sweeps.test_scheduler import BASE, Playback, line


def swept(grid, reaches_in):
    cells = cells_of(BASE, grid, Path("grid"))
    trials = [trial for cell in cells for trial in cell.trials]
    curves = {trial: line(reaches_in(trial.training)) for trial in trials}
    return Playback(curves).run(cells)


def test_the_winner_has_the_best_median_not_the_luckiest_seed():
    rounds = {1: [5, 60, 70], 5: [30, 20, 40]}
    grid = {"training.epochs": [1, 5], SEED: [0, 1, 2], RATE: [0.1, 0.2]}
    results = swept(grid, lambda each: rounds[each.epochs][each.seed] * 0.2 / each.learning_rate)
    (path,) = (each.best.trial.path for each in results if round(each.rounds_to_target) == 20)
    assert winner(results) == f"Best: training.epochs=5, training.learning_rate=0.2, in {path}"


def test_rows_with_different_targets_have_no_winner():
    assert winner(swept({"training.target_accuracy": [0.5, 0.9]}, lambda _: 10)) is None

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed import Experiment, PocketfedError
from pocketfed.core.settings import ModelSettings, Settings
from pocketfed.sweeps.grid import RATE, cells_of

BASE = Experiment(Settings(model=ModelSettings(name="2nn")))
OUT = Path("out")


def paths(grid, experiment=BASE):
    return [trial.path for cell in cells_of(experiment, grid, OUT) for trial in cell.trials]


def test_rates_share_a_cell_and_all_else_has_its_own():
    grid = {RATE: [0.1, 1], "training.batch_size": [10, "full"], "server.learning_rate": [0.5, 1.0]}
    cells = cells_of(BASE, grid, OUT)
    assert [cell.training.batch_size for cell in cells] == [10, "full"]
    settings = [trial.experiment.settings for trial in cells[1].trials]
    rates = [(each.training.learning_rate, each.server.learning_rate) for each in settings]
    assert rates == [(0.1, 0.5), (0.1, 1), (1, 0.5), (1, 1)]


def test_folders_do_not_depend_on_how_the_grid_is_written():
    first = paths({RATE: [1, 0.1, 1.0], "training.epochs": range(1, 3)})
    assert first[0] == OUT / "epochs=1,learning_rate=1"
    assert sorted(first) == sorted(paths({"training.epochs": np.array([2, 1]), RATE: np.array([0.1, 1])}))


@given(st.sets(st.text(min_size=1) | st.text("./a", min_size=190, max_size=300), min_size=1, max_size=4))
def test_any_text_gets_a_folder_of_its_own_inside_the_sweep(labels):
    found = paths({"data.label": labels}, BASE.changed({"data.path": "rows.csv"}))
    assert len(set(found)) == len(labels)
    assert all(path.parent == OUT and len(path.name.encode()) < 255 for path in found)


def test_texts_that_look_like_one_number_stay_apart():
    assert len(set(paths({"data.label": ["v1", "v1.0"]}, BASE.changed({"data.path": "rows.csv"})))) == 2


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({}, "at least one setting"),
        ({RATE: []}, "has no values"),
        ({RATE: 0.1}, "needs a list"),
        ({RATE: [0.1, -1]}, "must be above 0"),
        ({"training.epoch": [1]}, "did you mean 'epochs'"),
        ({"training.seed": range(10**12)}, "at most 10,000"),
    ],
)
def test_a_bad_grid_is_refused(grid, cause):
    with pytest.raises(PocketfedError, match=cause):
        cells_of(BASE, grid, OUT)

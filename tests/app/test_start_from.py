"""`model.start_from`: a new run begins with an earlier one's weights and its input encoding."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import pocketfed

STORED = Path(__file__).parents[1] / "stored" / "format-1"
HEADER, *ROWS = (line.split(",") for line in (STORED / "data.csv").read_text().splitlines())


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "stored"))


def continued(folder, header, rows, **changes):
    (folder / "new.csv").write_text("".join(",".join(row) + "\n" for row in [header, *rows]))
    values = {"data.path": "new.csv", "model.start_from": "simulation", "training.rounds": 1}
    return pocketfed.read_experiment(folder, values | {k.replace("__", "."): v for k, v in changes.items()})


def test_it_predicts_as_the_earlier_run_did_whatever_the_new_sample_looks_like(folder):
    # Other means, a category fewer, the columns in another order and case, and the classes too.
    rows = [row[::-1] for row in ROWS if float(row[1]) > 0.8 and row[2] != "blue"]
    header = [name.upper() for name in HEADER[::-1]]
    changes = {"training__learning_rate": 1e-12, "data__classes": ["small", "large"]}
    run = pocketfed.simulate(continued(folder, header, rows, **changes), folder / "next")
    before, after = (
        pocketfed.predict(folder / "data.csv", model=m) for m in (folder / "simulation", run.path)
    )
    assert [each.label for each in after] == [each.label for each in before]
    np.testing.assert_allclose([p.confidence for p in after], [p.confidence for p in before], atol=1e-5)
    assert run.metrics()[0].train_loss < np.log(2)  # Its labels were given the earlier positions too.
    assert run.manifest().settings.model.start_from is None  # Devices learn no folder's name.


@pytest.mark.parametrize(
    ("header", "rows", "changes", "cause"),
    [
        ([*HEADER, "height"], [[*row, "1.5"] for row in ROWS], {}, "no input for 'height'"),
        (["site", "breadth", *HEADER[2:]], ROWS, {}, "reads 'width', which this data lacks"),
        (HEADER, [*ROWS, ["a", "9", "red", "huge"]], {}, "no output for the classes 'huge'"),
        (HEADER, [[*row[:2], "3.5", row[3]] for row in ROWS], {}, "'colour' holds categories there"),
        (HEADER, ROWS, {"data__bins": 8}, "data.bins is None there, and 8 here"),
        (HEADER, ROWS, {"model__start_from": "nowhere"}, "model.start_from: .*nowhere"),
    ],
)
def test_data_that_the_earlier_model_cannot_read_is_refused(folder, header, rows, changes, cause):
    with pytest.raises(pocketfed.PocketfedError, match=cause):
        pocketfed.split(continued(folder, header, rows, **changes), folder / "split")


def test_a_model_with_other_layers_is_refused(folder):
    (folder / "other.py").write_text(
        "import keras\ndef build():\n    return keras.Sequential([keras.Input([4]), keras.layers.Dense(2)])\n"
    )
    with pytest.raises(pocketfed.PocketfedError, match="other layers than the one in"):
        pocketfed.export(continued(folder, HEADER, ROWS, model__file="other.py"), folder / "again")

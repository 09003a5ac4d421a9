"""What `init` writes trains unedited, and `predict` and `package` then answer in the data's own terms."""

import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from pocketfed import PocketfedError, read_experiment, simulate
from pocketfed.cli.main import main
from pocketfed.commands.init import init
from pocketfed.commands.package import package
from pocketfed.commands.predict import Predictor, predict
from tests.support.data import COLOURS, readings, write_photos

EXAMPLES = Path(__file__).parents[2] / "examples"


def train(folder, rounds=None, **options):
    experiment = read_experiment(init(folder / "start", **options).experiment)
    changes = {} if rounds is None else {"training.rounds": rounds}
    return simulate(experiment.changed(changes), folder / "run", threads=1)


def test_a_quantity_is_predicted_in_its_own_units(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(readings(200))
    run = train(tmp_path, 25, data=tmp_path / "a.csv", label="power", client="user")
    (tmp_path / "new.csv").write_text(readings(30, seed=1))
    rows = list(csv.DictReader(readings(30, seed=1).splitlines()))
    truth = np.array([float(row.pop("power")) for row in rows])
    found = predict(tmp_path / "new.csv", model=run.path)
    values = [each.label for each in found]
    assert np.abs(values - truth).mean() < truth.std() / 4
    assert [each.row for each in found] == list(range(2, 32))
    assert [each.label for each in predict(rows, model=run.path)] == values
    with pytest.raises(PocketfedError, match="give each as a dict"):
        predict([[1, 2, 3]], model=run.path)

    (tmp_path / "empty.csv").write_text(readings(0))
    with pytest.raises(PocketfedError, match="nothing to predict from"):
        predict(tmp_path / "empty.csv", model=run.path)

    names = [path.name for path in package(run.path, tmp_path / "app")]
    assert names == ["model.keras", "model.tflite", "schema.json"]
    capsys.readouterr()
    runpy.run_path(str(EXAMPLES / "activity" / "classify.py"))["main"](tmp_path / "app", tmp_path / "new.csv")
    np.testing.assert_allclose(np.float64(capsys.readouterr().out.split()), values, rtol=1e-5)
    with pytest.raises(PocketfedError, match="already exists"):
        package(run.path, tmp_path / "app")


def test_arrays_with_named_classes(tmp_path, capsys):
    random = np.random.default_rng(0)
    y = random.integers(2, size=80)
    x = random.normal(500, 20, (80, 16, 2)) + 40 * y[:, None, None]
    names = np.array(["=low()", "high"])[y]
    np.savez(tmp_path / "a.npz", x=x, y=names)
    run = train(tmp_path, 8, data=tmp_path / "a.npz")
    assert [each.label for each in predict(x, model=run.path)] == names.tolist()
    with pytest.raises(PocketfedError, match="has 3 values, not 2"):
        predict(np.ones((1, 16, 3)), model=run.path)

    np.savez(tmp_path / "new.npz", x=x[y == 0][:1])
    assert main(["predict", str(run.path), "--data", str(tmp_path / "new.npz")]) == 0
    assert capsys.readouterr().out.splitlines()[1].split(",")[1:3] == ["0", "'=low()"]
    assert main(["package", str(run.path), "--out", str(tmp_path / "app"), "--quantize"]) == 0
    assert (tmp_path / "app" / "labels.txt").read_text() == "=low()\nhigh\n"
    channels = json.loads((tmp_path / "app" / "schema.json").read_text())["channels"]
    assert [channel["mean"] for channel in channels] == pytest.approx([x.mean()] * 2, rel=0.01)


def test_photos(tmp_path):
    run = train(tmp_path, 4, data=write_photos(tmp_path / "photos", 12), backbone="none")
    new = write_photos(tmp_path / "new", 1, seed=1)
    model = Predictor(run.path)
    assert [each.label for each in model(new)] == list(COLOURS)
    (answer,) = model([new / "red" / "0.png"])
    assert (answer.label, answer.confidence) == ("red", answer.outputs.max())


@pytest.mark.long
def test_text(tmp_path):
    (tmp_path / "a.txt").write_text("abcabcabcabc\n" * 40)
    run = train(tmp_path, 6, data=tmp_path / "a.txt")
    assert [each.label for each in predict(["a", "abcab"], model=run.path)] == ["b", "c"]


def test_a_device_that_has_no_model_says_so(tmp_path):
    with pytest.raises(PocketfedError, match="holds no model"):
        predict(tmp_path, fleet="never joined")


@pytest.mark.long
@pytest.mark.parametrize(
    ("table", "label", "client", "target"),
    [
        ("wisdm/wisdm.csv", "class", "user", 0.85),
        ("penguins/penguins.csv", "species", None, 0.95),
    ],
)
def test_real_tables_train_well_unedited(shared_data, tmp_path, table, label, client, target):
    run = train(tmp_path, data=shared_data / table, label=label, client=client)
    assert run.metrics()[-1].test_accuracy > target

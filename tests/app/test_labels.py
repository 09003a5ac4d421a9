"""Labels keep their meaning from the sample to devices and predictions."""

import json

import numpy as np
import pytest

from pocketfed import Run, predict
from pocketfed.cli.main import main
from pocketfed.core.files import to_json
from pocketfed.inputs.federation import write_split
from pocketfed.inputs.formats.labels import in_label_units, targets
from pocketfed.inputs.local import LocalData
from tests.support.data import assert_same, load, spec_for, write_photos

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 2))
Y = X * [5000, 0.01] + [100_000, 0.5]


def simulated(folder, **arrays):
    np.savez(folder / "a.npz", **arrays)
    assert main(["init", str(folder), "--data", str(folder / "a.npz")]) == 0
    options = ["--out", str(folder / "run"), "--set", "training.rounds=15", "--threads", "1"]
    assert main(["simulate", str(folder), *options]) == 0
    return folder / "run"


def test_a_small_output_is_learnt_beside_a_large_one(tmp_path):
    run = simulated(tmp_path, x=X, y=Y)
    found = np.array([each.label for each in predict(X, model=run)])
    assert (1 - ((found - Y) ** 2).mean(axis=0) / Y.var(axis=0)).min() > 0.9
    assert Run(run).manifest().format == 2
    assert main(["package", str(run), "--out", str(tmp_path / "app")]) == 0
    description = json.loads((tmp_path / "app" / "schema.json").read_bytes())
    assert (description["format"], description["target"]) == (2, None)
    assert [each["scale"] for each in description["targets"]] == pytest.approx(Y.std(axis=0), rel=0.1)


@pytest.mark.parametrize(
    ("y", "settings", "scalings"),
    [
        (Y, {"scaling": "standard", "task": "regression"}, 2),
        (np.stack([Y, Y * 3, -Y], axis=1), {"scaling": "standard", "task": "regression"}, 6),
        (Y, {"task": "regression"}, 2),
        (Y, {}, 2),
        (Y, {"scaling": "none", "task": "regression"}, 0),
        (X, {"task": "regression"}, 0),
        (Y / Y.max(), {}, 0),
    ],
    ids=range(7),
)
def test_outputs_are_scaled_one_by_one_when_asked_or_needed(tmp_path, y, settings, scalings):
    np.savez(tmp_path / "a.npz", x=X, y=y)
    schema = load(path=tmp_path / "a.npz", clients=2, holdout=0, **settings).schema
    assert len(schema.targets) == scalings
    expected = (y - y.mean(axis=0)) / y.std(axis=0) if scalings else y
    np.testing.assert_allclose(targets(y, schema), expected, atol=1e-9)
    np.testing.assert_allclose(in_label_units(expected, schema), y)


@pytest.mark.parametrize("y", [Y[:, 0], Y[:, :1], np.array(["cat", "Dog"] * 150)], ids=range(3))
def test_other_plans_need_nothing_new(tmp_path, y):
    np.savez(tmp_path / "a.npz", x=X, y=y)
    task = "regression" if y.dtype.kind == "f" else None
    schema = load(path=tmp_path / "a.npz", clients=2, scaling="standard", task=task).schema
    assert not json.loads(to_json(schema)).keys() & {"targets", "exact_labels"}


def test_names_in_arrays_that_differ_only_in_case_stay_apart(tmp_path):
    y = np.array(["A", "a", "b"])[np.digitize(X[:, 0], [-0.5, 0.5])]
    run = simulated(tmp_path, x=X, y=y, client=["P", "p"] * 150)
    assert np.mean([each.label for each in predict(X, model=run)] == y) > 0.9
    manifest = Run(run).manifest()
    assert (manifest.format, sorted(Run(run).metrics()[0].cohort)) == (2, ["P", "p"])
    np.savez(tmp_path / "device.npz", x=X[:40], y=["a"] * 40)
    train = LocalData(tmp_path / "device.npz").load(manifest.schema, manifest.model).train
    assert {manifest.schema.label_names[label] for label in train.y} == {"a"}


def test_class_folders_side_by_side_stay_apart_and_two_peoples_spellings_do_not(tmp_path):
    ann, bob = (write_photos(tmp_path / "all" / name, 1) for name in ("ann", "bob"))
    (bob / "red").rename(bob / "Red")
    assert len(load(path=tmp_path / "all", per_client=True, image_size=8, holdout=0).schema.label_names) == 3
    if (ann / "RED").exists():
        pytest.skip("this file system ignores letter case")
    (ann / "blue").rename(ann / "RED")
    federation = load(path=ann, image_size=8, holdout=0, clients=1)
    plan = federation.schema, spec_for(federation)
    assert federation.schema.label_names == ("green", "RED", "red")
    assert LocalData(ann).load(*plan).train.y.tolist() == [1, 0, 2]
    split = write_split(federation, tmp_path / "split")
    assert_same(LocalData(split.clients["0"]).load(*plan).train, federation.client("0", plan[1]))

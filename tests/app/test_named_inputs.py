"""Models with several inputs and outputs, from the data to the packaged model."""

import csv
import json

import keras
import numpy as np
import pytest

import pocketfed
from pocketfed.cli.main import main
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.round_metrics import Observer
from pocketfed.inputs.federation import load_federation
from pocketfed.inputs.reading import read_stored
from pocketfed.runtime.litert import load_interpreter
from pocketfed.workstation import prepare

TABLE_MODEL = """
import keras
from keras import layers

def build():
    inputs = {
        "user": keras.Input((1,), name="user"),
        "sensors": keras.Input((2,), name="sensors"),
    }
    embedded = layers.Flatten()(layers.Embedding(5, 4)(inputs["user"]))
    hidden = layers.Dense(16, "tanh")(layers.Concatenate()([embedded, inputs["sensors"]]))
    outputs = {"cost": layers.Dense(1)(hidden), "side": layers.Dense(2)(hidden)}
    outputs["warm"] = layers.Dense(1, "sigmoid")(hidden)
    model = keras.Model(inputs, outputs)
    logits = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    losses = {"cost": "huber", "side": logits, "warm": "binary_crossentropy"}
    model.compile(keras.optimizers.Adam(0.02), losses, loss_weights={"cost": 2.0})
    return model
"""
ARRAYS_MODEL = """
import keras
from keras import layers

def build():
    title, photo = keras.Input((None,), dtype="int32", name="title"), keras.Input((8, 8, 3), name="photo")
    words = layers.GlobalAveragePooling1D()(layers.Embedding(6, 4)(title))
    hidden = layers.Concatenate()([words, layers.GlobalAveragePooling2D()(photo)])
    outputs = [layers.Dense(3, "softmax", name="team")(hidden), layers.Dense(1, name="urgency")(hidden)]
    model = keras.Model([title, photo], outputs)
    model.compile(keras.optimizers.SGD(0.2), ["sparse_categorical_crossentropy", "mse"], [0.5, 3.0])
    return model
"""


@pytest.fixture
def table(tmp_path):
    random = np.random.default_rng(0)
    with (tmp_path / "data.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["cost", "a", "user", "warm", "b", "side"])
        for user, a, b in zip(random.integers(0, 4, 300), *random.standard_normal((2, 300)), strict=True):
            writer.writerow([100 + 10 * a, a, 700 + user, "yes" if b > 0 else "no", b, "lr"[user % 2]])
    (tmp_path / "model.py").write_text(TABLE_MODEL)
    (tmp_path / "experiment.toml").write_text(
        '[model]\nfile = "model.py:build"\n[model.inputs]\nsensors = ["a", "b"]\n'
        '[data]\npath = "data.csv"\nlabel = "side"\ncategories = ["user"]\nclients = 2\n'
        "[training]\nrounds = 8\nfraction = 1\n"
    )
    return tmp_path


def test_a_tables_columns_feed_inputs_and_label_outputs(table, capsys):
    run = pocketfed.simulate(table, table / "run")
    rows = [{"a": 1.0, "user": "701", "b": -1.0}, {"a": -0.5, "user": "702", "b": 1.0}]
    first, second = pocketfed.predict(rows, model=run.path)
    assert (first.label, first.others["warm"], second.label, second.others["warm"]) == ("r", "no", "l", "yes")
    np.testing.assert_allclose([first.others["cost"], second.others["cost"]], [110, 95], atol=2)
    main(["predict", str(run.path), "--data", str(table / "data.csv")])
    assert capsys.readouterr().out.startswith("file,row,prediction,confidence,cost,warm\n")

    pocketfed.package(run.path, table / "app")
    columns = json.loads((table / "app" / "schema.json").read_text())["columns"]
    assert [column["name"] for column in columns] == ["a", "user", "b"]
    a, b = ((rows[0][c["name"]] - c["scaling"]["mean"]) / c["scaling"]["scale"] for c in columns[::2])
    interpreter = load_interpreter((table / "app" / "model.tflite").read_bytes())
    found = interpreter.get_signature_runner()(x=np.float32([[a, 0, 1, 0, 0, b]]))
    model = keras.saving.load_model(table / "app" / "model.keras")
    expected = model({"user": np.int32([[2]]), "sensors": np.float32([[a, b]])})
    np.testing.assert_allclose(found["predictions"][0], first.outputs, atol=1e-5)
    np.testing.assert_allclose(found["predictions_1"], expected["cost"], atol=1e-5)
    np.testing.assert_allclose(found["predictions_2"], expected["warm"], atol=1e-5)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("model.py", "Embedding(5", "Embedding(4", "'user' has 4 categories.*input_dim=5"),
        ("model.py", "(2,)", "(3,)", r"'sensors' has shape \(3,\), but its data's is \(2,\)"),
        ("model.py", '"cost"', '"price"', "2 are left for the data's label"),
        ("experiment.toml", 'categories = ["user"]', "", "'user' holds quantities.*data.categories"),
        ("experiment.toml", '"b"]', '"c"]', "no column or array 'c'"),
        ("experiment.toml", '"b"]', '"cost"]', "no column or array 'cost'"),
        ("experiment.toml", '"b"]', '"a"]', "no input of the model takes b;"),
    ],
)
def test_what_does_not_fit_is_named(table, file, old, new, message):
    (table / file).write_text((table / file).read_text().replace(old, new))
    with pytest.raises(PocketfedError, match=message):
        prepare(table, Observer())


def test_named_arrays_train_as_in_keras(tmp_path):
    random = np.random.default_rng(1)
    x = {"title": random.integers(0, 6, (9, 5)), "photo": random.integers(0, 256, (9, 8, 8, 3), np.uint8)}
    y = {"y_team": np.arange(9) % 3, "y_urgency": random.random((9, 1))}
    np.savez(tmp_path / "data.npz", **x, **y)
    np.savez(tmp_path / "new.npz", **dict(reversed(x.items())))
    (tmp_path / "model.py").write_text(ARRAYS_MODEL)
    (tmp_path / "experiment.toml").write_text(
        '[model]\nfile = "model.py:build"\n[data]\npath = "data.npz"\nclients = 1\nholdout = 0\n'
        "[training]\nrounds = 1\nepochs = 3\n"
    )
    run, code = pocketfed.simulate(tmp_path, tmp_path / "run"), {}
    exec(ARRAYS_MODEL, code)
    model, inputs = code["build"](), [x["title"], np.float32(x["photo"] / 255)]
    model.set_weights(run.plan().initial_weights)
    for _ in range(3):
        model.train_on_batch(inputs, list(y.values()))
    for found, expected in zip(run.weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)

    predictions, (team, urgency) = pocketfed.predict(tmp_path / "new.npz", model=run.path), model(inputs)
    np.testing.assert_allclose([each.outputs for each in predictions], team, atol=1e-5)
    np.testing.assert_allclose([[each.others["urgency"]] for each in predictions], urgency, atol=1e-5)
    (one,) = pocketfed.predict({name: values[0] for name, values in x.items()}, model=run.path)
    np.testing.assert_array_equal(one.outputs, predictions[0].outputs)

    # A device reads the file that `split` writes as it reads the user's own.
    (split,) = pocketfed.split(tmp_path, tmp_path / "split").clients.values()
    schema = load_federation(pocketfed.read_experiment(tmp_path)).schema
    own, written = (next(read_stored(file, file, schema)) for file in (tmp_path / "data.npz", split))
    assert sorted(own.x.tolist()) == sorted(written.x.tolist())

"""Keras 2.14 saved the models in keras2/ and computed their outputs, so they cannot be made again."""

import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L

import pocketfed
from pocketfed.models.training.keras_file import for_keras_3, load_saved_model, unzipped
from pocketfed.runtime.plan import read_plan

KERAS_2 = Path(__file__).with_name("keras2")


def network(*layers):
    return keras.Sequential([keras.Input((3,)), L.Dense(4, "tanh"), *layers, L.Dense(2)])


@pytest.fixture
def export(tmp_path):
    x = np.random.default_rng(0).standard_normal((40, 3), dtype=np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=(x[:, 0] > 0).astype(np.int32))

    def export(file, out="plan"):
        settings = f'[model]\nfile = "{file}"\n[data]\npath = "data.npz"\nclients = 2\n'
        (tmp_path / "experiment.toml").write_text(settings)
        pocketfed.export(tmp_path, tmp_path / out)
        return read_plan(tmp_path / out)

    return export


def test_a_saved_model_starts_from_its_weights_and_is_known_by_its_layers(export, tmp_path):
    model, other = network(L.Dropout(0.1)), network(L.Dropout(0.2))
    model.layers[0].trainable = False
    model.compile("adam", lambda y, outputs: outputs)
    model.save(tmp_path / "model.keras")
    with pytest.raises(pocketfed.PocketfedError, match=r"loss or optimizer cannot be loaded.*use_compile"):
        export("model.keras")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.save(tmp_path / "model.keras")
    plan = export("model.keras")
    assert [tensor.role[0] for tensor in plan.manifest.model.tensors] == list("fftt")
    for found, saved in zip(plan.initial_weights, model.get_weights(), strict=True):
        np.testing.assert_array_equal(found, saved)
    other.set_weights(model.get_weights())
    other.save(tmp_path / "model.keras")
    assert export("model.keras", "other").manifest.origin.model_code != plan.manifest.origin.model_code


def test_a_lambda_layers_code_is_not_run(export, tmp_path):
    witness = tmp_path / "ran"
    network(L.Lambda(lambda x, at=str(witness): open(at, "w").close() or x)).save(tmp_path / "model.keras")  # noqa: PTH123
    witness.unlink()
    with pytest.raises(pocketfed.PocketfedError, match=r"Lambda layer's.*model\.py:build"):
        export("model.keras")
    assert not witness.exists()


class Doubler(L.Layer):
    def call(self, x):
        return 2 * x


def truncated(path):
    network().save(path)
    path.write_bytes(path.read_bytes()[:-100])


def with_member(name, content):
    def save(path):
        network().save(path)
        members = unzipped(path.read_bytes()) | {name: content}
        with zipfile.ZipFile(path, "w") as file:
            for member in members.items():
                file.writestr(*member)

    return save


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("model.keras", lambda path: network(Doubler()).save(path), r"code of 'Doubler'.*model\.py:build"),
        ("model.keras", truncated, "damaged"),
        ("model.keras", Path.touch, "damaged"),
        ("model.keras", with_member("config.json", b"{"), "cannot load it"),
        ("model.keras", with_member("model.weights.h5", b"lost"), "cannot load it"),
        ("model.keras", lambda path: None, "there is no file"),
        ("model.h5", lambda path: network().save(path), r"HDF5.*model\.save"),
        ("saved", Path.mkdir, r"SavedModel.*model\.save"),
        ("model.keras", lambda path: path.symlink_to(KERAS_2 / "hard_sigmoid.keras"), "another slope"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_in_one_line(export, tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(pocketfed.PocketfedError, match=message) as caught:
        export(name)
    assert name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["convolutions", "recurrent", "attention", "nested", "operator"])
def test_a_keras_2_file_gives_the_outputs_that_it_gave(name):
    outputs = np.load(KERAS_2 / "outputs.npz")
    model = load_saved_model(KERAS_2 / f"{name}.keras")
    np.testing.assert_allclose(model(outputs[f"{name}_x"]), outputs[f"{name}_y"], atol=1e-5)


def test_packaging_warns_if_keras_3_would_misread_a_keras_2_model(caplog):
    for_keras_3(unzipped((KERAS_2 / "operator.keras").read_bytes()))
    assert not caplog.text
    for_keras_3(unzipped((KERAS_2 / "hard_sigmoid.keras").read_bytes()))
    assert "hard_sigmoid" in caplog.text

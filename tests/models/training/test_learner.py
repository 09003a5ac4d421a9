import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import ModelSettings, TrainingSettings
from pocketfed.models.training.learner import build_learner

X = np.random.default_rng(0).standard_normal((6, 4), dtype=np.float32)
Y = np.arange(6, dtype=np.int32) % 3
HEADER = "import keras, tensorflow as tf\nfrom keras import layers as L\n"


def source(layers):
    return f"{HEADER}def build():\n    return keras.Sequential([keras.Input((4,)), {layers}])\n"


@pytest.fixture
def build(tmp_path):
    def build(code, y=Y, file="model.py:build", task=None, **training):
        (tmp_path / "model.py").write_bytes(code if isinstance(code, bytes) else code.encode())
        settings = ModelSettings(file=file, task=task)
        return build_learner(settings, TrainingSettings(**training), folder=tmp_path, sample=Examples(X, y))

    return build


def test_what_else_draws_random_numbers_meanwhile_does_not_change_the_initial_weights(build):
    quiet, disturbed = (
        build(source(f"L.Dense(3 + 0 * len(__import__('random').choices('ab', k={draws})))"))
        for draws in (0, 5)
    )
    np.testing.assert_array_equal(quiet.initial_weights[0], disturbed.initial_weights[0])


def test_the_seed_decides_the_initial_weights_and_the_saved_file(build):
    first, again, other = (build(source("L.Dense(3)"), seed=seed) for seed in (1, 1, 2))
    assert first.spec == again.spec
    assert first.save_keras() == again.save_keras()
    np.testing.assert_array_equal(first.initial_weights[0], again.initial_weights[0])
    assert not np.allclose(first.initial_weights[0], other.initial_weights[0])


def test_learners_can_be_built_and_saved_on_other_threads(tmp_path):
    def saved(_):
        sample = Examples(np.zeros((6, 28, 28, 1), np.float32), Y)
        return build_learner(
            ModelSettings(name="2nn"), TrainingSettings(), folder=tmp_path, sample=sample
        ).save_keras()

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(saved, range(3))) == {saved(None)}


def test_a_file_as_windows_saves_it(build):
    code = "# Größe\n" + source("L.Dense(3)")
    assert build(code.replace("\n", "\r\n").encode("utf-8-sig")).spec == build(code).spec


def test_roles(build):
    learner = build(source("L.Dense(2, trainable=False), L.BatchNormalization(), L.Dense(3)"))
    assert [tensor.role[0] for tensor in learner.spec.tensors] == list("ffttsstt")


def test_the_task_can_be_named(build):
    assert build(source("L.Dense(1)"), Y % 2).spec.task == "binary"
    assert build(source("L.Dense(1)"), Y % 2, task="regression").spec.task == "regression"


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("def build(:\n", {}, r"model\.py, line 1: "),
        ("def build():\n    return 1 / 0\n", {}, r"model\.py, line 2: ZeroDivisionError"),
        ("import sys\nsys.exit(3)\n", {}, "line 2: SystemExit"),
        ("def built(): ...\n", {}, "no function 'build'.*built"),
        ("def build(): ...\n", {}, "must return a Keras model, not NoneType"),
        ("", {"file": "other.py:build"}, r"no file .*other\.py"),
        (
            f"{HEADER}\ndef build():\n    return tf.Variable(keras.Input((4,)))\n",
            {},
            r"line 5: ValueError: A KerasTensor cannot .* function; pocketfed runs Keras 3: use keras\.ops",
        ),
        (f"{HEADER}from keras.layers.experimental import preprocessing\n", {}, "line 3: .*Keras 3: import"),
        (source("L.Lambda(lambda x: keras.backend.mean(x))"), {}, r"line 4: Attr.*'mean'.*use keras\.ops"),
        (source("L.Dense(3, time_major=False)"), {}, "line 4: .*time_major.*Keras 3's name"),
        (source("L.LSTM(3)"), {}, "line 4: ValueError: .*expected ndim=3"),
        (source("L.Dense(3, name='d')").replace("keras.Input((4,))", "L.LSTM(3, name='r')"), {}, "layer 'r'"),
        (source("L.Dense(2)"), {}, "tells 2 classes apart, but the labels run from 0 to 2"),
        (source("L.Dense(3, 'sigmoid')"), {}, "not a sigmoid"),
        (source("L.Dense(3)"), {"y": np.eye(3)[Y]}, "one-hot"),
        (source("L.Dense(1, 'softmax')"), {"y": Y % 2}, "softmax over one output"),
        (
            source("L.Dense(3)").replace("(4,)", "(5,)"),
            {},
            r"inputs of shape \(5,\), but the data's are \(4,\)",
        ),
        (source("L.Dense(3, trainable=False)"), {}, "no trainable weights"),
        (source("L.SpectralNormalization(L.Dense(3), name='d')"), {}, "layer 'd'"),
        (source("L.Dense(3, name='d', dtype='float64')"), {}, "'d'.*float64"),
        (
            source("L.BatchNormalization(name='n'), L.Dense(3)"),
            {"batch_size": "full"},
            "'n'.*each batch whole",
        ),
    ],
)
def test_faults_are_named_in_one_line(build, code, options, message):
    with pytest.raises(PocketfedError, match=message) as caught:
        build(code, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            "self.add_loss(keras.ops.max(x))",
            r"^layer 'own' \(Own\) adds a loss that mixes the examples",
        ),
        ("self.calls.assign_add(1.0)", r"^layer 'own' \(Own\) assigns to its own weights"),
        (
            "with tf.init_scope(): self.w = tf.Variable(1.0)",
            r"^layer 'own' .*tf.Variable.*add_weight",
        ),
        ("x = x if x[0, 0] > 0 else -x", r"model\.py, line 12: .*Keras 3: use keras\.ops\.cond"),
        ("training and x.numpy()", r"model\.py, line 12: AttributeError: .*numpy"),
    ],
)
def test_faults_inside_a_custom_layer(build, statement, message):
    layer = f"""
        class Own(L.Layer):
            def build(self, shape):
                self.calls = self.add_weight((), "zeros", trainable=False)

            def call(self, x, training=False):
                assert x.shape[-1] == 3
                {statement}
                return x
    """
    with pytest.raises(PocketfedError, match=message) as caught:
        build(source("L.Dense(3), Own(name='own')") + textwrap.dedent(layer))
    assert "\n" not in str(caught.value)

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import TrainingSettings
from pocketfed.models.compiler.compile import package_model
from pocketfed.models.training.learner import Learner
from pocketfed.runtime.litert import load_interpreter
from tests.models.compiler.harness import classifier, examples_for, shaken

MODELS = {
    "image": lambda: classifier(
        (8, 8, 3),
        L.Conv2D(16, 3, trainable=False),
        L.Conv2D(128, 3),
        L.BatchNormalization(),
        L.ReLU(),
        L.DepthwiseConv2D(3),
        L.Dropout(0.5),
        L.Rescaling(0.05),
    ),
    "text": lambda: classifier((5,), L.Embedding(200, 32), L.LSTM(64), dtype="int32"),
}


@pytest.mark.parametrize("name", MODELS)
def test_both_files_predict_as_the_trained_model_does(name, tmp_path):
    model = MODELS[name]()
    examples = examples_for(model)
    learner = Learner(model, TrainingSettings(), examples)
    saved = learner.save_keras()
    weights = learner.spec.flatten(shaken(model).get_weights())
    model.set_weights(learner.spec.unflatten(weights, learner.initial_weights))
    expected = tf.nn.softmax(model(examples.x))
    sizes = {}
    for quantize, tolerance in (False, 1e-5), (True, 1e-2):
        package_model(saved, learner.spec, weights, tmp_path, quantize=quantize)
        content = (tmp_path / "model.tflite").read_bytes()
        predict = load_interpreter(content).get_signature_runner()
        found = [predict(x=row[None])["predictions"][0] for row in examples.x]
        np.testing.assert_allclose(found, expected, atol=tolerance)
        sizes[quantize] = len(content)
    assert sizes[True] < 0.45 * sizes[False]
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for found, wanted in zip(loaded.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_subclassed_model_is_packaged_without_its_class(tmp_path):
    class Own(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x) * 2

    examples = examples_for(classifier((4,)))
    learner = Learner(Own(L.Dense(3)), TrainingSettings(), examples)
    weights = np.linspace(-1, 1, 15, dtype=np.float32)
    package_model(learner.save_keras(), learner.spec, weights, tmp_path, quantize=False)
    predict = load_interpreter((tmp_path / "model.tflite").read_bytes()).get_signature_runner()
    expected = tf.nn.softmax(2 * (examples.x[:1] @ weights[:12].reshape(4, 3) + weights[12:]))
    np.testing.assert_allclose(predict(x=examples.x[:1])["predictions"], expected, atol=1e-6)
    rebuilt = Own(L.Dense(3))
    rebuilt(examples.x)
    rebuilt.load_weights(tmp_path / "model.keras")
    np.testing.assert_array_equal(learner.spec.flatten(rebuilt.get_weights()), weights)


def test_an_optimizers_state_is_not_taken_for_weights(tmp_path):
    model = classifier((4,))
    examples = examples_for(model)
    model.compile(keras.optimizers.SGD(momentum=0.9), "mse")
    model.optimizer.build(model.trainable_weights)
    model.optimizer.momentums[0].assign(np.full((4, 3), -2))
    learner = Learner(model, TrainingSettings(), examples)
    weights = np.linspace(-1, 1, 15, dtype=np.float32)
    package_model(learner.save_keras(), learner.spec, weights, tmp_path, quantize=False)
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(learner.spec.flatten(loaded.get_weights()), weights)
    assert (loaded.optimizer.momentums[0].numpy() == -2).all()


def test_a_damaged_archive_is_refused_before_anything_is_written(tmp_path):
    model = classifier((4,))
    learner = Learner(model, TrainingSettings(), examples_for(model))
    with pytest.raises(PocketfedError, match="saved Keras model is damaged"):
        package_model(
            learner.save_keras()[:-40], learner.spec, np.zeros(15, np.float32), tmp_path, quantize=False
        )
    assert not list(tmp_path.iterdir())


def test_both_files_crop_alike(tmp_path):
    model = classifier((6, 8, 2), L.RandomCrop(4, 4), L.Resizing(3, 3), L.Conv2D(2, 2))
    examples = examples_for(model)
    learner = Learner(model, TrainingSettings(), examples)
    weights = learner.spec.flatten(shaken(model).get_weights())
    package_model(learner.save_keras(), learner.spec, weights, tmp_path, quantize=False)
    predict = load_interpreter((tmp_path / "model.tflite").read_bytes()).get_signature_runner()
    expected = tf.nn.softmax(keras.models.load_model(tmp_path / "model.keras")(examples.x[:1]))
    np.testing.assert_allclose(predict(x=examples.x[:1])["predictions"], expected, atol=1e-5)

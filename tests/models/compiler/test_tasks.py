import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from pocketfed.core.arrays import Examples
from tests.models.compiler.harness import assert_trains_like_keras
from tests.support.scores import score_of

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((7, 4), dtype=np.float32)
CLASS, FLAGS = RANDOM.integers(0, 3, 7), RANDOM.integers(0, 2, (7, 3))
VALUES = RANDOM.standard_normal((7, 2), dtype=np.float32)


def dense(*head):
    return keras.Sequential([keras.Input((4,)), L.Dense(5, "tanh"), *head])


def of_class(y, probabilities):
    return -tf.reduce_mean(tf.math.log(tf.gather(probabilities, y, batch_dims=1)))


def of_flags(y, probabilities):
    return -tf.reduce_mean(
        tf.math.log(tf.where(y.reshape(probabilities.shape) == 1, probabilities, 1 - probabilities))
    )


def squared(y, outputs):
    return keras.losses.MeanSquaredError()(y.reshape(outputs.shape), outputs)


@pytest.mark.parametrize(
    ("head", "y", "loss", "task"),
    [
        (lambda: [L.Dense(3, "softmax")], CLASS, of_class, "classification"),
        (lambda: [L.Dense(3), L.Softmax(), L.Flatten()], CLASS, of_class, "classification"),
        (
            lambda: [L.Dense(3, "softmax"), L.Lambda(lambda p: 0.9 * p + 0.1 / 3)],
            CLASS,
            of_class,
            "classification",
        ),
        (lambda: [L.Dense(1, "sigmoid")], FLAGS[:, 0], of_flags, "binary"),
        (lambda: [L.Dense(3, "sigmoid")], FLAGS, of_flags, "binary"),
        (lambda: [L.Dense(1)], VALUES[:, 0], squared, "regression"),
        (lambda: [L.Dense(2, "sigmoid")], VALUES, squared, "regression"),
    ],
)
def test_the_models_own_output_is_scored_and_returned(head, y, loss, task):
    model = dense(*head())
    learner, runtime, weights = assert_trains_like_keras(model, Examples(X, y), loss=loss)
    assert learner.spec.task == task
    np.testing.assert_allclose(runtime.infer(weights, X), model(X), atol=1e-6)


def test_one_logit_is_a_binary_model():
    model, y = dense(L.Dense(1)), FLAGS[:, 0]
    _, runtime, weights = assert_trains_like_keras(
        model, Examples(X, y), loss=lambda y, z: of_flags(y, tf.sigmoid(z))
    )
    np.testing.assert_allclose(runtime.infer(weights, X), tf.sigmoid(model(X)), atol=1e-6)
    assert score_of(runtime, weights, Examples(X, y)).accuracy == np.mean((model(X).numpy()[:, 0] > 0) == y)


def test_padding_tokens_are_not_labels():
    model = keras.Sequential([keras.Input((5,), dtype="int32"), L.Embedding(6, 3), L.Dense(6)])
    x, y = np.random.default_rng(1).integers(1, 6, (2, 7, 5), dtype=np.int32)
    y[0, 1:] = y[3] = y[5, 3:] = 0

    def loss(y, logits):
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y[y > 0], logits[y > 0])

    _, runtime, weights = assert_trains_like_keras(model, Examples(x, y), loss=loss)
    score = score_of(runtime, weights, Examples(x, y))
    assert score.count == 35 - 11
    assert score.accuracy == np.mean((np.argmax(model(x), -1) == y)[y > 0])

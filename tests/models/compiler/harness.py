"""Trains a model in LiteRT and, apart from the product's step, with Keras's own losses and variables."""

import keras
import numpy as np
import tensorflow as tf

from pocketfed.core.arrays import Examples
from pocketfed.core.randomness import Epoch
from pocketfed.core.settings import TrainingSettings
from pocketfed.models.compiler.compile import compile_model
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.noise import seeded_noise
from pocketfed.runtime.signatures import Runtime
from tests.support.scores import score_of

SEED = 7
CLASSES = 3


def cross_entropy(y, logits):
    return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True))


def classifier(shape, *body, dtype="float32"):
    """`body` is layers, or functions of a tensor."""
    hidden = inputs = keras.Input(shape, dtype=dtype)
    for layer in body:
        hidden = layer(hidden)
    return keras.Model(inputs, keras.layers.Dense(CLASSES)(keras.layers.Flatten()(hidden)))


def examples_for(model, count=7):
    random = np.random.default_rng(SEED)
    shape = (count, *model.input_shape[1:])
    if "int" in model.inputs[0].dtype:
        x = random.integers(1, 9, shape, dtype=np.int32)
        x[::2, -2:] = 0
    else:
        x = random.standard_normal(shape, dtype=np.float32)
    return Examples(x, random.integers(0, CLASSES, count, dtype=np.int32))


def shaken(model):
    """Zero biases and unit scales would hide a term that was left out."""
    random = np.random.default_rng(SEED)
    model.set_weights(
        [weight + random.uniform(0, 0.1, weight.shape).astype(weight.dtype) for weight in model.get_weights()]
    )
    return model


def keras_epoch(model, examples, training, loss=cross_entropy):
    """Trains `model` itself, and returns the mean loss."""
    anchors = [variable.numpy() for variable in model.trainable_weights]
    size, loss_sum = training.batch_for(len(examples)), 0.0
    for number, start in enumerate(range(0, len(examples), size)):
        batch = examples.take(slice(start, start + size))
        with tf.GradientTape() as tape, seeded_noise(tf.constant([SEED, number, 0]), len(batch)):
            value = loss(batch.y, model(batch.x, training=True)) + sum(model.losses)
        gradients = tape.gradient(value, model.trainable_weights)
        for variable, gradient, anchor in zip(model.trainable_weights, gradients, anchors, strict=True):
            pull = training.proximal * (variable - anchor)
            variable.assign_sub(training.learning_rate * (tf.convert_to_tensor(gradient) + pull))
        loss_sum += float(value) * len(batch)
    return loss_sum / len(examples)


def assert_same_update(spec, start, found, expected):
    overall = np.abs(expected - start).max()
    assert overall > 1e-4
    for index, place in spec.layout().items():
        # The floor is for float32's rounding of the weights, and of gradients that are really zero.
        allowed = (
            1e-4 * np.abs(expected - start)[place].max() + 1e-6 * overall + 3e-7 * np.abs(start[place]).max()
        )
        assert np.abs(found - expected)[place].max() <= allowed, spec.tensors[index].name


def assert_trains_like_keras(model, examples=None, *, loss=cross_entropy, task=None, **settings):
    """By default over a whole batch and a short one. Returns the learner, the runtime and the new weights."""
    examples = examples or examples_for(model)
    training = TrainingSettings(**{"batch_size": 4, "learning_rate": 0.1} | settings)
    learner = Learner(model, training, examples, task)
    runtime = Runtime(compile_model(learner), learner.spec)
    start = learner.spec.flatten(learner.initial_weights)
    trained = runtime.train(
        start,
        examples,
        [Epoch(np.arange(len(examples)), SEED)],
        learning_rate=training.learning_rate,
        proximal=training.proximal,
    )
    np.testing.assert_allclose(trained.loss, keras_epoch(model, examples, training, loss), rtol=1e-4)
    assert_same_update(learner.spec, start, trained.weights, learner.spec.flatten(model.get_weights()))
    test_loss = loss(examples.y, model(examples.x, training=False)) + sum(model.losses)
    np.testing.assert_allclose(score_of(runtime, trained.weights, examples).loss, test_loss, rtol=1e-4)
    return learner, runtime, trained.weights

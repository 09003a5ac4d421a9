"""Optimizers, losses and penalties in LiteRT and in TensorFlow, against Keras's own `train_on_batch`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops, optimizers

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.core.randomness import Epoch
from pocketfed.core.settings import TrainingSettings
from pocketfed.models.compiler import compile as compiler
from pocketfed.models.compiler.check import check_model
from pocketfed.models.compiler.compile import compile_model, package_model
from pocketfed.models.training.learner import Learner
from pocketfed.runtime.signatures import Runtime

RANDOM = np.random.default_rng(3)
X = RANDOM.standard_normal((11, 5), dtype=np.float32)
CLASSES = Examples(X, np.arange(11, dtype=np.int32) % 3)
BINARY = Examples(X, np.arange(11, dtype=np.int32) % 2)
QUANTITIES = Examples(X, 2 * RANDOM.standard_normal((11, 3), dtype=np.float32))
LOGITS = losses.SparseCategoricalCrossentropy(from_logits=True)


def network(*extra, optimizer="sgd", loss=LOGITS, outputs=3, activation=None, **options):
    keras.utils.set_random_seed(1)
    hidden = layers.Dense(4, "tanh", **options)
    model = keras.Sequential([keras.Input((5,)), hidden, *extra, layers.Dense(outputs, activation)])
    model.compile(optimizer, loss, run_eagerly=True)
    return model


def assert_like_keras(model, data=CLASSES, *, labels=None, in_tensorflow=False, batch_size=4, **settings):
    """Two epochs in separate calls. Each has a short batch, and ends in idle steps."""
    learner = Learner(model, TrainingSettings(batch_size=batch_size, **settings), data)
    content, rate = compile_model(learner), learner.training.learning_rate
    runtime, start = Runtime(content, learner.spec), learner.spec.flatten(learner.initial_weights)
    epochs = [Epoch(np.arange(len(data)), 0)]
    first = runtime.train(start, data, epochs, learning_rate=rate)
    found = runtime.train(
        first.weights, data, epochs, learning_rate=rate, optimizer_state=first.optimizer_state
    ).weights
    np.testing.assert_array_equal(
        runtime.train(start, data, epochs, learning_rate=rate).weights, first.weights
    )

    labels, size = data.y if labels is None else labels, learner.training.batch_for(len(data))
    class_weight = {int(name): each for name, each in settings.get("class_weight", {}).items()}
    for at in [*range(0, len(data), size)] * 2:
        model.train_on_batch(
            data.x[at : at + size], labels[at : at + size], class_weight=class_weight or None
        )
    expected = learner.spec.flatten(model.get_weights())
    allowed = 1e-4 * np.abs(expected - start).max() + 2e-7
    np.testing.assert_allclose(found, expected, rtol=0, atol=allowed)
    test_loss = runtime.evaluate(found, data)["loss"][:size].mean() / data.y[0].size
    model.reset_metrics()
    np.testing.assert_allclose(test_loss, model.test_on_batch(data.x[:size], labels[:size]), rtol=1e-4)
    if in_tensorflow:
        epoch = tf.function(learner.train_epoch, autograph=False)
        weights, _, state = epoch(tf.constant(start), start, data.x, data.y, rate, 0.0, 0)
        weights, *_ = epoch(weights, start, data.x, data.y, rate, 0.0, 0, state)
        np.testing.assert_allclose(weights, expected, rtol=0, atol=allowed)
    return learner, content, found


OPTIMIZERS = {
    "momentum": lambda: optimizers.SGD(0.1, momentum=0.8),
    "nesterov": lambda: optimizers.SGD(0.1, momentum=0.8, nesterov=True, clipvalue=0.05),
    "clipped": lambda: optimizers.SGD(0.1, global_clipnorm=0.3, weight_decay=0.1),
    "adam": lambda: optimizers.Adam(0.01),
    "amsgrad": lambda: optimizers.Adam(0.01, 0.7, 0.5, 1e-3, amsgrad=True, clipnorm=0.2),
    "adamw": lambda: optimizers.AdamW(0.01, weight_decay=0.3),
    "rmsprop": lambda: optimizers.RMSprop(0.01, rho=0.8, momentum=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    assert_like_keras(network(optimizer=OPTIMIZERS[name]()), in_tensorflow=name == "adamw")


class Penalty(layers.Layer):
    def __init__(self, penalty):
        super().__init__(name="penalty")
        self.penalty = penalty

    def call(self, x):
        self.add_loss(self.penalty(x))
        return x


def test_batches_in_parts_with_clipping_constraints_and_penalties(monkeypatch):
    monkeypatch.setattr(compiler, "_MAX_TRAINING_ROWS", 3)
    model = network(
        Penalty(lambda x: 0.05 * ops.sum(x * x) - ops.mean(ops.sum(x, axis=1)) / 2),
        optimizer=OPTIMIZERS["amsgrad"](),
        activity_regularizer=keras.regularizers.L1(0.1),
        kernel_constraint=keras.constraints.MaxNorm(0.8),
    )
    learner, content, _ = assert_like_keras(model, batch_size=7, in_tensorflow=True)
    check_model(learner, content, CLASSES)


def test_a_whole_client_as_one_batch(monkeypatch):
    monkeypatch.setattr(compiler, "_MAX_TRAINING_ROWS", 5)
    assert_like_keras(network(optimizer=OPTIMIZERS["momentum"]()), batch_size="full")


def test_constraints_and_class_weights_under_plain_sgd():
    model = network(layers.BatchNormalization(), kernel_constraint="non_neg", bias_constraint="unit_norm")
    learner, *_ = assert_like_keras(model, class_weight={"0": 3.0, "2": 0.5})
    assert learner.spec.has_constraints


class Quartic(losses.Loss):
    def call(self, y, outputs):
        return ops.square(ops.square(y - outputs))


ONE_HOT = {"labels": np.eye(3, dtype=np.float32)[CLASSES.y]}
LOSSES = {
    "smoothing": (losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2), {}, ONE_HOT),
    "focal": (losses.CategoricalFocalCrossentropy(), {"activation": "softmax"}, ONE_HOT),
    "binary focal": ("binary_focal_crossentropy", {"outputs": 1, "activation": "sigmoid"}, {"data": BINARY}),
    "own, of one-hot": (lambda y, p: -ops.sum(y * ops.log(p), -1), {"activation": "softmax"}, ONE_HOT),
    "own, of classes": (lambda y, logits: 2 * LOGITS(y, logits), {}, {}),
    "hinge": ("squared_hinge", {"outputs": 1}, {"data": BINARY}),
    "huber": (losses.Huber(0.5), {}, {"data": QUANTITIES}),
    "subclass": (Quartic(), {}, {"data": QUANTITIES}),
    "batch mean": (lambda y, outputs: ops.mean(ops.abs(y - outputs)), {}, {"data": QUANTITIES}),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    loss, shape, data = LOSSES[name]
    learner, *_ = assert_like_keras(network(loss=loss, **shape), **data)
    assert learner.spec.loss is not None


class OwnStep(keras.Sequential):
    def train_step(self, data): ...


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: OwnStep([layers.Dense(3)]), r"own train_step\(\).*use_compile"),
        (lambda: network(optimizer="lion"), "Lion.*training.optimizer"),
        (lambda: network(optimizer=optimizers.Adam(use_ema=True)), "use_ema"),
        (lambda: network(optimizer=optimizers.SGD(gradient_accumulation_steps=2)), "gradient_accumulation"),
        (lambda: network(optimizer=optimizers.SGD(optimizers.schedules.CosineDecay(1.0, 9))), "CosineDecay"),
        (lambda: network(loss="sparse_categorical_crossentropy"), "from_logits=True"),
        (lambda: network(loss=losses.Dice(), activation="softmax"), "dice mixes the examples"),
        (lambda: network(loss=losses.Hinge(reduction="sum")), "reduction='sum'"),
        (lambda: network(Penalty(lambda x: ops.square(ops.mean(x)))), "'penalty'.*mixes the examples"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(build, message):
    with pytest.raises(PocketfedError, match=message):
        Learner(build(), TrainingSettings(), CLASSES)


def test_the_experiment_overrules_compile_and_says_so(caplog):
    def used(**settings):
        caplog.clear()
        model = network(optimizer=optimizers.Adam(0.003, beta_1=0.5))
        training = Learner(model, TrainingSettings(**settings), CLASSES).training
        return training.optimizer, training.learning_rate, training.beta_1

    assert used() == ("adam", 0.003, 0.5)
    assert not caplog.text
    assert used(learning_rate=0.02) == ("adam", 0.02, 0.5)
    assert "learning_rate=0.003" in caplog.text
    assert used(optimizer="sgd") == (None, 0.1, None)
    assert "replaces the Adam" in caplog.text
    with pytest.raises(PocketfedError, match=r'training\.rho has no effect .*"adam"'):
        used(rho=0.5)


def test_lora_sends_only_adapters_and_packages_the_merged_model(tmp_path):
    model = network(use_bias=False, optimizer=None)
    model.layers[0].enable_lora(2, lora_alpha=6)
    model.layers[0].lora_kernel_b.assign(np.full((2, 4), 0.1, np.float32))
    model.layers[1].trainable = False
    model.compile(optimizers.SGD(0.1), LOGITS, run_eagerly=True)
    saved = Learner(model, TrainingSettings(), CLASSES).save_keras()
    learner, _, trained = assert_like_keras(model)
    assert learner.spec.size == 5 * 2 + 2 * 4
    package_model(saved, learner.spec, trained, tmp_path, quantize=False)
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(X), model(X), atol=1e-5)


@pytest.mark.parametrize("fault", ["chaining", "state", "optimizer", "proximal"])
def test_the_export_check_finds_faults_that_one_step_hides(fault, monkeypatch):
    def learner_for(beta_1=0.9):
        model = network(
            optimizer="sgd" if fault in ("chaining", "proximal") else optimizers.Adam(0.1, beta_1)
        )
        return Learner(model, TrainingSettings(batch_size=4, proximal=0.01 * (fault == "proximal")), CLASSES)

    learner = learner_for()
    content = compile_model(learner)
    check_model(learner, content, CLASSES)
    if fault == "optimizer":
        content = compile_model(learner_for(beta_1=0.6))
    else:
        translate, first = compiler.Translator.__call__, {}
        stale = {"chaining": "weight_", "state": "state_", "proximal": "no input"}[fault]

        def faulty(self, inputs):
            if "anchor_0" in inputs and fault == "proximal":
                inputs = inputs | {"proximal": inputs["proximal"] * 0.5}
            if "gradient_0" in inputs or "mask" in inputs:  # Every step of a call gets its first one's.
                key = (id(self), inputs["learning_rate"])
                kept = first.setdefault(key, {k: v for k, v in inputs.items() if k.startswith(stale)})
                inputs = inputs | kept
            return translate(self, inputs)

        monkeypatch.setattr(compiler.Translator, "__call__", faulty)
        content = compile_model(learner)
    with pytest.raises(PocketfedError, match=r"disagrees with Keras: .* after \d steps"):
        check_model(learner, content, CLASSES)

"""The models and data of the benchmark, written out in the form that each contender reads."""

import gzip
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from timing import LEARNING_RATE

from pocketfed.core.arrays import Examples
from pocketfed.core.files import to_json, to_npz
from pocketfed.core.randomness import local_epochs
from pocketfed.core.settings import BatchSize, TrainingSettings
from pocketfed.models.compiler.check import check_model
from pocketfed.models.compiler.compile import compile_model
from pocketfed.models.training.architectures import CHARACTERS, LINE_LENGTH, NAMED_MODELS
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.loading import seeded


def resnet_8() -> keras.Model:
    """A small residual network with batch normalisation."""

    def normalised(x: keras.KerasTensor, filters: int, strides: int = 1) -> keras.KerasTensor:
        return layers.BatchNormalization()(layers.Conv2D(filters, 3, strides, "same")(x))

    image = keras.Input((32, 32, 3))
    x = layers.ReLU()(normalised(image, 16))
    for filters, strides in (16, 1), (32, 2), (64, 2):
        y = normalised(layers.ReLU()(normalised(x, filters, strides)), filters)
        x = layers.ReLU()(layers.Add()([y, layers.Conv2D(filters, 1, 2)(x) if strides > 1 else x]))
    return keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def transformer() -> keras.Model:
    """Two causal blocks that predict the next character. The compiler was not tuned on this model."""
    text = keras.Input((LINE_LENGTH,), dtype="int32")
    x = layers.Embedding(CHARACTERS, 128)(text)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(256, "relu")(x)))
    return keras.Model(text, layers.Dense(CHARACTERS)(x))


MODELS = NAMED_MODELS | {"resnet-8": resnet_8, "transformer": transformer}


def client_data(name: str, data: Path) -> Examples:
    """As much as one of the paper's clients holds: 600 digits, 500 pictures, or 100 lines of a play."""
    if name in ("char-lstm", "transformer"):
        text = np.fromfile(data / "shakespeare/pg100.txt", np.uint8, 100 * (LINE_LENGTH + 1), offset=200_000)
        lines = text.reshape(100, -1).astype(np.int32)
        return Examples(lines[:, :-1].copy(), lines[:, 1:].copy())
    if name in ("2nn", "cnn"):
        pixels, digits = (
            np.frombuffer(gzip.decompress((data / f"mnist/t10k-{part}-ubyte.gz").read_bytes()), np.uint8)
            for part in ("images-idx3", "labels-idx1")
        )
        images, labels = pixels[16:].reshape(-1, 28, 28, 1)[:600], digits[8:608]
    else:
        (batch,) = data.glob("cifar*/test_batch.bin")
        records = np.fromfile(batch, np.uint8, 500 * 3073).reshape(500, -1)
        crop = slice(4, 28) if name == "cifar-cnn" else slice(None)
        images, labels = (
            records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)[:, crop, crop],
            records[:, 0],
        )
    return Examples(np.ascontiguousarray(images / np.float32(255)), labels.astype(np.int32))


def write_case(name: str, batch: BatchSize, examples: Examples, folder: Path) -> tuple[keras.Model, float]:
    """Returns the model, and the seconds that tracing, compiling and checking it took."""
    start = time.perf_counter()
    with seeded(0):
        learner = Learner(MODELS[name](), TrainingSettings(batch_size=batch), examples)
    content = compile_model(learner)
    check_model(learner, content, examples)
    seconds = time.perf_counter() - start
    (epoch,) = local_epochs(seed=0, round_number=1, client="timed", examples=len(examples), epochs=1)
    files = {
        "model.tflite": content,
        "spec.json": to_json(learner.spec),
        "weights.npz": to_npz(*learner.initial_weights),
        "trainable.npz": to_npz(*(each.numpy() for each in learner.keras_model.trainable_weights)),
        "data.npz": to_npz(named={"x": examples.x, "y": examples.y, "order": epoch.order}),
    }
    for file, content in files.items():
        (folder / file).write_bytes(content)
    return learner.keras_model, seconds


def flex_model(model: keras.Model, batch: int, examples: Examples) -> bytes:
    """The official recipe, but with a fixed batch size, and weights passed in memory and not in files."""
    module = tf.Module()
    module.state = [variable.value for variable in model.variables]
    trainable = [variable.value for variable in model.trainable_weights]
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def train(x: tf.Tensor, y: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        for variable, gradient in zip(trainable, tape.gradient(loss, trainable), strict=True):
            # The fused update behind Keras 2's SGD, which the recipe uses. Keras 3's takes two passes.
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=LEARNING_RATE, delta=tf.convert_to_tensor(gradient)
            )
        return {"loss": loss}

    def restore(**arrays: tf.Tensor) -> dict[str, tf.Tensor]:
        for index, variable in enumerate(model.weights):
            variable.assign(arrays[f"arr_{index}"])
        return {"done": tf.constant(1.0)}

    def save(unused: tf.Tensor) -> dict[str, tf.Tensor]:
        return {f"arr_{index}": variable.value.read_value() for index, variable in enumerate(model.weights)}

    rows = [tf.TensorSpec((batch, *array.shape[1:]), array.dtype) for array in (examples.x, examples.y)]
    weights = {f"arr_{index}": tf.TensorSpec(variable.shape) for index, variable in enumerate(model.weights)}
    signatures = {
        "train": tf.function(train).get_concrete_function(*rows),
        "restore": tf.function(restore).get_concrete_function(**weights),
        "save": tf.function(save).get_concrete_function(tf.TensorSpec([1])),
    }
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
        converter.experimental_enable_resource_variables = True
        converter._experimental_lower_tensor_list_ops = False  # An LSTM's gradient needs them.
        return bytes(converter.convert())

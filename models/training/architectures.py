"""The four models of McMahan et al. (2017). Each returns logits."""

from collections.abc import Callable

import keras
from keras import layers

# The number of symbols that the paper's parameter count implies: room for any byte, and for padding.
CHARACTERS = 258
LINE_LENGTH = 80


def two_nn() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Flatten(name="flatten"),
            layers.Dense(200, "relu", name="hidden_1"),
            layers.Dense(200, "relu", name="hidden_2"),
            layers.Dense(10, name="logits"),
        ],
        name="two_nn",
    )


def cnn() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 5, padding="same", activation="relu", name="conv_1"),
            layers.MaxPool2D(2, padding="same", name="pool_1"),
            layers.Conv2D(64, 5, padding="same", activation="relu", name="conv_2"),
            layers.MaxPool2D(2, padding="same", name="pool_2"),
            layers.Flatten(name="flatten"),
            layers.Dense(512, "relu", name="hidden"),
            layers.Dense(10, name="logits"),
        ],
        name="cnn",
    )


def cifar_cnn() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((24, 24, 3)),
            layers.Conv2D(64, 5, padding="same", activation="relu", name="conv_1"),
            layers.MaxPool2D(3, strides=2, padding="same", name="pool_1"),
            layers.Conv2D(64, 5, padding="same", activation="relu", name="conv_2"),
            layers.MaxPool2D(3, strides=2, padding="same", name="pool_2"),
            layers.Flatten(name="flatten"),
            layers.Dense(384, "relu", name="hidden_1"),
            layers.Dense(192, "relu", name="hidden_2"),
            layers.Dense(10, name="logits"),
        ],
        name="cifar_cnn",
    )


def char_lstm() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((LINE_LENGTH,), dtype="int32"),
            # From Keras's default of ±0.05, SGD takes many rounds to get past guessing spaces.
            layers.Embedding(CHARACTERS, 8, keras.initializers.RandomNormal(stddev=1.0), name="embedding"),
            layers.LSTM(256, return_sequences=True, name="lstm_1"),
            layers.LSTM(256, return_sequences=True, name="lstm_2"),
            layers.Dense(CHARACTERS, name="logits"),
        ],
        name="char_lstm",
    )


NAMED_MODELS: dict[str, Callable[[], keras.Model]] = {
    "2nn": two_nn,
    "cnn": cnn,
    "cifar-cnn": cifar_cnn,
    "char-lstm": char_lstm,
}

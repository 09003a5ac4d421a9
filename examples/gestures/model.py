"""The phone demo's model."""

import keras
from keras import layers, ops


def build() -> keras.Model:
    window = keras.Input((25, 3))
    # Without gravity's share, it matters less how the phone is held.
    moves = window - ops.mean(window, axis=1, keepdims=True)
    shapes = layers.Conv1D(32, 5, activation="relu")(moves)
    shapes = layers.Conv1D(32, 5, strides=2, activation="relu")(shapes)
    return keras.Model(window, layers.Dense(3)(layers.GlobalAveragePooling1D()(shapes)))

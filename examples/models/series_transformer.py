"""A Transformer encoder that classifies time series."""

import keras
from keras import layers


def encoder(inputs, head_size, num_heads, ff_dim, dropout=0):
    x = layers.MultiHeadAttention(key_dim=head_size, num_heads=num_heads, dropout=dropout)(inputs, inputs)
    x = layers.Dropout(dropout)(x)
    res = layers.LayerNormalization(epsilon=1e-6)(x) + inputs

    x = layers.Conv1D(filters=ff_dim, kernel_size=1, activation="relu")(res)
    x = layers.Dropout(dropout)(x)
    x = layers.Conv1D(filters=inputs.shape[-1], kernel_size=1)(x)
    return layers.LayerNormalization(epsilon=1e-6)(x) + res


def build(input_shape=(48, 1), n_classes=3):
    inputs = keras.Input(shape=input_shape)
    x = layers.Conv1D(16, kernel_size=6, strides=3)(inputs)
    for _ in range(2):
        x = encoder(x, head_size=8, num_heads=2, ff_dim=32, dropout=0.1)
    x = layers.GlobalAveragePooling1D(data_format="channels_last")(x)
    x = layers.Dense(32, activation="relu")(x)
    x = layers.Dropout(0.1)(x)
    return keras.Model(inputs, layers.Dense(n_classes, activation="softmax")(x))

"""A fully convolutional classifier of time series, with batch normalisation."""

import keras


def build(input_shape=(48, 1), num_classes=3):
    input_layer = keras.layers.Input(input_shape)
    x = input_layer
    for kernel_size in (7, 5, 3):
        x = keras.layers.Conv1D(filters=16, kernel_size=kernel_size, padding="same")(x)
        x = keras.layers.BatchNormalization()(x)
        x = keras.layers.ReLU()(x)
    gap = keras.layers.GlobalAveragePooling1D()(x)
    output_layer = keras.layers.Dense(num_classes, activation="softmax")(gap)
    return keras.models.Model(inputs=input_layer, outputs=output_layer)

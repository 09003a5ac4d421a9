"""A U-Net that gives every pixel a class: background, the inside of a shape, or its outline."""

import keras
from keras import layers


def double_conv(x, filters):
    x = layers.Conv2D(filters, 3, padding="same", activation="relu", kernel_initializer="he_normal")(x)
    return layers.Conv2D(filters, 3, padding="same", activation="relu", kernel_initializer="he_normal")(x)


def build(img_size=(16, 16), num_classes=3):
    inputs = keras.Input(shape=(*img_size, 3))
    x = layers.Rescaling(1.0 / 255)(inputs)

    skips = []
    for filters in [8, 16]:
        x = double_conv(x, filters)
        skips.append(x)
        x = layers.MaxPooling2D(2)(x)
    x = layers.SpatialDropout2D(0.1)(double_conv(x, 24))

    x = layers.Conv2DTranspose(16, 3, strides=2, padding="same")(x)
    x = double_conv(layers.concatenate([x, skips.pop()]), 16)
    x = layers.UpSampling2D(2, interpolation="bilinear")(x)
    x = double_conv(layers.concatenate([x, skips.pop()]), 8)

    outputs = layers.Conv2D(num_classes, 1, activation="softmax", padding="same")(x)
    return keras.Model(inputs, outputs)

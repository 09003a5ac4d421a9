"""ConvMixer: depthwise convolutions mix places, and pointwise ones mix channels."""

import keras
from keras import layers


def activate(x):
    return layers.BatchNormalization()(layers.Activation("gelu")(x))


def mixer_block(x, filters, kernel_size):
    mixed = layers.DepthwiseConv2D(kernel_size=kernel_size, padding="same")(x)
    x = layers.Add()([activate(mixed), x])
    return activate(layers.Conv2D(filters, kernel_size=1)(x))


def build(image_size=16, filters=24, depth=2, kernel_size=5, patch_size=2, num_classes=4):
    inputs = keras.Input((image_size, image_size, 3))
    x = layers.ZeroPadding2D(2)(inputs)
    x = layers.RandomCrop(image_size, image_size)(x)
    x = layers.RandomFlip("horizontal")(x)
    x = layers.Rescaling(scale=1.0 / 255)(x)
    x = activate(layers.Conv2D(filters, kernel_size=patch_size, strides=patch_size)(x))
    for _ in range(depth):
        x = mixer_block(x, filters, kernel_size)
    x = layers.GlobalAvgPool2D()(x)
    return keras.Model(inputs, layers.Dense(num_classes, activation="softmax")(x))

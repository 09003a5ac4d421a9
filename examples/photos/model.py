"""A new last layer on MobileNetV3, which was trained on ImageNet and stays frozen."""

import contextlib

import keras
import keras_hub
from keras import layers

CLASSES = 3  # The number of folders in data/.
SIDE = 128  # data.image_size in experiment.toml.


def build() -> keras.Model:
    with contextlib.redirect_stdout(None):  # KerasHub may print a line for each layer.
        backbone = keras_hub.models.Backbone.from_preset("hf://timm/mobilenetv3_small_100.lamb_in1k")
    backbone.trainable = False  # So a device runs it only once for each photo.
    return keras.Sequential(
        [
            keras.Input((SIDE, SIDE, 3)),
            # ImageNet's colours, as the backbone saw them. Pixels arrive between 0 and 1.
            layers.Normalization(mean=[0.485, 0.456, 0.406], variance=[0.229**2, 0.224**2, 0.225**2]),
            backbone,
            layers.GlobalAveragePooling2D(),
            layers.LayerNormalization(center=False, scale=False),  # So one learning rate suits any backbone.
            layers.Dropout(0.3),
            layers.Dense(CLASSES, kernel_initializer="zeros"),  # A logit for each class.
        ]
    )

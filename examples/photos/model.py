"""MobileNetV2, trained on ImageNet and frozen, under a new last layer that the fleet trains."""

import keras
from keras import layers

CLASSES = 3  # The number of folders in data/.
SIDE = 96  # data.image_size in experiment.toml.


def build() -> keras.Model:
    base = keras.applications.MobileNetV2(
        (SIDE, SIDE, 3), alpha=0.35, include_top=False, weights="imagenet", pooling="avg"
    )
    base.trainable = False  # Frozen weights reach a device once, inside the plan, and never again.
    photo = keras.Input((SIDE, SIDE, 3))
    features = base(layers.Rescaling(2.0, offset=-1.0)(photo), training=False)  # It expects -1 to 1.
    return keras.Model(photo, layers.Dense(CLASSES)(features))

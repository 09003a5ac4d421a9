"""Chooses a first model for a folder of photos: a new last layer on a frozen, pretrained backbone."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from pocketfed.core.errors import PocketfedError
from pocketfed.starter.findings import Findings
from pocketfed.starter.recipes import Recipe, model_source

BackboneName = Literal["mobilenet", "resnet", "none"]


@dataclass(frozen=True)
class _Backbone:
    title: str
    preset: str
    megabytes: int


_BACKBONES = {
    "mobilenet": _Backbone("MobileNetV3", "hf://timm/mobilenetv3_small_100.lamb_in1k", 10),
    "resnet": _Backbone("ResNet-18", "hf://timm/resnet18.a1_in1k", 47),
}
# Both were trained at 224, which would take a device three times the memory for each photo.
_SIDE = 128
_RECIPE = Recipe("a new last layer", (), learning_rate=0.001, rounds=50)
_MODEL = '''\
"""A first model: a new last layer on {backbone.title}, which was trained on ImageNet and stays frozen."""

import contextlib

import keras
import keras_hub
from keras import layers


def build() -> keras.Model:
    with contextlib.redirect_stdout(None):  # KerasHub may print a line for each layer.
        backbone = keras_hub.models.Backbone.from_preset("{backbone.preset}")
    backbone.trainable = False  # So a device runs it only once for each photo.
    return keras.Sequential(
        [
            keras.Input(({side}, {side}, 3)),
            # ImageNet's colours, as the backbone saw them. Pixels arrive between 0 and 1.
            layers.Normalization(mean=[0.485, 0.456, 0.406], variance=[0.229**2, 0.224**2, 0.225**2]),
            backbone,
            layers.GlobalAveragePooling2D(),
            layers.LayerNormalization(center=False, scale=False),  # So one learning rate suits any backbone.
            layers.Dropout(0.3),
            layers.Dense({classes}, kernel_initializer="zeros"),  # A logit for each class.
        ]
    )
'''


def first_model(findings: Findings, name: BackboneName | None) -> tuple[Findings, str, Recipe]:
    """Returns the findings as the model needs them, the text of model.py, and its recipe."""
    schema = findings.federation.schema
    suits = findings.data.image_size is not None and findings.task == "classification"
    if name not in (None, "none", *_BACKBONES):
        raise PocketfedError(f"backbone must be mobilenet, resnet or none, not {name!r}")
    if name in _BACKBONES and not suits:
        raise PocketfedError("--backbone needs a folder of photos for each class; leave it out for this data")
    if name == "none" or not suits:
        return findings, *model_source(findings)
    backbone = _BACKBONES[name or "mobilenet"]
    hint = (
        f"The model starts from {backbone.title}, whose weights ({backbone.megabytes} MB) this workstation "
        "downloads once from Hugging Face (--backbone none for a small network from scratch)."
    )
    findings = dataclasses.replace(
        findings, data=dataclasses.replace(findings.data, image_size=_SIDE), hints=[*findings.hints, hint]
    )
    return findings, _MODEL.format(backbone=backbone, side=_SIDE, classes=len(schema.label_names)), _RECIPE

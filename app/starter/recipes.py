"""Chooses a first model for each form of data, with training settings that suit it."""

import dataclasses
import itertools
import textwrap
from dataclasses import dataclass

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.formats.text import TOKENS
from pocketfed.starter.findings import Findings
from pocketfed.starter.signal_models import signal_model
from pocketfed.starter.sound import sound_layers


@dataclass(frozen=True)
class Recipe:
    """A model and its training settings. `layers` are lines of Python, between the input and the output."""

    summary: str
    layers: tuple[str, ...]
    learning_rate: float
    batch_size: int = 16
    rounds: int = 100
    cohort: int = 20
    # Local steps in a round: with fewer, rounds achieve little; with many more, clients drift apart.
    steps: int = 16
    server_rate: float | None = None  # Of Adam on the server. Without one, the server uses momentum.
    optimizer: str | None = None  # On clients.


_MODEL = '''\
"""A first model: {summary}. The shapes of its input and output follow from the data."""

import keras
from keras import layers


def build() -> keras.Model:
    return keras.Sequential(
        [
{layers}
        ]
    )
'''
_FEW_EXAMPLES = 1000
_SEQUENCE = Recipe(
    "convolutions along the first axis",
    (
        'layers.Conv1D(32, 5, padding="same", activation="relu")',
        "layers.MaxPool1D(2)",
        'layers.Conv1D(64, 5, padding="same", activation="relu")',
        "layers.GlobalAveragePooling1D()",
        'layers.Dense(64, "relu")',
    ),
    learning_rate=0.03,
)
# `signal_model` writes the layers of these two.
_SIGNAL = Recipe("", (), learning_rate=0.05, rounds=150)
_FORECAST = Recipe("", (), learning_rate=0.005, batch_size=32)
_TEXT = Recipe(
    "an LSTM over bytes",
    (f"layers.Embedding({TOKENS}, 16)", "layers.LSTM(128, return_sequences=True)"),
    learning_rate=1.0,
    batch_size=8,
)


def recipe_for(findings: Findings, shape: tuple[int, ...]) -> Recipe:
    if findings.task == "tokens":
        return _TEXT
    if rate := findings.federation.schema.sample_rate:
        layers = sound_layers(rate, shape[0])
        return Recipe("convolutions over a mel spectrogram", layers, 0.001, rounds=50, optimizer="adam")
    if findings.federation.schema.image_shape:
        return _convolutional(min(shape[:2]))
    if len(shape) == 2 and shape[0] >= 16:
        return _SEQUENCE
    examples = sum(findings.federation.sizes.values())
    if findings.federation.schema.kind == "table":
        return _tabular(examples)
    return _dense(examples, flatten=len(shape) > 1)


def model_source(findings: Findings) -> tuple[str, Recipe]:
    """Returns the text of model.py, which holds none of the user's text, and the recipe it follows."""
    sample, schema = findings.federation.sample(), findings.federation.schema
    shape = schema.image_shape or sample.x.shape[1:] or (1,)
    if schema.window is not None or schema.is_anomaly:
        return signal_model(schema, shape), _FORECAST if schema.is_forecast else _SIGNAL
    recipe = recipe_for(findings, shape)
    dtype = ', dtype="int32"' if findings.task == "tokens" else ""
    lines = [f"{layer}," for layer in (f"keras.Input({shape}{dtype})", *recipe.layers)] + _ending(findings)
    layers = textwrap.indent("\n".join(lines), " " * 12)
    return _MODEL.format(summary=recipe.summary, layers=layers), recipe


def _tabular(examples: int) -> Recipe:
    """Takes few, large steps on clients, and leaves the rest to Adam on the server.

    Where each client's labels have a level of their own, many local steps would learn that level alone.
    """
    dense = _dense(examples, flatten=False, dropout=0.1)
    return dataclasses.replace(
        dense, learning_rate=0.1, batch_size=128, rounds=200, cohort=50, steps=1, server_rate=0.02
    )


def _dense(examples: int, *, flatten: bool, dropout: float = 0.2) -> Recipe:
    # A larger network would learn a small sample by heart.
    widths = (32,) if examples < _FEW_EXAMPLES else (128, 128)
    layers = ["layers.Flatten()"] if flatten else []
    for width in widths:
        layers += [f'layers.Dense({width}, "relu")', f"layers.Dropout({dropout})"]
    return Recipe("a small dense network", tuple(layers), learning_rate=0.05)


def _convolutional(side: int) -> Recipe:
    layers = ["layers.Rescaling(2.0, offset=-1.0)"]
    for stage in itertools.count():
        if stage and side < 8:
            break
        strides = ", strides=2" if stage == 0 and side >= 48 else ""  # It quarters a device's work.
        layers += [
            f'layers.Conv2D({min(16 * 2**stage, 64)}, 3{strides}, padding="same", activation="relu")',
            "layers.MaxPool2D(2)",
        ]
        side //= 4 if strides else 2
    layers += ["layers.Flatten()", "layers.Dropout(0.3)", 'layers.Dense(64, "relu")']
    return Recipe("a small convolutional network", tuple(layers), learning_rate=0.03, rounds=50)


def _ending(findings: Findings) -> list[str]:
    y, names = findings.federation.source.examples.y, findings.federation.schema.label_names
    if findings.task == "tokens":
        return [f"layers.Dense({TOKENS}),  # A logit for each byte, for padding and for a line's start."]
    if findings.task == "classification":
        if y.size > len(y) or y.min() < 0 or (y % 1).any():
            raise PocketfedError(
                "classification needs one label for each example: a name, or a number from 0"
            )
        return [f"layers.Dense({len(names) or max(int(y.max()) + 1, 2)}),  # A logit for each class."]
    if findings.task == "binary" and (y.sum(axis=-1) == 1).all():
        raise PocketfedError("the labels are one-hot: give each example's class as one number, y.argmax(-1)")
    reshape = [f"layers.Reshape({y.shape[1:]}),"] if y.ndim > 2 else []
    return [f"layers.Dense({y.size // len(y)}),", *reshape]

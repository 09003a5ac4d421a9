"""A small made-up backbone in place of a downloaded one, and a count of the examples that a front runs on."""

import sys
import types

from pocketfed.runtime import features

MADE_UP_FEATURES = 48


def made_up_backbone(preset=None):
    import keras

    convolutions = (
        keras.layers.Conv2D(size, 5, strides=2, activation="relu") for size in (24, MADE_UP_FEATURES)
    )
    return keras.Sequential([keras.Input((None, None, 3)), *convolutions])


def use_made_up_backbone(monkeypatch):
    presets = types.SimpleNamespace(Backbone=types.SimpleNamespace(from_preset=made_up_backbone))
    monkeypatch.setitem(sys.modules, "keras_hub", types.SimpleNamespace(models=presets))


def record_front_runs(monkeypatch):
    """Returns a list that gains an item for each example that goes through a front."""
    runs, run = [], features._run_front
    monkeypatch.setattr(features, "_run_front", lambda *arguments: runs.append(1) or run(*arguments))
    return runs

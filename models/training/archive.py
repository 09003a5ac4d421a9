"""A plan's keras.zip: a .keras file that can be given new weights, and compiled, without the model's code.

Keras loads it as it would any other. Two extra members hold the traced scoring graph and the place of each
weight in the HDF5 store, so that nothing of the user's has to be imported or run again.
"""

import contextlib
import io
import json
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py
import keras
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained, reporting_shortages
from pocketfed.core.files import from_json, to_json
from pocketfed.core.records import since
from pocketfed.models.training.faults import one_line
from pocketfed.models.training.keras_file import (
    CONFIG,
    METADATA,
    WEIGHTS,
    for_keras_3,
    stable_config,
    unzipped,
    zipped,
)
from pocketfed.models.training.pure_graph import PureGraph
from pocketfed.models.training.stateless import all_layers, overriding

_GRAPH, _INDEX = "pocketfed/scoring.pb", "pocketfed/index.json"
_DAMAGE = (zipfile.BadZipFile, KeyError, ValueError, TypeError, DecodeError)
_FIRST_MARK = 2**23  # Far from any real weight, and float32 still counts in ones there.


@dataclass(frozen=True)
class _Place:
    dataset: str
    weight: int


@dataclass(frozen=True)
class _Adapter:
    """A LoRA layer. Keras saves its `base` weight with `scale` times the product of `a` and `b` added."""

    base: int
    a: int
    b: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class _Index:
    format: Literal[1, 2] = 1
    places: tuple[_Place, ...]
    adapters: tuple[_Adapter, ...] = since(2, ())


def archive_model(model: keras.Model, scoring: PureGraph) -> bytes:
    adapters = _adapters(model)
    members = _saved(model, {each.b: 0 for each in adapters})
    # The same model gives the same bytes.
    members[METADATA] = json.dumps({"keras_version": keras.__version__}).encode()
    members[CONFIG] = stable_config(members)
    members[_GRAPH] = scoring.graph_def.SerializeToString(deterministic=True)
    members[_INDEX] = to_json(_Index(places=_places(model, adapters), adapters=adapters))
    return zipped(members)


def scoring_graph(archive: bytes) -> PureGraph:
    with explained("the saved Keras model is damaged", *_DAMAGE):
        return PureGraph(tf.compat.v1.GraphDef.FromString(unzipped(archive)[_GRAPH]))


def with_weights(archive: bytes, weights: Mapping[int, Array]) -> bytes:
    """A plain .keras file for Keras 3, with `weights` at those indices of `get_weights()`."""
    with explained("the saved Keras model is damaged", *_DAMAGE):
        members = unzipped(archive)
        del members[_GRAPH]
        index = from_json(_Index, members.pop(_INDEX), newest_format=2)
        store = io.BytesIO(members[WEIGHTS])
        adapters = {each.base: each for each in index.adapters}
        with h5py.File(store, "r+") as file:
            for place in index.places:
                if place.weight in weights:
                    file[place.dataset][...] = weights[place.weight]
                if adapter := adapters.get(place.weight):
                    file[place.dataset][...] += adapter.scale * (weights[adapter.a] @ weights[adapter.b])
        config = json.dumps(json.loads(members[CONFIG], object_hook=_cropping_centrally)).encode()
        return for_keras_3(members | {WEIGHTS: store.getvalue(), CONFIG: config})


def _cropping_centrally(entry: dict[str, Any]) -> dict[str, Any]:
    """Turns RandomCrop into what it stands for outside training, where Keras 3.15 does not crop."""
    if entry.get("class_name") != "RandomCrop" or entry.get("module") != "keras.layers":
        return entry
    kept = {key: entry["config"][key] for key in ("name", "height", "width")}
    return entry | {"class_name": "Resizing", "config": kept | {"crop_to_aspect_ratio": True}}


def _adapters(model: keras.Model) -> tuple[_Adapter, ...]:
    """The LoRA layers that train."""
    indices, adapters = {id(variable): index for index, variable in enumerate(model.weights)}, []
    for layer in all_layers(model):
        for name in ("kernel", "embeddings"):
            parts = [getattr(layer, each, None) for each in (f"_{name}", f"lora_{name}_a", f"lora_{name}_b")]
            if all(part is not None for part in parts) and all(part.trainable for part in parts[1:]):  # type: ignore[union-attr]
                base, a, b = (indices[id(part)] for part in parts)
                adapters.append(_Adapter(base, a, b, layer.lora_alpha / layer.lora_rank))
    return tuple(adapters)


def _places(model: keras.Model, adapters: Sequence[_Adapter]) -> tuple[_Place, ...]:
    """Find where Keras stores each float32 weight, by saving the model with each filled with its own mark."""
    weights: Sequence[Array] = model.get_weights()
    marks = {_FIRST_MARK + index: index for index, each in enumerate(weights) if each.dtype == np.float32}
    fills = {index: mark for mark, index in marks.items()} | {each.b: 0 for each in adapters}
    store = _saved(model, fills)[WEIGHTS]
    places = []

    def visit(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.size and (mark := np.ravel(item)[0]) in marks:
            places.append(_Place(name, marks[mark]))

    with h5py.File(io.BytesIO(store)) as file:
        file.visititems(visit)
    stored = {place.weight for place in places}
    stored |= {index for each in adapters if each.base in stored for index in (each.a, each.b)}
    for index, variable in enumerate(model.weights):
        if variable.trainable and weights[index].size and index not in stored:
            raise PocketfedError(f"Keras does not save {variable.path} as it is, so it could not be packaged")
    return tuple(places)


def _saved(model: keras.Model, fills: Mapping[int, float]) -> dict[str, bytes]:
    """The members of the model's .keras file, with the weights at some indices filled with one number."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.keras")
        try:
            with reporting_shortages(path), _default_configs(model), _filled(model, fills):
                model.save(path)
        except PocketfedError:
            raise
        except Exception as error:  # Saving runs the user's get_config().
            reason = f"{type(error).__name__}: {one_line(error, 120)}"
            raise PocketfedError(f"Keras cannot save the model; check its get_config(): {reason}") from error
        return unzipped(path.read_bytes())


@contextlib.contextmanager
def _filled(model: keras.Model, fills: Mapping[int, float]) -> Iterator[None]:
    variables = model.weights
    before = {index: variables[index].numpy() for index in fills}
    try:
        for index, number in fills.items():
            variables[index].assign(np.full_like(before[index], number))
        yield
    finally:
        for index, values in before.items():
            variables[index].assign(values)


@contextlib.contextmanager
def _default_configs(model: keras.Model) -> Iterator[None]:
    """Let a layer without a `get_config` be saved by name. `load_weights` can still read such a file."""
    with contextlib.ExitStack() as stack:
        try:
            keras.saving.deserialize_keras_object(model.get_compile_config(), safe_mode=True)
        except (TypeError, ValueError, NotImplementedError):  # It should load without a custom loss's code.
            stack.enter_context(overriding(model, "get_compile_config", dict))
        for layer in reversed(all_layers(model)):
            try:
                layer.get_config()
            except NotImplementedError:
                stack.enter_context(overriding(layer, "get_config", {"name": layer.name}.copy))
        yield

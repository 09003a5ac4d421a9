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
from typing import Literal

import h5py
import keras
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained, reporting_shortages
from pocketfed.core.files import from_json, to_json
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
class _Index:
    format: Literal[1]
    places: tuple[_Place, ...]


def archive_model(model: keras.Model, scoring: PureGraph) -> bytes:
    members = _saved(model)
    # The same model gives the same bytes.
    members[METADATA] = json.dumps({"keras_version": keras.__version__}).encode()
    members[CONFIG] = stable_config(members)
    members[_GRAPH] = scoring.graph_def.SerializeToString(deterministic=True)
    members[_INDEX] = to_json(_Index(1, _places(model)))
    return zipped(members)


def scoring_graph(archive: bytes) -> PureGraph:
    with explained("the saved Keras model is damaged", *_DAMAGE):
        return PureGraph(tf.compat.v1.GraphDef.FromString(unzipped(archive)[_GRAPH]))


def with_weights(archive: bytes, weights: Mapping[int, Array]) -> bytes:
    """A plain .keras file for Keras 3, with `weights` at those indices of `get_weights()`."""
    with explained("the saved Keras model is damaged", *_DAMAGE):
        members = unzipped(archive)
        del members[_GRAPH]
        index = from_json(_Index, members.pop(_INDEX), newest_format=1)
        store = io.BytesIO(members[WEIGHTS])
        with h5py.File(store, "r+") as file:
            for place in index.places:
                if place.weight in weights:
                    file[place.dataset][...] = weights[place.weight]
        return for_keras_3(members | {WEIGHTS: store.getvalue()})


def _places(model: keras.Model) -> tuple[_Place, ...]:
    """Find where Keras stores each float32 weight, by saving the model with each filled with its own mark."""
    weights: Sequence[Array] = model.get_weights()
    marks = {_FIRST_MARK + index: index for index, each in enumerate(weights) if each.dtype == np.float32}
    try:
        for mark, index in marks.items():
            model.weights[index].assign(np.full_like(weights[index], mark))
        store = _saved(model)[WEIGHTS]
    finally:
        model.set_weights(weights)
    places = []

    def visit(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.size and (mark := np.ravel(item)[0]) in marks:
            places.append(_Place(name, marks[mark]))

    with h5py.File(io.BytesIO(store)) as file:
        file.visititems(visit)
    stored = {place.weight for place in places}
    for index, variable in enumerate(model.weights):
        if variable.trainable and weights[index].size and index not in stored:
            raise PocketfedError(f"Keras does not save {variable.path} as it is, so it could not be packaged")
    return tuple(places)


def _saved(model: keras.Model) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.keras")
        try:
            with reporting_shortages(path), _default_configs(model):
                model.save(path)
        except PocketfedError:
            raise
        except Exception as error:  # Saving runs the user's get_config().
            reason = f"{type(error).__name__}: {one_line(error, 120)}"
            raise PocketfedError(f"Keras cannot save the model; check its get_config(): {reason}") from error
        return unzipped(path.read_bytes())


@contextlib.contextmanager
def _default_configs(model: keras.Model) -> Iterator[None]:
    """Let a layer without a `get_config` be saved by name. `load_weights` can still read such a file."""
    with contextlib.ExitStack() as stack:
        for layer in reversed(all_layers(model)):
            try:
                layer.get_config()
            except NotImplementedError:
                stack.enter_context(overriding(layer, "get_config", {"name": layer.name}.copy))
        yield

"""A .keras file that can be given new weights, and compiled for inference, without the model's code.

Keras loads it as it would any other. Two extra members hold the traced scoring graph and the place of each
weight in the HDF5 store, so that nothing of the user's has to be imported or run again.
"""

import io
import json
import tempfile
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import h5py
import keras
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import from_json, to_json
from pocketfed.models.training.pure_graph import PureGraph

_STORE, _METADATA = "model.weights.h5", "metadata.json"
_GRAPH, _INDEX = "pocketfed/scoring.pb", "pocketfed/index.json"
_DAMAGE = (zipfile.BadZipFile, KeyError, ValueError, TypeError, DecodeError)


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
    metadata = json.loads(members[_METADATA])
    del metadata["date_saved"]  # The same model gives the same bytes.
    members[_METADATA] = json.dumps(metadata).encode()
    members[_GRAPH] = scoring.graph_def.SerializeToString(deterministic=True)
    members[_INDEX] = to_json(_Index(1, _places(model)))
    return _zipped(members)


def scoring_graph(archive: bytes) -> PureGraph:
    with explained("the saved Keras model is damaged", *_DAMAGE):
        return PureGraph(tf.compat.v1.GraphDef.FromString(_unzipped(archive)[_GRAPH]))


def with_weights(archive: bytes, weights: Mapping[int, Array]) -> bytes:
    """A plain .keras file, in which the tensors at those indices of `get_weights()` are replaced."""
    with explained("the saved Keras model is damaged", *_DAMAGE):
        members = _unzipped(archive)
        del members[_GRAPH]
        index = from_json(_Index, members.pop(_INDEX), newest_format=1)
        store = io.BytesIO(members[_STORE])
        with h5py.File(store, "r+") as file:
            for place in index.places:
                if place.weight in weights:
                    file[place.dataset][...] = weights[place.weight]
    return _zipped(members | {_STORE: store.getvalue()})


def _places(model: keras.Model) -> tuple[_Place, ...]:
    """Keras does not say where it stores a weight, so save each filled with its own number, and look."""
    weights: Sequence[Array] = model.get_weights()
    try:
        model.set_weights([np.full_like(weight, -1 - index) for index, weight in enumerate(weights)])
        store = _saved(model)[_STORE]
    finally:
        model.set_weights(weights)
    places = []

    def visit(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.size and (mark := np.ravel(item)[0]) < 0:
            places.append(_Place(name, int(-1 - mark)))

    with h5py.File(io.BytesIO(store)) as file:
        file.visititems(visit)
    return tuple(places)


def _saved(model: keras.Model) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.keras")
        try:
            model.save(path, save_format="keras_v3")  # Off the main thread, the suffix is not enough.
        except (NotImplementedError, TypeError) as error:
            reason = f"{' '.join(str(error).split()):.120}"
            raise PocketfedError(f"Keras cannot save the model; give it a get_config(): {reason}") from error
        return _unzipped(path.read_bytes())


def _unzipped(archive: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(archive)) as file:
        return {name: file.read(name) for name in file.namelist()}


def _zipped(members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, content in members.items():
            file.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()

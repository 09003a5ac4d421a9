"""Reads .keras files without running code from them, including those that Keras 2 wrote."""

import io
import json
import logging
import re
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.models.training.faults import one_line
from pocketfed.models.training.keras2 import upgraded_config, upgraded_weights

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"

_MAX_BYTES = 2**31  # Unzipped. A .tflite file cannot hold more.
_SAVE_AGAIN = 'load it where it was made, and save it with model.save("model.keras")'
_USE_CODE = 'build or load the model in a Python file, and set file = "model.py:build"'

_log = logging.getLogger("pocketfed")


def is_saved_model(path: Path) -> bool:
    """Whether `path` is a model in one of Keras's formats, rather than Python code."""
    return path.is_dir() or (path.is_file() and path.suffix.lower() in (".keras", ".h5", ".hdf5"))


def load_saved_model(path: Path, *, use_compile: bool = True) -> keras.Model:
    """Load a .keras file in Keras's safe mode. The older formats, which have none, are refused."""
    with explained(path):
        if path.is_dir():
            raise PocketfedError(f"it is a folder, such as a SavedModel, not a .keras file; {_SAVE_AGAIN}")
        if h5py.is_hdf5(path):
            raise PocketfedError(f"it is in the old HDF5 format, which is not safe to load; {_SAVE_AGAIN}")
        content = path.read_bytes()
        try:
            members = _upgraded(unzipped(content))
        except (PocketfedError, MemoryError):
            raise
        except Exception as error:  # From the zip, JSON or HDF5 reader.
            raise PocketfedError(f"it is damaged, or not a .keras file: {one_line(error, 120)}") from error
        model = _load(members)
        if use_compile and (config := json.loads(unzipped(content)[CONFIG]).get("compile_config")):
            _compile(model, config)
        return model


def _compile(model: keras.Model, config: dict[str, Any]) -> None:
    """Compile it as it was saved. Loading would also want its metrics' code and its optimizer's state."""
    try:
        if isinstance(optimizer := config.get("optimizer"), dict):
            for key in ("jit_compile", "is_legacy_optimizer"):  # Keras 2's.
                optimizer["config"].pop(key, None)
            if optimizer.get("module", "").startswith("keras.optimizers."):
                optimizer |= {"module": "keras.optimizers", "registered_name": None}
        arguments = {key: config.get(key) for key in ("optimizer", "loss", "loss_weights")}
        model.compile(**keras.saving.deserialize_keras_object(arguments, safe_mode=True))
    except Exception as error:  # Keras raises all kinds.
        raise PocketfedError(
            f"its loss or optimizer cannot be loaded: {_why_unloadable(error)}, "
            "or set model.use_compile = false to do without them"
        ) from error


def for_keras_3(members: Mapping[str, bytes]) -> bytes:
    """Zip a .keras file. One from Keras 2 is converted, with a warning if Keras 3 then cannot load it."""
    members = _upgraded(members)
    if _is_keras_2(members):
        try:
            _load(members)
        except PocketfedError as error:
            reason = str(error).partition(";")[0]
            _log.warning("model.keras comes from Keras 2, and Keras 3 cannot use it as it is: %s", reason)
    return zipped(members)


def stable_config(members: Mapping[str, bytes]) -> bytes:
    """A file's config.json, with the memory addresses that identify shared objects numbered in order."""
    numbers: dict[bytes, int] = {}
    return re.sub(
        rb'(?<="shared_object_id": )\d+',
        lambda address: b"%d" % numbers.setdefault(address[0], len(numbers) + 1),
        members[CONFIG],
    )


def unzipped(archive: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(archive)) as file:
        if sum(member.file_size for member in file.infolist()) > _MAX_BYTES:
            raise PocketfedError(f"it holds more than {_MAX_BYTES // 2**30} GB; use a smaller model")
        return {name: file.read(name) for name in file.namelist()}


def zipped(members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, content in members.items():
            file.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def _upgraded(members: Mapping[str, bytes]) -> Mapping[str, bytes]:
    if not _is_keras_2(members):
        return members
    return {**members, CONFIG: upgraded_config(members[CONFIG]), WEIGHTS: upgraded_weights(members[WEIGHTS])}


def _load(members: Mapping[str, bytes]) -> keras.Model:
    if _is_keras_2(members) and b'"hard_sigmoid"' in members[CONFIG]:
        raise PocketfedError(f"it uses Keras 2's hard_sigmoid, and Keras 3's has another slope; {_USE_CODE}")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.keras")
        path.write_bytes(zipped(members))
        try:
            model = keras.saving.load_model(path, compile=False, safe_mode=True)
        except (MemoryError, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:  # Keras raises all kinds.
            raise PocketfedError(_why_unloadable(error)) from error
    if not isinstance(model, keras.Model):
        raise PocketfedError(f"it holds a {type(model).__name__}, not a model")
    return model


def _why_unloadable(error: BaseException) -> str:
    while error.__context__ and str(error.__context__) in str(error):  # Each layer around it repeats it.
        error = error.__context__
    if unknown := re.search(r"Could not (?:locate|deserialize) (?:class|function) '([^']+)'", str(error)):
        return f"it needs the code of {unknown[1]!r}, which is not part of Keras 3; {_USE_CODE}"
    if "safe_mode" in str(error):
        return f"it holds Python code, such as a Lambda layer's, which is not safe to load; {_USE_CODE}"
    return f"Keras {keras.__version__} cannot load it: {one_line(error, 200)}"


def _is_keras_2(members: Mapping[str, bytes]) -> bool:
    return str(json.loads(members[METADATA])["keras_version"]).startswith("2.")

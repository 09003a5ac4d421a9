"""The optional installs, and what to say when one is missing."""

import importlib.util
import logging
import os
import sys
from typing import Literal

from pocketfed.core.errors import PocketfedError, missing_install

Extra = Literal["server", "workstation", "cluster"]

_MODULES: dict[Extra, tuple[str, ...]] = {
    "server": ("amqtt", "cryptography", "jinja2", "matplotlib", "segno", "tornado"),
    "workstation": ("tensorflow", "tensorflow_federated"),
    "cluster": ("distributed",),
}


def has(extra: Extra) -> bool:
    return all(importlib.util.find_spec(module) for module in _MODULES[extra])


def require(extra: Extra) -> None:
    """Raise a PocketfedError unless `extra` is installed. Call it before TensorFlow is imported."""
    if not has(extra):
        raise missing_install("this", extra)
    if extra == "workstation":
        _choose_keras_backend()
        _quieten_tensorflow()


def _choose_keras_backend() -> None:
    """Run Keras 3 on TensorFlow, whatever the environment or keras.json prefers."""
    if (keras := sys.modules.get("keras")) is None:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
    elif (backend := keras.backend.backend()) != "tensorflow":
        raise PocketfedError(
            f"Keras is already running on {backend}, and pocketfed needs it on TensorFlow; "
            "set KERAS_BACKEND=tensorflow before importing Keras"
        )


def _quieten_tensorflow() -> None:
    """Show only errors, unless the user has chosen a level of their own."""
    if "TF_CPP_MIN_LOG_LEVEL" not in os.environ or os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        for name in "tensorflow", "absl":
            logging.getLogger(name).addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR

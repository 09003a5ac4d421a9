"""The optional installs, and what to say when one is missing."""

import importlib.util
import logging
import os
from typing import Literal

from pocketfed.core.errors import missing_install

Extra = Literal["server", "workstation", "cluster"]

_MODULES: dict[Extra, tuple[str, ...]] = {
    "server": ("amqtt", "cryptography", "jinja2", "matplotlib"),
    "workstation": ("tensorflow", "tensorflow_federated"),
    "cluster": ("distributed",),
}
_THEN_TFF = " && pip install --no-deps tensorflow-federated==0.87.0  # Linux x86-64, Python 3.11"


def has(extra: Extra) -> bool:
    return all(importlib.util.find_spec(module) for module in _MODULES[extra])


def require(extra: Extra) -> None:
    if not has(extra):
        then = _THEN_TFF if extra == "workstation" else ""
        raise missing_install("this", extra, then=then)
    if extra == "workstation":
        _quieten_tensorflow()


def _quieten_tensorflow() -> None:
    """Unless the user has chosen a level of their own."""
    if "TF_CPP_MIN_LOG_LEVEL" not in os.environ or os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        for name in "tensorflow", "absl":
            logging.getLogger(name).addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR

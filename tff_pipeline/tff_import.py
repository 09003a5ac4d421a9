"""Imports TensorFlow Federated on a current TensorFlow. Everything else gets `tff` from here.

TFF 0.87 imports four packages whose required versions no longer install, for features that pocketfed does not
use. Placeholders stand in for them while TFF is imported, and are then taken out of `sys.modules` again.
"""

import atexit
import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

# TensorFlow and Keras look for jax, so they have to load before its placeholder exists.
import tensorflow.keras  # noqa: F401

from pocketfed.core.errors import PocketfedError

__all__ = ["tff"]

_ABSENT = (
    "jax",
    "jax.lib",
    "jax.lib.xla_client",
    "tensorflow_model_optimization.python.core.internal",
    "tensorflow_model_optimization.python.core.internal.tensor_encoding",
    "tensorflow_privacy",
    "vizier",
    "vizier.client",
    "vizier.pyvizier",
)


class _Placeholder(types.ModuleType):
    """Has every attribute while TFF is imported. Later use is an error, so that nothing runs on a mock."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is not self:
            package = self.__name__.partition(".")[0]
            raise PocketfedError(f"this part of TFF needs an old {package}, so pocketfed leaves it out")
        if name == "ShapeDtypeStruct":  # TFF subclasses it.
            return type(name, (), {})
        return sys.modules.get(f"{self.__name__}.{name}") or mock.MagicMock()


@contextlib.contextmanager
def _placeholders() -> Iterator[None]:
    real = {name: sys.modules[name] for name in _ABSENT if name in sys.modules}
    sys.modules.update({name: _Placeholder(name) for name in _ABSENT})
    try:
        yield
    finally:
        for name in _ABSENT:
            del sys.modules[name]
        sys.modules.update(real)


with _placeholders():
    import tensorflow_federated as tff

# TFF's default context fails noisily if it is still installed when Python tears its modules down.
atexit.register(tff.framework.set_default_context, tff.test.create_runtime_error_context())

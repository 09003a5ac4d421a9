"""Opening a .tflite file on whichever small runtime is installed."""

import contextlib
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from pocketfed.models.errors import PocketfedError

Interpreter = Any

_RUNTIMES = ("ai_edge_litert", "tflite_runtime")
_STDERR = 2
_first_load = threading.Lock()


def load_interpreter(content: bytes, *, threads: int = 1) -> Interpreter:
    """An interpreter for `content`, with XNNPACK applied and the first signature's tensors allocated."""
    runtime = installed_runtime()
    # The runtimes announce XNNPACK once in a process, so the lock is taken and never given back.
    quiet = _without_notices() if _first_load.acquire(blocking=False) else contextlib.nullcontext()
    try:
        with quiet:
            interpreter = runtime.Interpreter(
                model_content=content,
                num_threads=threads,
                # The compiler's order of ops keeps memory low, and clustering would change it.
                experimental_disable_delegate_clustering=True,
            )
            interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise PocketfedError(f"LiteRT cannot load the model: {' '.join(str(error).split()):.200}") from error
    return interpreter


def installed_runtime() -> Any:
    for package in _RUNTIMES:
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(f"{package}.interpreter")
    raise PocketfedError("no LiteRT runtime is installed: pip install ai-edge-litert (or tflite-runtime)")


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """Drop the INFO lines that native code prints, and pass on whatever else reaches stderr meanwhile."""
    with contextlib.ExitStack() as stack:
        try:
            original = stack.enter_context(os.fdopen(os.dup(_STDERR), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile())
        except OSError:  # No stderr, or nowhere to write: a stray notice is no reason to stop.
            yield
            return
        sys.stderr.flush()
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STDERR)
            held.seek(0)
            original.writelines(line for line in held if not line.startswith(b"INFO: "))

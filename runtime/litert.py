"""Opening a .tflite file on whichever small runtime is installed, and running server.tflite."""

import contextlib
import importlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError, reporting_shortages

Interpreter = Any
OptimizerState = dict[str, Vector]

_RUNTIMES = ("ai_edge_litert", "tflite_runtime")
_STDERR = 2
# When an allocation fails, LiteRT says nothing at all, or that XNNPACK could not set up its runtime.
_NO_MEMORY = re.compile(r"^$|failed to (create XNNPACK|reshape) runtime|failed to allocate", re.IGNORECASE)
_first_load = threading.Lock()
_chosen_runtime: Any = None


def load_interpreter(content: bytes, *, threads: int = 1) -> Interpreter:
    """An interpreter for `content`, with XNNPACK applied and the first signature's tensors allocated."""
    runtime = installed_runtime()
    # The runtimes announce XNNPACK once in a process, so the lock is taken and never given back.
    quiet = _without_notices() if _first_load.acquire(blocking=False) else contextlib.nullcontext()
    with reporting_faults("LiteRT cannot load the model"), quiet:
        interpreter = runtime.Interpreter(
            model_content=content,
            num_threads=threads,
            # The compiler's order of ops keeps memory low, and clustering would change it.
            experimental_disable_delegate_clustering=True,
        )
        interpreter.allocate_tensors()
    return interpreter


@contextlib.contextmanager
def reporting_faults(context: str) -> Iterator[None]:
    """LiteRT tells a lack of memory from its other faults only in words."""
    with reporting_shortages():
        try:
            yield
        except (ValueError, RuntimeError) as error:
            if _NO_MEMORY.search(str(error)):
                raise MemoryError from error
            raise PocketfedError(f"{context}: {' '.join(str(error).split()):.200}") from error


def use_runtime(runtime: Any) -> None:
    """Takes `runtime.Interpreter` in place of an installed package's, as a browser has to."""
    global _chosen_runtime
    _chosen_runtime = runtime


def installed_runtime() -> Any:
    if _chosen_runtime is not None:
        return _chosen_runtime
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


class ServerStep:
    """The server's update, run from a plan's server.tflite."""

    def __init__(self, graph: bytes) -> None:
        self._interpreter = load_interpreter(graph)
        self._step = self._interpreter.get_signature_runner()

    def apply(
        self, weights: Vector, optimizer: OptimizerState, mean: Vector
    ) -> tuple[Vector, OptimizerState]:
        results = self._step(weights=weights, mean=mean, **optimizer)
        return results["weights"], {name: results[name] for name in optimizer}

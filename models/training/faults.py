"""Reports whatever a user's model raises, or Keras raises about it, as one line with its place."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import keras
import tensorflow as tf

from pocketfed.core.errors import PocketfedError, reporting_shortages
from pocketfed.core.settings import ModelSettings
from pocketfed.models.training.pretrained import pretrained_fault

# Keras and AutoGraph raise an error anew, under one of these headings.
_WRAPPERS = ("Exception encountered when calling", "Could not automatically infer", "in user code:")
# What Keras 3 says about code that was written for Keras 2, and what to write instead.
_KERAS_2_REMEDIES = {
    r"KerasTensor cannot be used as input to a TensorFlow": "use keras.ops, or put the tf call in a layer",
    r"module 'keras\.[\w.]*backend' has no attribute": "use keras.ops in place of keras.backend",
    r"add_weight\(\) got multiple values|Cannot convert '.*' to a shape": "write add_weight(shape=, name=)",
    r"No module named '(tf_keras|(tensorflow\.)?keras\.)": "import from keras, keras.layers or keras.ops",
    r"symbolic `tf.Tensor`.* is not allowed": "use keras.ops.cond, or decorate call() with @tf.function",
    r"Unrecognized keyword arguments|not recognized: \{'lr'": "use Keras 3's name for it, or leave it out",
}


@contextlib.contextmanager
def reporting_faults(settings: ModelSettings, folder: Path) -> Iterator[None]:
    """Turn any exception into a PocketfedError that names the model's file, and the line or the layer."""
    source = str(folder / settings.source[0]) if settings.file else f"model {settings.name!r}"
    with contextlib.ExitStack() as stack:
        if keras.config.is_traceback_filtering_enabled():  # It would drop the frames that tell the layer.
            keras.config.disable_traceback_filtering()
            stack.callback(keras.config.enable_traceback_filtering)
        try:
            with reporting_shortages(), _as_memory_error():
                yield
        except (Exception, SystemExit) as caught:
            chain = _unwrapped(caught)
            if isinstance(error := chain[-1], PocketfedError):
                raise error from None
            if isinstance(error, SyntaxError) and error.filename == source:
                raise PocketfedError(f"{source}, line {error.lineno}: {error.msg}") from error
            raise PocketfedError(f"{source}{_place(chain, source)}: {_describe(error)}") from error


def one_line(error: BaseException, limit: int = 300) -> str:
    """An error's message without Keras's line breaks, terminal colours and dumps of configuration."""
    message = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Full object config")[0]
    return " ".join(message.split())[:limit]


@contextlib.contextmanager
def _as_memory_error() -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as fault:
        raise MemoryError from fault


def _unwrapped(error: BaseException) -> list[BaseException]:
    """`error`, and each error that it only repeats. The original comes last."""
    chain = [error]
    while chain[-1].__context__ and str(chain[-1]).lstrip().startswith(_WRAPPERS):
        chain.append(chain[-1].__context__)
    return chain


def _place(chain: list[BaseException], path: str) -> str:
    frames = [frame for error in chain for frame in traceback.walk_tb(error.__traceback__)]
    lines = [line for frame, line in frames if frame.f_code.co_filename == path]
    # AutoGraph runs a rewritten copy of the code, and gives the original lines in its message.
    lines += re.findall(rf'File "{re.escape(path)}", line (\d+)', str(chain[0]))
    if lines:
        return f", line {lines[-1]}"
    owners = [frame.f_locals.get("self") for frame, _ in frames]
    names = [owner.name for owner in owners if isinstance(owner, keras.Layer) and hasattr(owner, "name")]
    return f", layer {names[-1]!r}" if names else ""


def _describe(error: BaseException) -> str:
    if explanation := pretrained_fault(error):
        return explanation
    message = f"{type(error).__name__}: {one_line(error)}"
    for pattern, remedy in _KERAS_2_REMEDIES.items():
        if re.search(pattern, message):
            return f"{message.split('. ')[0].rstrip('.')}; pocketfed runs Keras 3: {remedy}"
    return message

"""Building a named model, or running the user's own file, with every fault reported in one line."""

import contextlib
import random
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from pocketfed.core.errors import PocketfedError, reporting_shortages
from pocketfed.core.records import suggestion
from pocketfed.core.settings import ModelSettings
from pocketfed.models.training.architectures import NAMED_MODELS
from pocketfed.models.training.project import Project

_WRAPPINGS = ("Exception encountered when calling layer", "in user code:")


def build_model(settings: ModelSettings, project: Project | None) -> keras.Model:
    if project is None:
        return NAMED_MODELS[str(settings.name)]()
    path, function = project.file, settings.source[1]
    if not path.is_file():
        raise PocketfedError(f"model.file: there is no file {path}")
    module = project.run()
    build = getattr(module, function, None)
    if not callable(build):
        raise PocketfedError(f"{path} has no function {function!r}{suggestion(function, vars(module))}")
    model = build()
    if not isinstance(model, keras.Model):
        raise PocketfedError(f"{path}: {function}() must return a Keras model, not {type(model).__name__}")
    return model


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make Keras's initial weights and layer names a function of `seed`, and leave Python's generators be."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.backend.reset_uids()
    keras.utils.set_random_seed(int(np.random.SeedSequence(seed).generate_state(1)[0] >> 1))
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def reporting_faults(settings: ModelSettings, folder: Path) -> Iterator[None]:
    """Turn whatever the user's code raises into one line that gives the file and line."""
    try:
        with reporting_shortages():
            try:
                yield
            except tf.errors.ResourceExhaustedError as fault:
                raise MemoryError from fault
    except (Exception, SystemExit) as caught:
        error = _unwrapped(caught)
        if isinstance(error, PocketfedError) or settings.file is None:
            raise error from None
        path = str(folder / settings.source[0])
        if isinstance(error, SyntaxError) and error.filename == path:
            raise PocketfedError(f"{path}, line {error.lineno}: {error.msg}") from error
        # AutoGraph runs a rewritten copy of a layer's code, and gives the original lines in its message.
        frames = "".join(traceback.format_tb(caught.__traceback__)) + str(caught)
        lines = re.findall(rf'File "{re.escape(path)}", line (\d+)', frames)
        layers = re.findall(r"when calling layer .([^\s]+). \(type", str(caught))
        place = f", line {lines[-1]}" if lines else f", layer {layers[-1]!r}" if layers else ""
        gist = " ".join(str(error).split())
        raise PocketfedError(f"{path}{place}: {type(error).__name__}: {gist:.300}") from error


def _unwrapped(error: BaseException) -> BaseException:
    """Keras and AutoGraph raise an error anew, with the layers that it passed through in its message."""
    while error.__context__ and str(error).lstrip().startswith(_WRAPPINGS):
        error = error.__context__
    return error

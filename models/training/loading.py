"""Builds an experiment's Keras model: a named one, a saved one, or the one that the user's code returns."""

import contextlib
import random
from collections.abc import Iterator
from unittest import mock

import keras
import numpy as np
from keras.src.random import seed_generator
from keras.src.utils.naming import reset_uids

from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import suggestion
from pocketfed.core.settings import ModelSettings
from pocketfed.models.training.architectures import NAMED_MODELS
from pocketfed.models.training.keras_file import is_saved_model, load_saved_model
from pocketfed.models.training.project import Project
from pocketfed.models.training.tf_calls import tf_calls_as_layers


def build_model(settings: ModelSettings, project: Project | None) -> keras.Model:
    if project is None:
        return NAMED_MODELS[str(settings.name)]()
    path, function = project.file, settings.source[1]
    if is_saved_model(path):
        return load_saved_model(path, use_compile=settings.use_compile)
    if not path.is_file():
        raise PocketfedError(f"model.file: there is no file {path}")
    module = project.run()
    build = getattr(module, function, None)
    if not callable(build):
        raise PocketfedError(f"{path} has no function {function!r}{suggestion(function, vars(module))}")
    with tf_calls_as_layers():
        model = build()
    if not isinstance(model, keras.Model):
        is_keras_2 = hasattr(model, "get_weights")
        found = "one of Keras 2; write `import keras`" if is_keras_2 else type(model).__name__
        raise PocketfedError(f"{path}: {function}() must return a Keras model, not {found}")
    return model


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make Keras's initial weights and layer names a function of `seed`, and restore Python's generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    reset_uids()  # The public way, clear_session, would also drop the caller's custom objects.
    keras_seed = int(np.random.SeedSequence(seed).generate_state(1)[0] >> 1)
    keras.utils.set_random_seed(keras_seed)
    try:
        # Keras seeds its initialisers from Python's shared generator, which other threads draw from too.
        with mock.patch.object(seed_generator, "python_random", random.Random(keras_seed)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

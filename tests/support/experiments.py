"""Small experiments on real MNIST images, for tests that start from TensorFlow."""

import numpy as np

import pocketfed
from pocketfed.commands.demo import QUICKSTART
from tests.support.fleets import sample

SMALL_MODEL = """
import keras

def build():
    hidden = [keras.layers.Flatten(), keras.layers.Dense(12, "tanh"), {middle}]
    return keras.Sequential([keras.Input((28, 28, 1)), *hidden, keras.layers.Dense(10)])
"""


def demo_experiment(**changes):
    """Write a key's dot as two underscores."""
    values = {key.replace("__", "."): value for key, value in ({"training__epochs": 1} | changes).items()}
    return pocketfed.read_experiment(QUICKSTART).changed(values)


def unequal_experiment(folder, sizes=(3, 10, 27, 300), *, model=None, **changes):
    """Clients of the given sizes; the 2NN, or with `model` a small one with those layers in its middle."""
    rows, test = sample().examples.take(slice(sum(sizes))), sample().test.take(slice(200))
    owners = np.repeat([f"c{at}" for at in range(len(sizes))], sizes)
    np.savez(folder / "train.npz", x=np.float32(rows.x / 255), y=rows.y, client=owners)
    np.savez(folder / "test.npz", x=np.float32(test.x / 255), y=test.y)
    (folder / "model.py").write_text(SMALL_MODEL.format(middle=model))
    chosen = 'name = "2nn"' if model is None else 'file = "model.py:build"'
    data = 'path = "train.npz"\ntest_path = "test.npz"'
    (folder / "experiment.toml").write_text(
        f"[model]\n{chosen}\n[data]\n{data}\n[training]\nfraction = 1\nrounds = 3\n"
    )
    return pocketfed.read_experiment(folder).changed(
        {key.replace("__", "."): v for key, v in changes.items()}
    )


def flat(tensors):
    return np.concatenate([np.ravel(tensor) for tensor in tensors])


def change_in(run):
    return flat(run.weights()) - flat(run.plan().initial_weights)

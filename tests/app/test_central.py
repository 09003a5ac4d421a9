"""`simulate --central` is plain SGD on the pooled data, whatever else the experiment says."""

import numpy as np
import pytest
import tensorflow as tf

import pocketfed
from pocketfed.cli.main import main
from tests.support.experiments import flat

RATE = 0.5
X = np.random.default_rng(0).normal(size=(60, 3)).astype("f4")
Y = (X[:, 0] > X[:, 1]).astype("i4")
MODEL = "import keras\nbuild = lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])"
EXPERIMENT = f"""
model.file = "model.py"
training = {{rounds = 2, epochs = 2, batch_size = "full", learning_rate = {RATE}, proximal = 0.5}}
server = {{optimizer = "momentum", learning_rate = 0.3}}
"""
DATA = 'data = {path = "points.npz", test_path = "points.npz", scaling = "none", holdout = 0, '


def assert_is_gradient_descent(run):
    kernel, bias = run.plan().initial_weights
    for _ in range(4):
        odds = np.exp(X @ kernel + bias)
        error = (odds / odds.sum(1, keepdims=True) - np.eye(2)[Y]) / len(X)
        kernel, bias = kernel - RATE * X.T @ error, bias - RATE * error.sum(0)
    np.testing.assert_allclose(flat(run.weights()), flat([kernel, bias]), atol=1e-5)


@pytest.fixture
def project(tmp_path):
    np.savez(tmp_path / "points.npz", x=X, y=Y)
    (tmp_path / "model.py").write_text(MODEL)
    return tmp_path


@pytest.mark.parametrize(
    "tables",
    [
        'partition = "dirichlet", alpha = 0.1, imbalance = 1, clients = 5}\ncompression.level = "max"\n'
        "fleet = {simulated_dropout = 0.9, over_selection = 1, min_devices = 5}",
        'partition = "shards", shards_per_client = 1, clients = 30, max_clients = 20}\n'
        "privacy = {epsilon = 1, secure_aggregation = true}",
    ],
    ids=["compressed", "private"],
)
def test_it_is_gradient_descent(project, tables):
    (project / "experiment.toml").write_text(EXPERIMENT + DATA + tables)
    assert main(["simulate", str(project), "--central", "--out", str(project / "run")]) == 0
    assert_is_gradient_descent(pocketfed.Run(project / "run"))


def test_tffs_clients_are_pooled_too(project):
    from pocketfed import tff

    (project / "experiment.toml").write_text(EXPERIMENT)
    clients = tff.simulation.datasets.TestClientData({"a": (X[:20], Y[:20]), "b": (X[20:], Y[20:])})
    test = tf.data.Dataset.from_tensor_slices((X, Y))
    assert_is_gradient_descent(
        pocketfed.simulate(project, project / "run", central=True, clients=clients, test=test)
    )

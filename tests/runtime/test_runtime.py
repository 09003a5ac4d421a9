import keras
import numpy as np
import pytest

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.core.randomness import Epoch
from pocketfed.core.settings import TrainingSettings
from pocketfed.models.compiler.compile import compile_model
from pocketfed.models.training.learner import Learner
from pocketfed.runtime.signatures import Runtime
from tests.support.scores import score_of

RANDOM = np.random.default_rng(0)
DATA = Examples(RANDOM.standard_normal((733, 4), dtype=np.float32), RANDOM.integers(0, 3, 733))
EPOCHS = [Epoch(RANDOM.permutation(733), seed) for seed in (1, 2)]
START = RANDOM.standard_normal(15, dtype=np.float32)


def softmax_regression(**settings):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    learner = Learner(model, TrainingSettings(**settings), DATA)
    return Runtime(compile_model(learner), learner.spec)


@pytest.fixture(scope="module")
def runtime():
    return softmax_regression(proximal=1.0)


def probabilities(weights, x):
    odds = np.exp(x @ weights[:12].reshape(4, 3).astype(np.float64) + weights[12:])
    return odds / odds.sum(1, keepdims=True)


def test_training_is_fedprox_towards_the_anchor(runtime):
    weights, anchor = START.astype(np.float64), np.ones(15, np.float32)
    for epoch in EPOCHS:
        for start in range(0, len(DATA), 10):
            batch = DATA.take(epoch.order[start : start + 10])
            error = (probabilities(weights, batch.x) - np.eye(3)[batch.y]) / len(batch)
            weights -= 0.05 * (np.append(batch.x.T @ error, error.sum(0)) + 0.2 * (weights - anchor))
    seen = []
    trained = runtime.train(
        START, DATA, EPOCHS, learning_rate=0.05, proximal=0.2, anchor=anchor, on_progress=seen.append
    )
    np.testing.assert_allclose(trained.weights, weights, atol=1e-5)
    assert seen == sorted(set(seen)) and seen[-1] == 2 * len(DATA)


@pytest.mark.parametrize("count", [1, 500, 733])
def test_scores_and_predictions(runtime, count):
    data = DATA.take(slice(count))
    expected, score = probabilities(START, data.x), score_of(runtime, START, data)
    np.testing.assert_allclose(runtime.infer(START, data.x), expected, atol=1e-6)
    assert score.loss == pytest.approx(-np.log(expected[np.arange(count), data.y]).mean(), rel=1e-5)
    assert (score.accuracy, score.count) == (np.mean(expected.argmax(1) == data.y), count)


def test_a_call_that_was_stopped_leaves_nothing_behind():
    runtime = softmax_regression(batch_size="full")
    before = runtime.train(START, DATA, EPOCHS, learning_rate=0.1).weights
    with pytest.raises(ZeroDivisionError) as _kept_with_its_traceback:
        runtime.train(START + 1, DATA, EPOCHS, learning_rate=0.1, on_progress=lambda seen: 1 / 0)
    score_of(runtime, START + 2, DATA)
    np.testing.assert_array_equal(runtime.train(START, DATA, EPOCHS, learning_rate=0.1).weights, before)
    with pytest.raises(PocketfedError, match="exported without FedProx"):
        runtime.train(START, DATA, EPOCHS, learning_rate=0.1, proximal=0.1)


def test_divergence_shows_in_the_result(runtime):
    trained = runtime.train(START, DATA, EPOCHS, learning_rate=1e30, proximal=1.0)
    assert not np.isfinite(trained.weights).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Examples(DATA.x[:, :3], DATA.y), r"inputs of shape \(4,\), not \(3,\)"),
        (Examples(DATA.x, DATA.y + 1), "labels from 0 to 2"),
        (Examples(DATA.x, DATA.y[1:]), "733 inputs but 732 labels"),
        (DATA.take(slice(0)), "no examples to train on"),
    ],
)
def test_data_that_does_not_fit_is_refused(runtime, data, message):
    with pytest.raises(PocketfedError, match=message):
        runtime.train(START, data, [Epoch(np.arange(len(data)), 0)], learning_rate=0.1)


def test_a_file_that_is_no_model_is_refused(runtime):
    with pytest.raises(PocketfedError, match="LiteRT cannot load the model"):
        Runtime(b"not a model at all", runtime.spec).evaluate(START, DATA)

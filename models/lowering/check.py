"""Proving a compiled model against Keras before any device gets it."""

import numpy as np

from pocketfed.models.data.examples import Examples, Vector
from pocketfed.models.errors import PocketfedError
from pocketfed.models.plan.runtime import Runtime
from pocketfed.models.rounds.randomness import Epoch
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.reference import keras_step

TOLERANCE = 1e-3
_ROWS = 6
_ATTEMPTS = 4
_SEED = 1


def check_model(learner: Learner, content: bytes, sample: Examples) -> None:
    """Raises a PocketfedError unless LiteRT trains and scores `sample` as Keras does.

    Rounding can tip a ReLU or a max-pool that is on the edge, and so change a gradient. That is a matter of
    particular examples, while a wrong graph is wrong on all of them: so one batch that agrees is enough.
    """
    runtime = Runtime(content, learner.spec)
    weights = learner.spec.flatten(learner.initial_weights)
    labelled = np.flatnonzero(learner.spec.labels_per_example(sample.y))
    if len(labelled) == 0:
        raise PocketfedError("the examples have no labels but padding")
    # Short of a whole batch, to show that spare rows change nothing.
    size = learner.training.batch_for(_ROWS + 1)
    size = min(size - (size > 2), len(labelled))
    for attempt in range(_ATTEMPTS):
        batch = sample.take(labelled.take(np.arange(size) + attempt * size, mode="wrap"))
        if (fault := _disagreement(learner, runtime, weights, batch)) is None:
            return
    raise PocketfedError(f"the compiled model disagrees with Keras: {fault}")


def _disagreement(learner: Learner, runtime: Runtime, weights: Vector, batch: Examples) -> str | None:
    expected = keras_step(learner, weights, batch, seed=_SEED)
    if not (np.isfinite(expected.loss) and np.isfinite(expected.gradient).all()):
        raise PocketfedError(
            "the model's first loss or gradient is not finite; check its layers and the data"
        )
    # A step far longer than the weights, so that their rounding does not hide it.
    rate = float(1e3 * (1 + np.abs(weights).max()) / max(np.abs(expected.gradient).max(), 1e-20))
    trained = runtime.train(weights, batch, [Epoch(np.arange(len(batch)), _SEED)], learning_rate=rate)
    wanted, found = expected.update(rate).astype(np.float64), trained.weights.astype(np.float64) - weights
    for index, place in learner.spec.layout().items():
        tensor = learner.spec.tensors[index]
        # Some gradients are zero but for rounding, such as that of a bias before a normalisation.
        floor = 1e-2 * np.abs(wanted if tensor.role == "trainable" else weights[place]).max()
        error = np.abs(found[place] - wanted[place]).max(initial=0)
        if not error <= TOLERANCE * (scale := np.abs(wanted[place]).max(initial=0) + floor):
            return f"the update of {tensor.name} is off by {error / scale:.1e} of its size"
    scores = (learner.evaluate(weights, batch).loss, runtime.evaluate(weights, batch).loss)
    for what, (keras_loss, loss) in {"training": (expected.loss, trained.loss), "test": scores}.items():
        if not np.isclose(loss, keras_loss, rtol=TOLERANCE, atol=1e-5):
            return f"its {what} loss is {loss:.6g}, not {keras_loss:.6g}"
    return None

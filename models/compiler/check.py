"""Checks that a compiled model trains as Keras does, before any device gets it.

Rounding can change which side a ReLU or a max-pool takes, and so change a gradient. In a small model that
happens only on some examples, while a wrong graph is wrong on all of them, so one batch that agrees is
enough. In a large model it happens in every batch, so each tensor may also be off by a multiple of the amount
by which Keras's own update changes when the weights are perturbed by a rounding error.
"""

import numpy as np

from pocketfed.core.arrays import Array, Examples, Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.core.randomness import Epoch, uniforms
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.reference import Reference
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.signatures import Runtime

_TOLERANCE, _MAX_TOLERANCE = 1e-3, 0.1
_PERTURBATION, _NOISE_MARGIN = 4e-6, 4
_ROWS = 6
_ATTEMPTS = 4
_SEED = 1


def check_model(learner: Learner, content: bytes, sample: Examples) -> None:
    """Raises a PocketfedError unless LiteRT trains and evaluates `sample` as Keras does."""
    runtime, reference = Runtime(content, learner.spec), Reference(learner, _SEED)
    labelled = np.flatnonzero(learner.spec.labels_per_example(sample.y))
    if len(labelled) == 0:
        raise PocketfedError("the examples have no labels but padding")
    # Short of a whole batch, to show that spare rows change nothing.
    size = learner.training.batch_for(_ROWS + 1)
    size = min(size - (size > 2), len(labelled))
    for attempt in range(_ATTEMPTS):
        batch = sample.take(labelled.take(np.arange(size) + attempt * size, mode="wrap"))
        if (fault := _disagreement(learner, runtime, reference, batch)) is None:
            return
    raise PocketfedError(f"the compiled model disagrees with Keras: {fault}")


def _disagreement(learner: Learner, runtime: Runtime, reference: Reference, batch: Examples) -> str | None:
    """Describes how LiteRT's step on `batch` differs from Keras's, or returns None if they agree."""
    spec = learner.spec
    weights = spec.flatten(learner.initial_weights)
    expected = reference.step(weights, batch)
    if not (np.isfinite(expected.loss) and np.isfinite(expected.gradient).all()):
        raise PocketfedError(
            "the model's first loss or gradient is not finite; check its layers and the data"
        )
    # A step long enough to stand out from the weights' rounding, whatever the experiment's rate.
    length = 0.1 * max(np.abs(weights[: spec.trainable_size]).max(), 0.1)
    rate = float(length / max(np.abs(expected.gradient).max(), 1e-20))
    trained = runtime.train(weights, batch, [Epoch(np.arange(len(batch)), _SEED)], learning_rate=rate)
    wanted = expected.update(rate)
    errors = _relative_errors(spec, weights, trained.weights - weights, wanted)
    if not errors.max() <= _TOLERANCE:
        perturbed = weights * (1 + _PERTURBATION * (2 * uniforms(spec.size, "nudge") - 1))
        perturbed_update = reference.step(perturbed.astype(np.float32), batch).update(rate)
        noise = _relative_errors(spec, weights, perturbed_update, wanted)
        excess = errors / np.minimum(_TOLERANCE + _NOISE_MARGIN * noise, _MAX_TOLERANCE)
        if not excess.max() <= 1:
            name = spec.tensors[list(spec.layout())[excess.argmax()]].name
            return f"the update of {name} is off by {errors[excess.argmax()]:.1e} of its size"
    labels = learner.spec.labels_per_example(batch.y).sum()
    scores = [float(each.evaluate(weights, batch)["loss"].sum() / labels) for each in (learner, runtime)]
    for what, (keras_loss, loss) in {"training": (expected.loss, trained.loss), "test": scores}.items():
        if not np.isclose(loss, keras_loss, rtol=_TOLERANCE, atol=1e-5):
            return f"its {what} loss is {loss:.6g}, not {keras_loss:.6g}"
    return None


def _relative_errors(spec: ModelSpec, weights: Vector, found: Vector, wanted: Vector) -> Array:
    """Each tensor's distance from its wanted update, relative to that update's length.

    Some updates are zero but for rounding, such as a bias's before a normalisation. Those only have to be
    small beside what is usual in their role.
    """
    gaps = np.maximum(np.abs(found - wanted) - np.spacing(np.abs(weights)), 0)
    usual = {
        "trainable": _root_mean_square(wanted[: spec.trainable_size]),
        "statistic": _root_mean_square(wanted[spec.trainable_size :]) + 1e-2,
    }
    errors = []
    for index, span in spec.layout().items():
        own, others = _root_mean_square(wanted[span]), usual[spec.tensors[index].role]
        scale = own + 1e-2 * others if own > 1e-3 * others else 10 * others
        errors.append(_root_mean_square(gaps[span]) / (scale + 1e-30))
    return np.array(errors)


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).sum() / max(values.size, 1)))

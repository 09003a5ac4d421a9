"""Checks that a compiled model trains as Keras does, before any device gets it.

Rounding can change which side a ReLU or a max-pool takes, and so change a gradient. In a small model that
happens only on some examples, while a wrong graph is wrong on all of them, so one batch that agrees is
enough. In a large model it happens in every batch, so each tensor may also be off by a multiple of the amount
by which Keras's own update changes when the weights are perturbed by a rounding error.

One step is checked closely. A run of steps, whose errors compound, then shows more loosely that steps chain
within a call and between calls, with the optimizer's state and FedProx's pull.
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
_CHAINED_TOLERANCE, _MAX_CHAINED_TOLERANCE = 1e-2, 0.3
_PERTURBATION, _NOISE_MARGIN = 4e-6, 4
_ONLY_ROUNDING, _ROUNDING_MARGIN = 0.1, 10
_ROWS = 6
_ATTEMPTS = 4
_SEED = 1
_REMEDY = (
    "freeze or replace that layer. If the model has custom layers or losses, see that they treat each "
    "example on its own"
)


def check_model(learner: Learner, content: bytes, sample: Examples) -> None:
    """Raises a PocketfedError unless LiteRT trains and evaluates `sample` as Keras does."""
    runtime, reference = Runtime(content, learner.spec), Reference(learner, _SEED)
    labelled = np.flatnonzero(learner.spec.labels_per_example(sample.y))
    if len(labelled) == 0:
        raise PocketfedError("the examples have no labels but padding")
    # Short of a whole batch, to show that spare rows change nothing.
    size = learner.training.batch_for(_ROWS + 1)
    size = min(size - (size > 2), len(labelled))
    for steps in (1, max(3, runtime.steps_per_call + 1)):
        for attempt in range(_ATTEMPTS):
            rows = labelled.take(np.arange(size * steps) + attempt * size, mode="wrap")
            fault = _disagreement(learner, runtime, reference, sample.take(rows), steps)
            if fault is None:
                break
        else:
            raise PocketfedError(f"the compiled model disagrees with Keras: {fault}; {_REMEDY}")


def _disagreement(
    learner: Learner, runtime: Runtime, reference: Reference, examples: Examples, steps: int
) -> str | None:
    """Describes how LiteRT's `steps` steps on `examples` differ from Keras's, or is None if they agree."""
    spec, training = learner.spec, learner.training
    weights = spec.flatten(learner.initial_weights)
    orders = np.split(np.arange(len(examples)), steps)
    batches = [examples.take(order) for order in orders]
    first = reference.step(weights, batches[0])
    if not (np.isfinite(first.loss) and np.isfinite(first.gradient).all()):
        raise PocketfedError(
            "the model's first loss or gradient is not finite; check its layers and the data"
        )
    rate, proximal = _rate_and_proximal(learner, weights, first.gradient, steps)
    epochs = [Epoch(order, _SEED) for order in orders]
    trained = runtime.train(weights, examples, epochs, learning_rate=rate, proximal=proximal)
    wanted = reference.train(weights, batches, learning_rate=rate, proximal=proximal)
    is_compared = np.ones(spec.size, bool)
    if training.is_adaptive:  # It makes a whole step even of a gradient that is only rounding.
        is_compared[: spec.trainable_size] = np.abs(first.gradient) > 1e-3 * _root_mean_square(first.gradient)

    def errors_of(update: Vector) -> Array:
        return _relative_errors(spec, weights, np.where(is_compared, update, wanted), wanted)

    least, most = (_TOLERANCE, _MAX_TOLERANCE) if steps == 1 else (_CHAINED_TOLERANCE, _MAX_CHAINED_TOLERANCE)
    errors = errors_of(trained.weights - weights)
    if not errors.max() <= least:
        perturbed = (weights * (1 + _PERTURBATION * (2 * uniforms(spec.size, "nudge") - 1))).astype(
            np.float32
        )
        noise = errors_of(reference.train(perturbed, batches, learning_rate=rate, proximal=proximal))
        allowed = np.minimum(least + _NOISE_MARGIN * noise, most)
        # Batch normalisation can magnify the rounding in a gradient that is really zero until it looks real.
        is_rounding = noise > _ONLY_ROUNDING
        if is_rounding.mean() < 0.5:
            allowed[is_rounding] = _ROUNDING_MARGIN * noise[is_rounding]
        excess = errors / allowed
        if not excess.max() <= 1:
            name = spec.tensors[list(spec.layout())[excess.argmax()]].name
            after = f" after {steps} steps" * (steps > 1)
            return f"the update of {name} is off by {errors[excess.argmax()]:.1e} of its size{after}"
    if steps > 1:
        return None
    labels = spec.labels_per_example(examples.y).sum()
    scores = [float(each.evaluate(weights, examples)["loss"].sum() / labels) for each in (learner, runtime)]
    for what, (keras_loss, loss) in {"training": (first.loss, trained.loss), "test": scores}.items():
        if not np.isclose(loss, keras_loss, rtol=_TOLERANCE, atol=1e-5):
            return f"its {what} loss is {loss:.6g}, not {keras_loss:.6g}"
    return None


def _rate_and_proximal(
    learner: Learner, weights: Vector, gradient: Vector, steps: int
) -> tuple[float, float]:
    """Whatever the experiment's are: steps that stand out from rounding, and a pull that changes them."""
    training = learner.training
    length = (0.1 if steps == 1 else 0.01) * max(np.abs(weights[: len(gradient)]).max(), 0.1)
    rate = float(0.05 * length if training.is_adaptive else length / max(np.abs(gradient).max(), 1e-20))
    if decay := training.option("weight_decay"):
        rate = min(rate, 0.01 / decay)
    pull = _root_mean_square(gradient) if training.is_adaptive else 1.0
    return rate, 0.3 * pull / rate if training.proximal else 0.0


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

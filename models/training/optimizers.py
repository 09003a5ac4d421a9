"""The clients' optimizers, with Keras's formulas, as one traced graph from gradients to updates.

Plain SGD needs none of this: its step scales the gradient as it computes it.
"""

from collections.abc import Callable, Mapping

import keras
import tensorflow as tf

from pocketfed.core.settings import TrainingSettings
from pocketfed.models.training.pure_graph import PureGraph, Tensors
from pocketfed.runtime.model_spec import ModelSpec

STATE = "state_"

Constraint = Callable[[tf.Tensor], tf.Tensor]


def constraints_of(model: keras.Model) -> dict[int, Constraint]:
    """The constraints of the trainable weights, by their index in `model.weights`."""
    trainable = set(map(id, model.trainable_weights))
    weights = enumerate(model.weights)
    return {at: each.constraint for at, each in weights if id(each) in trainable and each.constraint}


def trace_optimizer(
    spec: ModelSpec, training: TrainingSettings, constraints: Mapping[int, Constraint]
) -> PureGraph:
    """Trace one step: clipping, weight decay, the optimizer's rule and the constraints, in Keras's order.

    Inputs: `weight_I` and `gradient_I` for each trainable tensor I; `learning_rate`; `ends_batch`, 1 to take
    the step and 0 to change nothing; and each `state_NAME`, which is zero when a round starts.
    Outputs: `update_I`, to be added to `weight_I`, and each `state_NAME` after the step.
    """
    shapes = {index: each.shape for index, each in enumerate(spec.tensors) if each.role == "trainable"}

    def optimize(inputs: Tensors) -> Tensors:
        step, updates = _Step(training, inputs), {}
        gradients = _clipped({index: inputs[f"gradient_{index}"] for index in shapes}, training)
        for index, gradient in gradients.items():
            weight, update = inputs[f"weight_{index}"], step.update(index, gradient)
            if decay := training.option("weight_decay"):
                update -= weight * (decay * step.rate)
            if index in constraints:
                update = (constraints[index](weight + update) - weight) * step.taken
            updates[f"update_{index}"] = update
        return updates | step.state

    inputs = {"learning_rate": (), "ends_batch": ()} | dict.fromkeys(_corrections(training), ())
    for prefix in ("weight", "gradient", *(STATE + slot for slot in _slots(training))):
        inputs |= {f"{prefix}_{index}": shape for index, shape in shapes.items()}  # type: ignore[misc]
    return PureGraph.trace(optimize, {name: tf.TensorSpec(shape) for name, shape in inputs.items()})


def _slots(training: TrainingSettings) -> list[str]:
    """What the optimizer keeps for each weight."""
    slots = {
        "momentum": training.is_adam or training.option("momentum"),
        "square": training.is_adaptive,
        "peak": training.option("amsgrad"),
    }
    return [name for name, is_kept in slots.items() if is_kept]


def _corrections(training: TrainingSettings) -> dict[str, float]:
    """Adam's two bias corrections, 1 - beta ** steps, each with its beta."""
    return {STATE + key: training.option(key) for key in ("beta_1", "beta_2") if training.is_adam}


class _Step:
    """`taken` scales the coefficients, so a step that is left out costs no extra pass over the weights."""

    def __init__(self, training: TrainingSettings, inputs: Tensors) -> None:
        self._training, self.taken = training, inputs["ends_batch"]
        self.rate = inputs["learning_rate"] * self.taken
        self.state = {name: tensor for name, tensor in inputs.items() if name.startswith(STATE)}
        if corrections := _corrections(training):
            first, second = (1 - beta + beta * inputs[name] for name, beta in corrections.items())
            self._corrected_rate = self.rate * tf.sqrt(second) / first
            for name, beta in corrections.items():
                self._average(name, 1.0, beta)

    def update(self, index: int, gradient: tf.Tensor) -> tf.Tensor:
        training, option = self._training, self._training.option
        momentum, square, peak = (f"{STATE}{slot}_{index}" for slot in ("momentum", "square", "peak"))
        if training.is_adam:
            mean = self._average(momentum, gradient, option("beta_1"))
            variance = self._average(square, gradient * gradient, option("beta_2"))
            if option("amsgrad"):
                variance = self.state[peak] = tf.maximum(self.state[peak], variance)
            return mean * -self._corrected_rate / (tf.sqrt(variance) + option("epsilon"))
        descent = gradient * -self.rate
        if training.optimizer == "rmsprop":
            descent /= tf.sqrt(self._average(square, gradient * gradient, option("rho")) + option("epsilon"))
        if not option("momentum"):
            return descent
        kept = option("momentum") * self.taken
        velocity = self.state[momentum] = self.state[momentum] * (kept + (1 - self.taken)) + descent
        return velocity * kept + descent if option("nesterov") else velocity * self.taken

    def _average(self, name: str, value: tf.Tensor | float, decay: float) -> tf.Tensor:
        self.state[name] += (value - self.state[name]) * ((1 - decay) * self.taken)
        return self.state[name]


def _clipped(gradients: dict[int, tf.Tensor], training: TrainingSettings) -> dict[int, tf.Tensor]:
    if limit := training.clipvalue:
        return {index: tf.clip_by_value(each, -limit, limit) for index, each in gradients.items()}
    if not (limit := training.clipnorm or training.global_clipnorm):
        return gradients
    squares = {index: tf.reduce_sum(each * each) for index, each in gradients.items()}
    if training.global_clipnorm:
        squares = dict.fromkeys(squares, tf.add_n(list(squares.values())))
    return {at: each * (limit / tf.maximum(tf.sqrt(squares[at]), limit)) for at, each in gradients.items()}

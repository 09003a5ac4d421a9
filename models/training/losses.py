"""A loss from `compile()`, as a function of a model's outputs and of labels that are class numbers."""

import dataclasses
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from keras.src.losses.losses import LossFunctionWrapper

from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import Task
from pocketfed.models.training.batch_losses import MixesExamplesError, per_example

# These mean nothing for labels that have been shifted to a mean of zero.
NEED_RAW_LABELS = ("mean_absolute_percentage_error", "mean_squared_logarithmic_error", "poisson")
_OF_QUANTITIES = ("mean_squared_error", "mean_absolute_error", "huber", "log_cosh", *NEED_RAW_LABELS)
_HINGE_LABELS = "keras.src.losses.losses.convert_binary_labels_to_hinge"
_TASK_LOSSES = {
    "sparse_categorical_crossentropy": ("classification", "tokens"),
    "categorical_crossentropy": ("classification", "tokens"),
    "binary_crossentropy": ("binary",),
    "mean_squared_error": ("regression",),
}


@dataclass(frozen=True)
class CompiledLoss:
    loss: keras.Loss
    weight: float = 1.0
    takes_one_hot: bool = False

    @classmethod
    def of(cls, identifier: Any, weight: float) -> "CompiledLoss":
        loss = keras.losses.get(identifier)
        compiled = cls(loss if isinstance(loss, keras.Loss) else LossFunctionWrapper(loss), weight)
        if type(compiled.loss).__call__ is not keras.Loss.__call__:
            raise PocketfedError(f"the loss {compiled.name} overrides __call__(); define call() instead")
        if compiled.loss.reduction not in ("sum_over_batch_size", "mean"):
            raise PocketfedError(
                f"the loss {compiled.name} has reduction={compiled.loss.reduction!r}, "
                "but devices take the mean; leave `reduction` out"
            )
        return compiled

    @property
    def name(self) -> str:
        return str(getattr(self._definition, "__name__", type(self._definition).__name__))

    @property
    def is_from_keras(self) -> bool:
        return str(getattr(self._definition, "__module__", "")).startswith("keras.")

    @property
    def is_of_quantities(self) -> bool:
        return self.is_from_keras and self.name in _OF_QUANTITIES

    def for_task(self, task: Task, shape: tuple[int, ...], link: str) -> "CompiledLoss | None":
        """This loss for outputs of `shape`, or None if it is the task's own, which compiles to less."""
        options = getattr(self.loss, "_fn_kwargs", {})
        if self.is_from_keras and "crossentropy" in self.name:
            if task != "regression" and link == "none" and not options.get("from_logits"):
                raise PocketfedError(
                    f"the loss {self.name} takes probabilities, but the model ends in no softmax or sigmoid; "
                    "add one, or give the loss from_logits=True"
                )
            if task in ("binary", "regression") and "sparse" in self.name:
                raise PocketfedError(f"the loss {self.name} needs one output for each class")
        is_plain = not options.get("label_smoothing") and options.get("ignore_class") is None
        is_plain &= self.weight == 1 and options.get("axis", -1) == -1
        if self.is_from_keras and is_plain and task in _TASK_LOSSES.get(self.name, ()):
            return None
        if task in ("binary", "regression"):
            return self
        # No axis is as long as the batch, so class numbers cannot pass for one-hot labels by broadcasting.
        rows = next(rows for rows in range(2, len(shape) + 3) if rows not in shape)
        try:
            specs = tf.TensorSpec((rows, *shape[:-1])), tf.TensorSpec((rows, *shape))
            tf.function(self._call, autograph=False).get_concrete_function(*specs)
        except ValueError:
            return dataclasses.replace(self, takes_one_hot=True)
        return self

    def __call__(self, outputs: tf.Tensor, y: tf.Tensor, batch_size: tf.Tensor | float) -> tf.Tensor:
        """A row of losses for each example. `y` has the shape of `outputs`, or lacks its last axis."""
        labels = tf.one_hot(y, outputs.shape[-1]) if self.takes_one_hot else tf.cast(y, tf.float32)
        losses = tf.cast(self._call(labels, outputs), tf.float32)
        try:
            if losses.shape.rank == 0 and tf.is_symbolic_tensor(losses):
                losses = per_example(losses, outputs, batch_size)
            if losses.shape.rank == 0 or losses.shape[0] is not None:
                raise MixesExamplesError
        except MixesExamplesError:
            raise PocketfedError(
                f"the loss {self.name} mixes the examples of a batch, which devices cannot; "
                "have it return one value for each example, as with axis=-1"
            ) from None
        return losses * self.weight

    def _call(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        # Keras's hinge losses branch on whether a batch's labels are 0 and 1 or -1 and 1. Devices cannot.
        with mock.patch(_HINGE_LABELS, lambda y: y - tf.cast(tf.equal(y, 0), y.dtype)):
            return self.loss.call(labels, outputs)

    @property
    def _definition(self) -> Any:
        """The function or the class that computes it."""
        is_wrapper = type(self.loss).call is LossFunctionWrapper.call
        return self.loss.fn if is_wrapper else type(self.loss)

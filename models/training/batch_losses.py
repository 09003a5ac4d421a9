"""Turns a loss that is one number for a whole batch into one for each example.

A device pads short batches, takes large ones in parts and evaluates in blocks, so it needs each example's own
loss. Losses as people write them are sums and means over the batch, scaled and added up. Those are found in
the traced graph and built again with the batch's axis left in.
"""

import operator
from collections.abc import Callable

import tensorflow as tf

_SUMS: dict[str, Callable[..., tf.Tensor]] = {
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Neg": operator.neg,
    "AddN": lambda *terms: sum(terms),
    **dict.fromkeys(("Identity", "Cast", "Reshape", "Squeeze", "Sum", "Mean"), lambda value, *_: value),
}
_PRODUCTS = {"Mul": operator.mul, "RealDiv": operator.truediv, "DivNoNan": operator.truediv}


class MixesExamplesError(Exception):
    """The loss is not a sum or a mean of what each example gives alone."""


def per_example(loss: tf.Tensor, source: tf.Tensor, batch_size: tf.Tensor | float) -> tf.Tensor:
    """A loss for each row of `source`, whose mean over a batch of `batch_size` examples is that batch's.

    A `loss` that does not depend on the examples stays a scalar.
    """
    if not _depends_on(loss, source):
        return loss
    rows, size = tf.shape(source)[0], tf.convert_to_tensor(batch_size, tf.float32)

    def rebuilt(tensor: tf.Tensor) -> tf.Tensor:
        op = tensor.op
        if not _depends_on(tensor, source):
            return tensor
        if tensor.dtype.is_integer:
            return tf.cast(resized(tensor), tf.float32)
        if tensor.shape.rank != 0:
            raise MixesExamplesError
        if op.type in ("Sum", "Mean") and op.inputs[0].shape.rank and op.inputs[0].shape[0] is None:
            values = tf.reshape(op.inputs[0], [rows, -1])
            return tf.reduce_mean(values, 1) if op.type == "Mean" else tf.reduce_sum(values, 1) * size
        if op.type in _SUMS:
            return _SUMS[op.type](*map(rebuilt, op.inputs))
        if op.type in _PRODUCTS:
            left, right = map(rebuilt, op.inputs)
            if right.shape.rank == 0 or (op.type == "Mul" and left.shape.rank == 0):
                return _PRODUCTS[op.type](left, right)
        raise MixesExamplesError

    def resized(count: tf.Tensor) -> tf.Tensor:
        """A number that follows from shapes, as it is for the whole batch."""
        op = count.op
        if not _depends_on(count, source):
            return count
        if op.type in ("Shape", "Size"):
            if op.inputs[0].shape[0] is not None:
                return count
            whole = count // tf.cast(rows, count.dtype) * tf.cast(size + 0.5, count.dtype)
            return whole if op.type == "Size" else tf.concat([whole[:1], count[1:]], 0)
        if not count.dtype.is_integer or op is source.op:
            raise MixesExamplesError
        inputs, dtypes = list(map(resized, op.inputs)), [each.dtype for each in op.outputs]
        copy = op.graph.create_op(op.type, inputs, dtypes, attrs=dict(op.node_def.attr))
        return copy.outputs[count.value_index]

    return rebuilt(loss)


def _depends_on(tensor: tf.Tensor, source: tf.Tensor) -> bool:
    waiting, seen = [tensor.op], set()
    while waiting and source.op not in seen:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting.extend(earlier.op for earlier in op.inputs)
    return source.op in seen

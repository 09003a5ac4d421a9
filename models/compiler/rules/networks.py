"""Rules for convolution, pooling, biases and normalisation, and for their gradients."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from pocketfed.models.compiler.ir import convolution, winograd
from pocketfed.models.compiler.ir.arithmetic import reduce_mean, reduce_sum, sign, unary
from pocketfed.models.compiler.ir.convolution import SlidingWindow, gather_pixels, scatter_add
from pocketfed.models.compiler.ir.graph import Op, UnsupportedError, Value, constant, emit
from pocketfed.models.compiler.ir.shaping import concatenate, pad_axis, replace_axis, reshape, transpose
from pocketfed.models.compiler.rules import RULES, rule

_LOWEST_FLOAT = float(np.finfo(np.float32).min)


def _window(image: Sequence[int], kernel: Sequence[int], attributes: dict[str, Any]) -> SlidingWindow:
    """Reads an op's window from its attributes, and refuses the layouts that devices cannot train."""
    if attributes["data_format"] != "NHWC":
        raise UnsupportedError('puts channels first; use data_format="channels_last"')
    if len(kernel) == 4 and kernel[2] != image[3]:
        raise UnsupportedError("convolves in groups; use keras.layers.Conv2D or keras.ops.conv for that")
    names = ("strides", "padding", "dilations", "explicit_paddings")
    return SlidingWindow.of(image, kernel, **{name: attributes[name] for name in names if name in attributes})


def _algorithm(window: SlidingWindow, kernel: Sequence[int], attributes: dict[str, Any]) -> ModuleType:
    """Chooses the module that convolves with a kernel that is being trained."""
    return winograd if not attributes["exact"] and winograd.is_faster(window, *kernel[2:]) else convolution


def _copies_patches(kernel: Value) -> bool:
    """Whether a kernel is the identity matrix, with which Keras extracts patches."""
    filters = kernel.shape[3]
    is_square = kernel.is_constant and kernel.size == filters**2
    return is_square and np.array_equal(kernel.data.reshape(filters, filters), np.eye(filters))


@rule("Conv2D")
def _convolve(x: Value, kernel: Value, **attributes: Any) -> Any:
    window = _window(x.shape, kernel.shape, attributes)
    if _copies_patches(kernel):
        return reshape(gather_pixels(x, window.table), (x.shape[0], *window.output_shape, -1))
    algorithm = convolution if kernel.is_constant else _algorithm(window, kernel.shape, attributes)
    return algorithm.convolve(x, kernel, window)


@rule("Conv2DBackpropInput")
def _input_gradient(shape: Value, kernel: Value, grad: Value, **attributes: Any) -> Any:
    window = _window(shape.ints(), kernel.shape, attributes)
    algorithm = convolution if kernel.is_constant else _algorithm(window, kernel.shape, attributes)
    return algorithm.input_gradient(grad, kernel, window)


@rule("Conv2DBackpropFilter")
def _kernel_gradient(x: Value, shape: Value, grad: Value, **attributes: Any) -> Any:
    window = _window(x.shape, shape.ints(), attributes)
    return _algorithm(window, shape.ints(), attributes).kernel_gradient(x, grad, window)


def _pooling_window(image: Sequence[int], attributes: dict[str, Any]) -> SlidingWindow:
    window = _window(image, attributes["ksize"][1:3], attributes)
    if attributes["padding"] == "EXPLICIT" or attributes["ksize"][3] != 1:
        raise UnsupportedError("pools across channels or with explicit padding; use Keras's pooling layers")
    return window


def _pool(op: Op, x: Value, attributes: dict[str, Any]) -> Value:
    window = _pooling_window(x.shape, attributes)
    options = {"padding": convolution.PADDING_CODES[attributes["padding"]]}
    options.update(strideH=window.rows.stride, filterHeight=window.rows.kernel)
    options.update(strideW=window.columns.stride, filterWidth=window.columns.kernel)
    return emit(op, [x], (x.shape[0], *window.output_shape, x.shape[3]), x.dtype, **options)


@rule("MaxPoolGrad")
def _max_pool_grad(x: Value, y: Value, grad: Value, **attributes: Any) -> Value:
    """Gives each window's gradient to the first of its pixels that holds the maximum, as TensorFlow does."""
    window = _pooling_window(x.shape, attributes)
    y, remaining = (reshape(each, (x.shape[0], -1, x.shape[3])) for each in (y, grad))
    shares = []
    for pixels in window.table.T[:-1]:
        passed_on = remaining * sign(y - gather_pixels(x, pixels, _LOWEST_FLOAT))
        shares.append(remaining - passed_on)
        remaining = passed_on
    terms = concatenate([*shares, remaining], 1)
    return reshape(scatter_add(terms, window.table.T, window.input_pixels), x.shape)


@rule("AvgPoolGrad")
def _average_pool_grad(shape: Value, grad: Value, **attributes: Any) -> Value:
    window = _pooling_window(shape.ints(), attributes)
    share = constant(1 / (window.table < window.input_pixels).sum(axis=1, keepdims=True), np.float32)
    shares = reshape(grad, (grad.shape[0], -1, grad.shape[3])) * share
    sources = np.indices(window.table.shape)[0]
    return reshape(scatter_add(shares, window.table, window.input_pixels, sources), shape.ints())


@rule("SpaceToBatchND")
def _space_to_batch(x: Value, blocks: Value, margins: Value) -> Value:
    """Moves blocks of pixels to the batch axis, which is how TensorFlow dilates a convolution."""
    for axis, block in reversed(list(enumerate(blocks.ints(), start=1))):
        x = pad_axis(x, axis, *margins.data[axis - 1].tolist())
        shape = (-1, *replace_axis(x.shape, axis, x.shape[axis] // block)[1:])
        x = reshape(transpose(reshape(x, (-1, block, math.prod(x.shape[axis + 1 :]))), (1, 0, 2)), shape)
    return x


@rule("BatchToSpaceND")
def _batch_to_space(x: Value, blocks: Value, crops: Value) -> Value:
    for axis, block in enumerate(blocks.ints(), start=1):
        shape = (-1, *replace_axis(x.shape, axis, x.shape[axis] * block)[1:])
        x = reshape(transpose(reshape(x, (block, -1, math.prod(x.shape[axis + 1 :]))), (1, 0, 2)), shape)
        x = pad_axis(x, axis, *(-crops.data[axis - 1]).tolist())
    return x


def _non_channel_axes(x: Value, data_format: str) -> list[int]:
    return [axis for axis in range(x.rank) if axis != (1 if data_format.startswith("NC") else x.rank - 1)]


def _per_channel(vector: Value, x: Value, data_format: str) -> Value:
    """Reshapes a vector with one element for each channel so that it broadcasts against `x`."""
    return reshape(vector, [-1] + [1] * (x.rank - 2 if data_format.startswith("NC") else 0))


@rule("FusedBatchNormV3")
def _batch_norm(x: Value, *vectors: Value, epsilon: float, data_format: str, is_training: bool) -> Any:
    """Normalises `x`. LayerNormalization runs this op in training mode, BatchNormalization in inference."""
    scale, offset, mean, variance = (_per_channel(v, x, data_format) if v.size else v for v in vectors)
    if is_training:
        axes = _non_channel_axes(x, data_format)
        mean = _per_channel(reduce_mean(x, axes), x, data_format)
        variance = _per_channel(reduce_mean((x - mean) * (x - mean), axes), x, data_format)
    y = (x - mean) * (unary(Op.RSQRT, variance + epsilon) * scale) + offset
    statistics = [reshape(mean, [-1]), reshape(variance, [-1])]
    return [y, *statistics, *statistics, constant(0, np.float32)]


@rule("FusedBatchNormGradV3")
def _batch_norm_grad(
    grad: Value, x: Value, *vectors: Value, epsilon: float, data_format: str, is_training: bool
) -> list[Value]:
    scale, mean, variance = (_per_channel(each, x, data_format) for each in vectors[:3])
    axes, inverse_std = _non_channel_axes(x, data_format), unary(Op.RSQRT, variance + epsilon)
    normalised = (x - mean) * inverse_std
    scale_grad, offset_grad = reduce_sum(grad * normalised, axes), reduce_sum(grad, axes)
    if is_training:
        grad -= _per_channel(offset_grad * (offset_grad.size / x.size), x, data_format)
        grad -= normalised * _per_channel(scale_grad * (scale_grad.size / x.size), x, data_format)
    return [grad * (inverse_std * scale), scale_grad, offset_grad]


RULES |= {
    "AvgPool": lambda x, **attributes: _pool(Op.AVERAGE_POOL_2D, x, attributes),
    "BiasAdd": lambda x, bias, *, data_format: x + _per_channel(bias, x, data_format),
    "BiasAddGrad": lambda grad, *, data_format: reduce_sum(grad, _non_channel_axes(grad, data_format)),
    "DepthwiseConv2dNative": lambda x, kernel, **attributes: convolution.convolve_depthwise(
        x, kernel, _window(x.shape, kernel.shape, attributes)
    ),
    "DepthwiseConv2dNativeBackpropFilter": lambda x, shape, grad, **attributes: (
        convolution.depthwise_kernel_gradient(x, grad, _window(x.shape, shape.ints(), attributes))
    ),
    "DepthwiseConv2dNativeBackpropInput": lambda shape, kernel, grad, **attributes: (
        convolution.depthwise_input_gradient(grad, kernel, _window(shape.ints(), kernel.shape, attributes))
    ),
    "MaxPool": lambda x, **attributes: _pool(Op.MAX_POOL_2D, x, attributes),
}

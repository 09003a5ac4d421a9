"""Convolution, pooling and normalisation, with their gradients."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from pocketfed.models.compiler.ir import convolution, winograd
from pocketfed.models.compiler.ir.arithmetic import (
    add,
    mean_over,
    multiply,
    sign,
    square,
    subtract,
    sum_over,
    unary,
)
from pocketfed.models.compiler.ir.shaping import concatenate, pad_axis, reshape, resized, transpose
from pocketfed.models.compiler.ir.values import UnsupportedError, Value, constant, node
from pocketfed.models.compiler.ir.windows import Window, add_up, look_up

_LOWEST = float(np.finfo(np.float32).min)


def _window(image: Sequence[int], kernel: Sequence[int], attributes: dict[str, Any]) -> Window:
    if attributes["data_format"] != "NHWC":
        raise UnsupportedError('puts channels first; use data_format="channels_last"')
    if len(kernel) == 4 and kernel[2] != image[3]:
        raise UnsupportedError("convolves in groups; use groups=1, or a depthwise or separable convolution")
    names = ("strides", "padding", "dilations", "explicit_paddings")
    return Window.of(image, kernel, **{name: attributes[name] for name in names if name in attributes})


def _method(window: Window, kernel: Sequence[int], attributes: dict[str, Any]) -> ModuleType:
    return winograd if not attributes["exact"] and winograd.pays(window, *kernel[2:]) else convolution


def _convolve(x: Value, kernel: Value, **attributes: Any) -> Any:
    window = _window(x.shape, kernel.shape, attributes)
    method = convolution if kernel.is_constant else _method(window, kernel.shape, attributes)
    return method.convolve(x, kernel, window)


def _input_gradient(shape: Value, kernel: Value, grad: Value, **attributes: Any) -> Any:
    window = _window(shape.ints(), kernel.shape, attributes)
    method = convolution if kernel.is_constant else _method(window, kernel.shape, attributes)
    return method.input_gradient(grad, kernel, window)


def _kernel_gradient(x: Value, shape: Value, grad: Value, **attributes: Any) -> Any:
    window = _window(x.shape, shape.ints(), attributes)
    return _method(window, shape.ints(), attributes).kernel_gradient(x, grad, window)


def _pooling_window(image: Sequence[int], attributes: dict[str, Any]) -> Window:
    window = _window(image, attributes["ksize"][1:3], attributes)
    if attributes["padding"] == "EXPLICIT" or attributes["ksize"][3] != 1:
        raise UnsupportedError("pools across channels or with explicit padding; use Keras's pooling layers")
    return window


def _pool(op: str, x: Value, attributes: dict[str, Any]) -> Value:
    window = _pooling_window(x.shape, attributes)
    return node(
        op,
        [x],
        (x.shape[0], *window.output_shape, x.shape[3]),
        padding=getattr(convolution, attributes["padding"]),
        strideH=window.down.stride,
        strideW=window.across.stride,
        filterHeight=window.down.kernel,
        filterWidth=window.across.kernel,
    )


def _max_pool_grad(x: Value, y: Value, grad: Value, **attributes: Any) -> Value:
    """Each tap in turn takes what is left if it holds the maximum. So a tie goes to the first."""
    window = _pooling_window(x.shape, attributes)
    y, left = (reshape(each, (x.shape[0], -1, x.shape[3])) for each in (y, grad))
    shares = []
    for pixels in window.table.T[:-1]:
        passed_on = multiply(left, sign(subtract(y, look_up(x, pixels, _LOWEST))))
        shares.append(subtract(left, passed_on))
        left = passed_on
    return reshape(add_up(concatenate([*shares, left], 1), window.table.T, window.pixels), x.shape)


def _average_pool_grad(shape: Value, grad: Value, **attributes: Any) -> Value:
    window = _pooling_window(shape.ints(), attributes)
    share = constant(1 / (window.table < window.pixels).sum(axis=1, keepdims=True), np.float32)
    shares = multiply(reshape(grad, (grad.shape[0], -1, grad.shape[3])), share)
    sources = np.indices(window.table.shape)[0]
    return reshape(add_up(shares, window.table, window.pixels, sources), shape.ints())


def _space_to_batch(x: Value, blocks: Value, margins: Value) -> Value:
    """TensorFlow dilates a convolution by running it between this and `_batch_to_space`."""
    for axis, block in reversed(list(enumerate(blocks.ints(), start=1))):
        x = pad_axis(x, axis, *margins.data[axis - 1].tolist())
        shape = resized(resized(x.shape, axis, x.shape[axis] // block), 0, -1)
        x = reshape(transpose(reshape(x, (-1, block, _size_after(x, axis))), (1, 0, 2)), shape)
    return x


def _batch_to_space(x: Value, blocks: Value, crops: Value) -> Value:
    for axis, block in enumerate(blocks.ints(), start=1):
        shape = resized(resized(x.shape, axis, x.shape[axis] * block), 0, -1)
        x = reshape(transpose(reshape(x, (block, -1, _size_after(x, axis))), (1, 0, 2)), shape)
        x = pad_axis(x, axis, *(-crops.data[axis - 1]).tolist())
    return x


def _size_after(x: Value, axis: int) -> int:
    return int(np.prod(x.shape[axis + 1 :]))


def _other_axes(x: Value, data_format: str) -> list[int]:
    """All but the channels'."""
    return [axis for axis in range(x.rank) if axis != (1 if data_format.startswith("NC") else x.rank - 1)]


def _per_channel(vector: Value, x: Value, data_format: str) -> Value:
    return reshape(vector, [-1] + [1] * (x.rank - 2 if data_format.startswith("NC") else 0))


def _batch_norm(
    x: Value, *vectors: Value, epsilon: float, data_format: str, is_training: bool
) -> list[Value]:
    """Layer normalisation uses this op in training mode. Batch normalisation uses it only for inference."""
    scale, offset, mean, variance = (
        _per_channel(each, x, data_format) if each.size else each for each in vectors
    )
    if is_training:
        axes = _other_axes(x, data_format)
        mean = _per_channel(mean_over(x, axes), x, data_format)
        variance = _per_channel(mean_over(square(subtract(x, mean)), axes), x, data_format)
    y = add(multiply(subtract(x, mean), multiply(unary("RSQRT", add(variance, epsilon)), scale)), offset)
    flat = [reshape(mean, [-1]), reshape(variance, [-1])]
    return [y, *flat, *flat, constant(0, np.float32)]


def _batch_norm_grad(
    grad: Value, x: Value, *vectors: Value, epsilon: float, data_format: str, is_training: bool
) -> list[Value]:
    scale, mean, variance = (_per_channel(each, x, data_format) for each in vectors[:3])
    axes, spread = _other_axes(x, data_format), unary("RSQRT", add(variance, epsilon))
    normal = multiply(subtract(x, mean), spread)
    to_scale, to_offset = sum_over(multiply(grad, normal), axes), sum_over(grad, axes)
    if is_training:
        tilt, shift = (
            _per_channel(multiply(each, each.size / x.size), x, data_format) for each in (to_scale, to_offset)
        )
        grad = subtract(subtract(grad, shift), multiply(normal, tilt))
    return [multiply(grad, multiply(spread, scale)), to_scale, to_offset]


RULES: dict[str, Callable[..., Any]] = {
    "AvgPool": lambda x, **attributes: _pool("AVERAGE_POOL_2D", x, attributes),
    "AvgPoolGrad": _average_pool_grad,
    "BatchToSpaceND": _batch_to_space,
    "BiasAdd": lambda x, bias, *, data_format: add(x, _per_channel(bias, x, data_format)),
    "BiasAddGrad": lambda grad, *, data_format: sum_over(grad, _other_axes(grad, data_format)),
    "Conv2D": _convolve,
    "Conv2DBackpropFilter": _kernel_gradient,
    "Conv2DBackpropInput": _input_gradient,
    "DepthwiseConv2dNative": lambda x, kernel, **attributes: convolution.convolve_depthwise(
        x, kernel, _window(x.shape, kernel.shape, attributes)
    ),
    "DepthwiseConv2dNativeBackpropFilter": lambda x, shape, grad, **attributes: (
        convolution.depthwise_kernel_gradient(x, grad, _window(x.shape, shape.ints(), attributes))
    ),
    "DepthwiseConv2dNativeBackpropInput": lambda shape, kernel, grad, **attributes: (
        convolution.depthwise_input_gradient(grad, kernel, _window(shape.ints(), kernel.shape, attributes))
    ),
    "FusedBatchNormGradV3": _batch_norm_grad,
    "FusedBatchNormV3": _batch_norm,
    "MaxPool": lambda x, **attributes: _pool("MAX_POOL_2D", x, attributes),
    "MaxPoolGrad": _max_pool_grad,
    "SpaceToBatchND": _space_to_batch,
}

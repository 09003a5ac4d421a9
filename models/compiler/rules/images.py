"""Rules for resizing, warping and recolouring images, and for cutting them into patches."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from pocketfed.core.arrays import Array
from pocketfed.models.compiler.ir.arithmetic import add_n, binary, cast, is_positive, reduce, unary
from pocketfed.models.compiler.ir.convolution import SlidingWindow, gather_pixels
from pocketfed.models.compiler.ir.graph import Op, UnsupportedError, Value, constant, int32
from pocketfed.models.compiler.ir.linear import apply_matrix
from pocketfed.models.compiler.ir.shaping import gather, pad, reshape, stack, transpose, unstack
from pocketfed.models.compiler.rules import RULES, rule

_RESIZE_OPTIONS = ("align_corners", "half_pixel_centers", "kernel_type", "antialias")
_floor, _abs = (functools.partial(unary, op) for op in (Op.FLOOR, Op.ABS))


@functools.lru_cache(maxsize=64)
def _resize_matrix(op: str, length: int, new_length: int, **options: Any) -> Array:
    """The weights with which a resizing op mixes the pixels of an axis, found by resizing an identity."""
    identity = np.eye(length, dtype=np.float32)[None, :, None]
    with tf.init_scope():
        resized = getattr(tf.raw_ops, op)(images=identity, size=(new_length, 1), **options)
    return np.asarray(resized)[0, :, 0]


def _resize_matrices(
    op: str, old: Sequence[int], new: Sequence[int], placement: Sequence[Value], attributes: dict[str, Any]
) -> list[Array]:
    """The matrices for rows and for columns. `placement` is ScaleAndTranslate's scale and translation."""
    options = {name: attributes[name] for name in _RESIZE_OPTIONS if name in attributes}
    matrices = []
    for axis in (0, 1):
        if placement:
            scale, translation = (float(each.data[axis]) for each in placement)
            options |= {"scale": (scale, 1.0), "translation": (translation, 0.0)}
        matrices.append(_resize_matrix(op, old[axis], new[axis], **options))
    return matrices


def _mix_pixels(x: Value, rows: Array, columns: Array) -> Value:
    # Columns take a copy for each pixel, so mix them while there are fewer rows.
    if len(rows) < x.shape[1]:
        return apply_matrix(apply_matrix(x, rows, 1), columns, 2)
    return apply_matrix(apply_matrix(x, columns, 2), rows, 1)


def _resize(op: str, x: Value, size: Value, *placement: Value, **attributes: Any) -> Value:
    x = x if op == "ResizeNearestNeighbor" else cast(x, np.float32)
    return _mix_pixels(x, *_resize_matrices(op, x.shape[1:3], size.ints(), placement, attributes))


def _resize_grad(op: str, grad: Value, original: Value, *placement: Value, **attributes: Any) -> Value:
    size = original.ints() if op == "ResizeNearestNeighbor" else original.shape[1:3]
    rows, columns = _resize_matrices(op, size, grad.shape[1:3], placement, attributes)
    return _mix_pixels(grad, rows.T, columns.T)


for _op in ("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic", "ScaleAndTranslate"):
    RULES |= {_op: functools.partial(_resize, _op), f"{_op}Grad": functools.partial(_resize_grad, _op)}
RULES["ResizeArea"] = functools.partial(_resize, "ResizeArea")  # TensorFlow has no gradient for it.


@rule("ExtractImagePatches")
def _patches(x: Value, *, ksizes: list[int], strides: list[int], rates: list[int], padding: str) -> Value:
    window = SlidingWindow.of(x.shape, ksizes[1:3], strides, padding, rates)
    return reshape(gather_pixels(x, window.table), (x.shape[0], *window.output_shape, -1))


@rule("DepthToSpace")
def _depth_to_space(x: Value, *, block_size: int, data_format: str) -> Value:
    images, rows, columns, _ = _channels_last(x, data_format)
    blocks = transpose(reshape(x, (images * rows, columns, block_size, -1)), (0, 2, 1, 3))
    return reshape(blocks, (images, rows * block_size, columns * block_size, -1))


@rule("SpaceToDepth")
def _space_to_depth(x: Value, *, block_size: int, data_format: str) -> Value:
    images, rows, columns, channels = _channels_last(x, data_format)
    blocks = reshape(x, (-1, block_size, columns // block_size, block_size * channels))
    return reshape(transpose(blocks, (0, 2, 1, 3)), (images, rows // block_size, columns // block_size, -1))


def _channels_last(x: Value, data_format: str) -> tuple[int, ...]:
    if data_format != "NHWC":
        raise UnsupportedError('puts channels first; use data_format="channels_last"')
    return x.shape


def _clip(x: Value, lowest: float, highest: float) -> Value:
    return binary(Op.MINIMUM, binary(Op.MAXIMUM, x, lowest), highest)


def _modulo(x: Value, period: float) -> Value:
    return x - _floor(x / period) * period


def _source_pixels(place: Value, length: int, fill_mode: str, interpolation: str) -> list[tuple[Value, Any]]:
    """The pixels to mix for each place on one axis, with their weights. Pixel -1 and `length` are fill."""
    last = length - 1
    if fill_mode == "REFLECT":
        place = (length - 0.5) - _abs(_modulo(place + 0.5, 2 * length) - length)
    elif fill_mode == "WRAP" and last:  # TensorFlow counts the turns in units of `last`, not of `length`.
        before = is_positive(0 - place) * (_floor((0 - place) / last) + 1)
        place += (before - is_positive(place - last) * _floor(place / last)) * length
    lowest, highest = (-1, length) if fill_mode == "CONSTANT" else (0, last)
    place = _clip(place, lowest, highest)
    if interpolation == "NEAREST":
        return [(_floor(place + 0.5), 1.0)]
    first = _floor(place)
    return [(first, 1 - (place - first)), (binary(Op.MINIMUM, first + 1, highest), place - first)]


@rule("ImageProjectiveTransformV3")
def _warp(
    x: Value, transforms: Value, size: Value, fill: Value, *, interpolation: str, fill_mode: str
) -> Value:
    """Reads each output pixel from the place in its image that the image's transform gives."""
    (images, height, width, channels), shape = x.shape, size.ints()
    row, column = (constant(each, np.float32) for each in np.indices(shape, sparse=True))
    a, b, c, d, e, f, g, h = (reshape(each, (-1, 1, 1)) for each in unstack(transforms, 1))
    depth = g * column + h * row + 1
    rows = _source_pixels((d * column + e * row + f) / depth, height, fill_mode, interpolation)
    columns = _source_pixels((a * column + b * row + c) / depth, width, fill_mode, interpolation)
    border = int(fill_mode == "CONSTANT")
    padded = pad(cast(x, np.float32), [(0, 0), (border, border), (border, border), (0, 0)], fill.data.item())
    pixels, stride = reshape(padded, (-1, channels)), padded.shape[2]
    origins = int32(np.arange(images)[:, None, None] * padded.shape[1] * stride + border * (stride + 1))

    def mixed(terms: list[tuple[Value, Any]]) -> Value:
        if len(terms) == 1:
            return terms[0][0]
        return add_n(values * reshape(weight, (*weight.shape, 1)) for values, weight in terms)

    def along(row: Value) -> Value:
        indices = ((cast(row * stride + each, np.int32) + origins, weight) for each, weight in columns)
        return mixed([(gather(pixels, index), weight) for index, weight in indices])

    return cast(mixed([(along(each), weight) for each, weight in rows]), x.dtype)


@rule("MatrixInverse")
def _inverse(x: Value, *, adjoint: bool) -> Value:
    """Inverts 3 x 3 matrices by their cofactors, for the gradient of a warp."""
    if x.shape[-1] != 3:
        raise UnsupportedError("inverts a matrix that is not 3 x 3; compute the inverse beforehand")

    def rolled(rows: int, columns: int) -> Value:
        order = np.arange(3)
        return gather(
            gather(x, int32((order + rows) % 3), x.rank - 2), int32((order + columns) % 3), x.rank - 1
        )

    cofactors = rolled(1, 1) * rolled(2, 2) - rolled(1, 2) * rolled(2, 1)
    transposed = cofactors / reduce(Op.SUM, x * cofactors, [-1], keep_dims=True)
    return transposed if adjoint else transpose(transposed, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


@rule("RGBToHSV")
def _to_hsv(x: Value) -> Value:
    red, green, blue = unstack(x, x.rank - 1)
    value = reduce(Op.REDUCE_MAX, x, [-1])
    spread = value - reduce(Op.REDUCE_MIN, x, [-1])
    not_red, not_green = is_positive(value - red), is_positive(value - green)
    others = not_green * (red - green + 4 * spread) + (1 - not_green) * (blue - red + 2 * spread)
    sixths = not_red * others + (1 - not_red) * (green - blue)

    def ratio(a: Value, b: Value) -> Value:
        """`a / b` where `b` is positive, and elsewhere zero."""
        return a * is_positive(b) / (_abs(b) + (1 - is_positive(b)))

    return stack([_modulo(ratio(sixths, spread) / 6, 1), ratio(spread, value), value], x.rank - 1)


@rule("HSVToRGB")
def _to_rgb(x: Value) -> Value:
    hue, saturation, value = unstack(x, x.rank - 1)
    ramps = (_abs(hue * 6 - 3) - 1, 2 - _abs(hue * 6 - 2), 2 - _abs(hue * 6 - 4))
    return stack([(1 - saturation + saturation * _clip(ramp, 0, 1)) * value for ramp in ramps], x.rank - 1)

"""Rules for Fourier transforms and complex numbers, which make spectrograms.

A complex tensor is a pair of real ones, because LiteRT has almost no arithmetic on its own complex type.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.models.compiler.ir.arithmetic import atan2, binary, cast, unary, where
from pocketfed.models.compiler.ir.graph import Op, UnsupportedError, Value, constant, emit, int32, zeros
from pocketfed.models.compiler.ir.linear import apply_matrix
from pocketfed.models.compiler.ir.shaping import broadcast, pad_axis, reshape
from pocketfed.models.compiler.rules import RULES

_MAX_MATRIX_LENGTH = 4096  # A transform of this length by a matrix product has 64 MB of constants.
# The ops that act on the real and the imaginary part separately.
_LINEAR_OPS = (
    *("Add", "AddN", "AddV2", "Sub", "Neg", "Sum", "Mean", "SelectV2", "ZerosLike", "Identity", "Reshape"),
    *("StopGradient", "EnsureShape", "Squeeze", "ExpandDims", "Transpose", "Slice", "StridedSlice", "Pad"),
    *("StridedSliceGrad", "ConcatV2", "Pack", "ReverseV2", "GatherV2", "Tile", "BroadcastTo", "Roll"),
)


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape

    def __mul__(self, other: "Complex") -> "Complex":
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def conjugate(self) -> "Complex":
        return Complex(self.real, 0 - self.imag)

    def power(self) -> Value:
        return self.real * self.real + self.imag * self.imag


def has_complex(inputs: list[Any]) -> bool:
    return any(isinstance(_paired(each), Complex) for each in inputs)


def apply_complex(op: str, inputs: list[Any], apply_real: Callable[[list[Any]], Any]) -> Any:
    """Translates an op that has complex inputs. `apply_real` translates the same op for real ones."""
    inputs = [_paired(each) for each in inputs]
    if op in _COMPLEX_RULES:
        return _COMPLEX_RULES[op](*inputs)
    real, imag = ([getattr(each, part, each) for each in inputs] for part in ("real", "imag"))
    if op in ("Shape", "ShapeN", "Size", "Rank"):
        return apply_real(real)
    if op == "Cast":
        result = apply_real(real)
        return inputs[0] if isinstance(result, Complex) else result
    if op not in _LINEAR_OPS:
        raise UnsupportedError(f"uses the op {op} on complex numbers; take tf.abs, or the two parts, first")
    return Complex(apply_real(real), apply_real(imag))


def _paired(x: Any) -> Any:
    """Splits a complex constant. Leaves anything else as it is."""
    if isinstance(x, Value) and x.dtype.kind == "c":
        return Complex(constant(x.data.real, np.float32), constant(x.data.imag, np.float32))
    return x


def _complex(real: Value, imag: Value) -> Complex:
    shape = np.broadcast_shapes(real.shape, imag.shape)
    return Complex(broadcast(real, shape), broadcast(imag, shape))


def _cast(x: Value, *, DstT: Any) -> Value | Complex:
    if DstT.is_complex:
        return Complex(cast(x, np.float32), zeros(x.shape))
    return cast(x, DstT.as_numpy_dtype)


def _divide(a: Complex, b: Complex, *, zero_for_zero: bool = False) -> Complex:
    product, power = a * b.conjugate(), b.power()
    if zero_for_zero:
        power = where(binary(Op.EQUAL, power, 0), 1, power)
    return Complex(product.real / power, product.imag / power)


def _identity(length: int) -> Array:
    """The matrix whose Fourier transform is the matrix of that transform."""
    if length > _MAX_MATRIX_LENGTH:
        raise UnsupportedError(
            f"takes a Fourier transform of {length:,} points; use frames of at most {_MAX_MATRIX_LENGTH:,}"
        )
    return np.eye(length)


def _with_length(x: Value, length: int) -> Value:
    return pad_axis(x, x.rank - 1, 0, length - x.shape[-1])


def _real_fft(x: Value, fft_length: Value) -> Complex:
    (length,) = fft_length.ints()
    x, bins = _with_length(x, length), length // 2 + 1
    if length.bit_count() > 1 or length == 1:  # LiteRT's own transform takes only powers of two.
        matrix = np.fft.rfft(_identity(length), axis=0)
        return Complex(*(apply_matrix(x, part, x.rank - 1) for part in (matrix.real, matrix.imag)))
    frames = reshape(x, (-1, 1, length))
    spectrum = emit(Op.RFFT2D, [frames, int32([1, length])], (frames.shape[0], 1, bins), np.complex64)
    parts = (emit(op, [spectrum], spectrum.shape, np.float32) for op in (Op.REAL, Op.IMAG))
    return Complex(*(reshape(part, (*x.shape[:-1], bins)) for part in parts))


def _inverse_real_fft(x: Complex, fft_length: Value) -> Value:
    (length,) = fft_length.ints()
    units, axis = _identity(length)[: length // 2 + 1, : length // 2 + 1], x.real.rank - 1
    real, imag = (
        apply_matrix(_with_length(part, len(units)), np.fft.irfft(units * unit, length, axis=0), axis)
        for part, unit in ((x.real, 1), (x.imag, 1j))
    )
    return real + imag


def _fft(transform: Callable[..., Array], axes: int, x: Complex) -> Complex:
    for axis in range(x.real.rank - axes, x.real.rank):
        matrix = transform(_identity(x.shape[axis]))
        (a, b), (c, d) = (
            [apply_matrix(part, factor, axis) for factor in (matrix.real, matrix.imag)]
            for part in (x.real, x.imag)
        )
        x = Complex(a - d, b + c)
    return x


RULES |= {"Cast": _cast, "Complex": _complex, "RFFT": _real_fft}
_COMPLEX_RULES: dict[str, Callable[..., Any]] = {
    "Angle": lambda x: atan2(x.imag, x.real),
    "ComplexAbs": lambda x: unary(Op.SQRT, x.power()),
    "Conj": Complex.conjugate,
    "DivNoNan": functools.partial(_divide, zero_for_zero=True),
    "FFT": functools.partial(_fft, np.fft.fft, 1),
    "FFT2D": functools.partial(_fft, np.fft.fft, 2),
    "IFFT": functools.partial(_fft, np.fft.ifft, 1),
    "IFFT2D": functools.partial(_fft, np.fft.ifft, 2),
    "IRFFT": _inverse_real_fft,
    "Imag": lambda x: x.imag,
    "Mul": Complex.__mul__,
    "Real": lambda x: x.real,
    "RealDiv": _divide,
    "Reciprocal": lambda x: _divide(_paired(constant(1, np.complex64)), x),
}

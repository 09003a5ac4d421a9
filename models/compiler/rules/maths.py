"""Rules for arithmetic, comparisons, reductions, products, activations and cross-entropy."""

import functools
import math
import operator

import numpy as np

from pocketfed.models.compiler.ir import arithmetic
from pocketfed.models.compiler.ir.arithmetic import binary, cast, is_positive, matmul, reduce_sum, relu, unary
from pocketfed.models.compiler.ir.graph import Op, UnsupportedError, Value, constant, emit
from pocketfed.models.compiler.ir.shaping import flatten_around, reshape, transpose
from pocketfed.models.compiler.rules import RULES, rule

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# Abramowitz and Stegun's formula 7.1.26, highest power first. Its error is at most 1.5e-7.
_ERF_P, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

_abs, _exp, _log, _sigmoid = (functools.partial(unary, op) for op in (Op.ABS, Op.EXP, Op.LOG, Op.LOGISTIC))


# The element-wise ops that TensorFlow has under the same name, as FLOOR_DIV is its FloorDiv.
_UNARY = (Op.ABS, Op.NEG, Op.CEIL, Op.FLOOR, Op.ROUND, Op.LOGICAL_NOT)
_FUNCTIONS = (Op.EXP, Op.LOG, Op.SQRT, Op.RSQRT, Op.SIN, Op.COS, Op.TANH)
_BINARY = (Op.ADD, Op.SUB, Op.MUL, Op.FLOOR_DIV, Op.FLOOR_MOD, Op.MAXIMUM, Op.MINIMUM, Op.SQUARED_DIFFERENCE)
_LOGICAL = (Op.LOGICAL_AND, Op.LOGICAL_OR, Op.BITWISE_XOR, Op.RIGHT_SHIFT, *arithmetic.COMPARISONS)


@rule("SoftmaxCrossEntropyWithLogits")
def _dense_cross_entropy(logits: Value, truth: Value) -> tuple[Value, Value]:
    return 0 - reduce_sum(truth * _log_softmax(logits), [-1]), _softmax(logits) - truth


RULES |= {op.name.title().replace("_", ""): functools.partial(unary, op) for op in _UNARY + _FUNCTIONS}
RULES |= {op.name.title().replace("_", ""): lambda a, b, op=op: binary(op, a, b) for op in _BINARY + _LOGICAL}


def _reduction(op: Op, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    return arithmetic.reduce(op, x, axes.ints(), keep_dims=keep_dims)


def _logical_reduction(op: Op, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    return cast(_reduction(op, cast(x, np.float32), axes, keep_dims=keep_dims), bool)


@rule("Cumsum")
def _cumulative_sum(x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    position = axis.ints()[0] % x.rank
    triangle = constant(np.tri(x.shape[position], k=-exclusive), np.float32)
    rows = transpose(flatten_around(cast(x, np.float32), position), (0, 2, 1))
    sums = matmul(rows, triangle, transpose_b=not reverse)
    return cast(reshape(transpose(sums, (0, 2, 1)), x.shape), x.dtype)


@rule("Pow")
def _power(x: Value, exponent: Value) -> Value:
    if exponent.fill_value in (1, 2, 3, 4) and exponent.size == 1:
        return functools.reduce(operator.mul, [x] * int(exponent.data.item()))
    return binary(Op.POW, x, exponent)


@rule("Square")
def _square(x: Value) -> Value:
    return x * x


@rule("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    """Expresses an einsum of one or two operands as transposes, sums and one matrix product."""
    terms, result = equation.split("->")
    pairs = list(zip(operands, terms.split(","), strict=True))
    # The axes that "..." stands for get labels of their own, aligned at the right as in broadcasting.
    extra = [x.rank - len(term.replace("...", "")) for x, term in pairs]
    spare = "".join(chr(0x100 + axis) for axis in range(max(extra)))
    labels = [term.replace("...", spare[len(spare) - n :]) for (_, term), n in zip(pairs, extra, strict=True)]
    result = result.replace("...", spare)
    sizes = set(zip("".join(labels), (length for x in operands for length in x.shape), strict=True))
    size = dict(sizes)
    if len(size) != len(sizes) or any(len(set(term)) != len(term) for term in (*labels, result)):
        raise UnsupportedError(
            f"uses the einsum {equation}, which repeats or broadcasts an axis; use tf.matmul"
        )

    def arrange(x: Value, term: str, *groups: str) -> Value:
        """Gives `x` one axis for each group of labels, and sums over the labels that are in no group."""
        wanted = "".join(groups)
        x = reduce_sum(x, [axis for axis, label in enumerate(term) if label not in wanted])
        kept = [label for label in term if label in wanted]
        x = transpose(x, [kept.index(label) for label in wanted])
        return reshape(x, [math.prod(size[label] for label in group) for group in groups])

    if len(operands) == 1:
        return arrange(operands[0], labels[0], *result)
    first, second = labels
    batch = "".join(label for label in first if label in second and label in result)
    inner = "".join(label for label in first if label in second and label not in result)
    rows = "".join(label for label in first if label not in second and label in result)
    columns = "".join(label for label in second if label not in first and label in result)
    lead = [batch] if batch else []
    transpose_a, transpose_b = first.endswith(inner + rows), second.endswith(columns + inner)
    a = arrange(operands[0], first, *lead, *((inner, rows) if transpose_a else (rows, inner)))
    b = arrange(operands[1], second, *lead, *((columns, inner) if transpose_b else (inner, columns)))
    made = batch + rows + columns
    product = matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return arrange(reshape(product, [size[label] for label in made]), made, *result)


def _elu(scale: float, alpha: float, x: Value) -> Value:
    return (relu(x) + (_exp(binary(Op.MINIMUM, x, 0)) - 1) * alpha) * scale


def _elu_grad(scale: float, alpha: float, grad: Value, y: Value) -> Value:
    return grad * (is_positive(0 - y) * (y + (scale * alpha - scale)) + scale)


@rule("LeakyReluGrad")
def _leaky_relu_grad(grad: Value, x: Value, *, alpha: float) -> Value:
    return grad * (is_positive(x) * (1 - alpha) + alpha)


@rule("Erf")
def _erf(x: Value) -> Value:
    t = 1 / (_abs(x) * _ERF_P + 1)
    series = t * _ERF_TERMS[0]
    for term in _ERF_TERMS[1:]:
        series = (series + term) * t
    return arithmetic.sign(x) * (1 - series * _exp(0 - x * x))


@rule("Softmax")
def _softmax(x: Value) -> Value:
    return emit(Op.SOFTMAX, [x], x.shape, beta=1.0)


@rule("LogSoftmax")
def _log_softmax(x: Value) -> Value:
    # The largest probability cannot underflow, so its logarithm gives the normaliser exactly.
    largest = functools.partial(arithmetic.reduce, Op.REDUCE_MAX, axes=[-1], keep_dims=True)
    return x - largest(x) + _log(largest(_softmax(x)))


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(logits: Value, labels: Value) -> tuple[Value, Value]:
    """Returns each example's loss, and the gradient of that loss with respect to the logits."""
    truth = arithmetic.one_hot(labels, logits.shape[-1])
    return _dense_cross_entropy(logits, truth)


RULES |= {
    "Acos": lambda x: arithmetic.atan2(unary(Op.SQRT, 1 - x * x), x),
    "AddN": lambda *terms: arithmetic.add_n(terms),
    "AddV2": lambda a, b: a + b,
    "All": functools.partial(_logical_reduction, Op.REDUCE_MIN),
    "Any": functools.partial(_logical_reduction, Op.REDUCE_MAX),
    "Asin": lambda x: arithmetic.atan2(x, unary(Op.SQRT, 1 - x * x)),
    "Atan": lambda x: arithmetic.atan2(x, constant(1, np.float32)),
    "Atan2": arithmetic.atan2,
    "BatchMatMulV2": lambda a, b, *, adj_x, adj_y: matmul(a, b, transpose_a=adj_x, transpose_b=adj_y),
    "ClipByValue": lambda x, low, high: binary(Op.MAXIMUM, binary(Op.MINIMUM, x, high), low),
    "DivNoNan": lambda a, b: arithmetic.where(binary(Op.EQUAL, b, 0), 0, a / b),
    "Elu": functools.partial(_elu, 1, 1),
    "EluGrad": functools.partial(_elu_grad, 1, 1),
    "Erfc": lambda x: 1 - _erf(x),
    "Expm1": lambda x: _exp(x) - 1,
    "IsFinite": lambda x: binary(Op.LESS, _abs(x), math.inf),
    "IsInf": lambda x: binary(Op.EQUAL, _abs(x), math.inf),
    "IsNan": lambda x: binary(Op.NOT_EQUAL, x, x),
    "L2Loss": lambda x: reduce_sum(_square(reshape(x, [-1])), [0]) * 0.5,
    "LeakyRelu": lambda x, *, alpha: _leaky_relu_grad(x, x, alpha=alpha),
    "Log1p": lambda x: _log(x + 1),
    "MatMul": matmul,
    "Max": functools.partial(_reduction, Op.REDUCE_MAX),
    "Mean": lambda x, axes, *, keep_dims: arithmetic.reduce_mean(x, axes.ints(), keep_dims=keep_dims),
    "Min": functools.partial(_reduction, Op.REDUCE_MIN),
    "MulNoNan": lambda a, b: arithmetic.where(binary(Op.EQUAL, b, 0), 0, a * b),
    "Prod": functools.partial(_reduction, Op.REDUCE_PROD),
    "RealDiv": lambda a, b: a / b,
    "Reciprocal": lambda x: 1 / x,
    "ReciprocalGrad": lambda y, grad: (0 - grad) * (y * y),
    "Relu": lambda x: relu(x),
    "Relu6": lambda x: relu(x, up_to_six=True),
    "Relu6Grad": lambda grad, y: grad * is_positive(y) * is_positive(6 - y),
    "ReluGrad": lambda grad, y: grad * is_positive(y),
    "RsqrtGrad": lambda y, grad: grad * -0.5 * (y * y * y),
    "Selu": functools.partial(_elu, _SELU_SCALE, _SELU_ALPHA),
    "SeluGrad": functools.partial(_elu_grad, _SELU_SCALE, _SELU_ALPHA),
    "Sigmoid": _sigmoid,
    "SigmoidGrad": lambda y, grad: grad * (y * (1 - y)),
    "Sign": lambda x: cast(arithmetic.sign(cast(x, np.float32)), x.dtype),
    "Softplus": lambda x: relu(x) + _log(_exp(0 - _abs(x)) + 1),
    "SoftplusGrad": lambda grad, x: grad * _sigmoid(x),
    "Softsign": lambda x: x / (_abs(x) + 1),
    "SoftsignGrad": lambda grad, x: grad / _square(_abs(x) + 1),
    "SqrtGrad": lambda y, grad: grad * 0.5 / y,
    "Sum": functools.partial(_reduction, Op.SUM),
    "Tan": lambda x: unary(Op.SIN, x) / unary(Op.COS, x),
    "TanhGrad": lambda y, grad: grad * (1 - y * y),
    "Xdivy": lambda a, b: arithmetic.where(binary(Op.EQUAL, a, 0), 0, a / b),
    "Xlogy": lambda a, b: arithmetic.where(binary(Op.EQUAL, a, 0), 0, a * _log(b)),
}

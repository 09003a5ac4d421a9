"""Activations and cross-entropy, with their gradients."""

import functools
from collections.abc import Callable
from typing import Any

from pocketfed.models.compiler.ir.arithmetic import (
    add,
    divide,
    is_positive,
    minimum,
    multiply,
    one_hot,
    reduce,
    relu,
    sign,
    square,
    subtract,
    sum_over,
    unary,
)
from pocketfed.models.compiler.ir.values import Value, node

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# Abramowitz and Stegun's formula 7.1.26, highest power first. Its error is at most 1.5e-7.
_ERF_P, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

_absolute, _exp, _log, _sigmoid = (functools.partial(unary, op) for op in ("ABS", "EXP", "LOG", "LOGISTIC"))


def _exponential_unit(scale: float, alpha: float, x: Value) -> Value:
    return multiply(add(relu(x), multiply(subtract(_exp(minimum(x, 0)), 1), alpha)), scale)


def _exponential_unit_grad(scale: float, alpha: float, grad: Value, y: Value) -> Value:
    negative = is_positive(subtract(0, y))
    return multiply(grad, add(multiply(negative, add(y, scale * alpha - scale)), scale))


def _leaky_slope(x: Value, alpha: float) -> Value:
    return add(multiply(is_positive(x), 1 - alpha), alpha)


def _softplus(x: Value) -> Value:
    return add(relu(x), _log(add(_exp(subtract(0, _absolute(x))), 1)))


def _erf(x: Value) -> Value:
    t = divide(1, add(multiply(_absolute(x), _ERF_P), 1))
    series = multiply(t, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        series = multiply(add(series, term), t)
    return multiply(sign(x), subtract(1, multiply(series, _exp(subtract(0, square(x))))))


def _softmax(x: Value) -> Value:
    return node("SOFTMAX", [x], x.shape, beta=1.0)


def _log_softmax(x: Value) -> Value:
    # The largest probability cannot underflow, so its logarithm gives the normaliser exactly.
    top, likeliest = (reduce("REDUCE_MAX", each, [-1], keep=True) for each in (x, _softmax(x)))
    return add(subtract(x, top), _log(likeliest))


def _cross_entropy(logits: Value, labels: Value) -> tuple[Value, Value]:
    truth = one_hot(labels, logits.shape[-1])
    return subtract(0, sum_over(multiply(truth, _log_softmax(logits)), [-1])), subtract(
        _softmax(logits), truth
    )


RULES: dict[str, Callable[..., Any]] = {
    "Elu": functools.partial(_exponential_unit, 1, 1),
    "EluGrad": functools.partial(_exponential_unit_grad, 1, 1),
    "Erf": _erf,
    "LeakyRelu": lambda x, *, alpha: multiply(x, _leaky_slope(x, alpha)),
    "LeakyReluGrad": lambda grad, x, *, alpha: multiply(grad, _leaky_slope(x, alpha)),
    "LogSoftmax": _log_softmax,
    "Relu": lambda x: relu(x),
    "Relu6": lambda x: relu(x, up_to_six=True),
    "Relu6Grad": lambda grad, y: multiply(multiply(grad, is_positive(y)), is_positive(subtract(6, y))),
    "ReluGrad": lambda grad, y: multiply(grad, is_positive(y)),
    "Selu": functools.partial(_exponential_unit, _SELU_SCALE, _SELU_ALPHA),
    "SeluGrad": functools.partial(_exponential_unit_grad, _SELU_SCALE, _SELU_ALPHA),
    "Sigmoid": _sigmoid,
    "SigmoidGrad": lambda y, grad: multiply(grad, multiply(y, subtract(1, y))),
    "Softmax": _softmax,
    "Softplus": _softplus,
    "SoftplusGrad": lambda grad, x: multiply(grad, _sigmoid(x)),
    "Softsign": lambda x: divide(x, add(_absolute(x), 1)),
    "SoftsignGrad": lambda grad, x: divide(grad, square(add(_absolute(x), 1))),
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "Tanh": functools.partial(unary, "TANH"),
    "TanhGrad": lambda y, grad: multiply(grad, subtract(1, square(y))),
}

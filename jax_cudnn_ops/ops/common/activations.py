"""Each activation and its gradient in cuDNN's terms.

The graph API's own modes are not all fit for float32. Its tanh and gelu use an instruction good to
three digits, its elu and softplus lose small results, and its relu passes a gradient at NaN.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.runtime import legacy
from jax_cudnn_ops.runtime.graph import Value, where

# The tanh form of gelu is x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x**2)).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def graph_value(kind: str, coef: float, x: Value) -> Value:
    match kind:
        case "relu":
            return x.apply("RELU_FWD")
        case "clipped_relu":
            return x.apply("RELU_FWD", upper_clip=coef)
        case "elu":
            near_zero = x * _series(x, [coef, coef / 2, coef / 6, coef / 24])
            return where(x < -0.06, x.apply("ELU_FWD", alpha=coef), where(x < 0, near_zero, x))
        case "sigmoid":
            return x.apply("SIGMOID_FWD")
        case "tanh":
            square = x * x
            near_zero = x * _series(square, [1, -1 / 3, 2 / 15])
            return where(square < 0.15**2, near_zero, (x * 2).apply("SIGMOID_FWD") * 2 + -1)
        case "silu":
            return x.apply("SWISH_FWD")
        case "gelu":
            return x * (x * _series(x * x, [_GELU_LINEAR, _GELU_CUBIC])).apply("SIGMOID_FWD")
        case "softplus":
            exp = x.apply("EXP")
            tail = exp * _series(exp, [1, -1 / 2, 1 / 3, -1 / 4, 1 / 5])
            return where(exp < 0.1, tail, x.apply("SOFTPLUS_FWD"))
        case "sqrt":
            return x.apply("SQRT")
    raise KeyError(kind)


def graph_gradient(kind: str, coef: float, x: Value, dy: Value) -> Value:
    match kind:
        case "relu":
            return where(x > 0, dy, 0)
        case "clipped_relu":
            return where(x > 0, where(x < coef, dy, 0), 0)
        case "elu":
            return dy.apply("ELU_BWD", x, alpha=coef)
        case "sigmoid":
            return dy.apply("SIGMOID_BWD", x)
        case "tanh":
            return dy.apply("SIGMOID_BWD", x * 2) * 4
        case "silu":
            return dy.apply("SWISH_BWD", x)
        case "gelu":
            square = x * x
            gate = x * _series(square, [_GELU_LINEAR, _GELU_CUBIC])
            slope = _series(square, [_GELU_LINEAR, 3 * _GELU_CUBIC])
            return dy * gate.apply("SIGMOID_FWD") + dy.apply("SIGMOID_BWD", gate) * x * slope
        case "softplus":
            return dy.apply("SOFTPLUS_BWD", x)
        case "sqrt":
            return (dy * 0.5).apply("DIV", x.apply("SQRT"))
    raise KeyError(kind)


def legacy_value(kind: str, coef: float, x: Array) -> Array:
    if kind in ("gelu", "softplus"):
        raise UnsupportedError(f"cuDNN has no float64 {kind}")
    if kind == "sqrt":
        return jnp.where(x == 0, x, legacy.op_tensor(kind, x, x))  # cuDNN drops the sign of zero.
    y = legacy.activation(kind, coef, x)
    # cuDNN's exp(x) - 1 cancels near zero.
    return jnp.where((x < 0) & (x > -1e-3), coef * jnp.expm1(x), y) if kind == "elu" else y


def legacy_gradient(kind: str, coef: float, x: Array, dy: Array) -> Array:
    y = legacy_value(kind, coef, x)
    if kind == "sqrt":
        return legacy.op_tensor("mul", dy, 0.5 / y)
    dx = legacy.activation_backward(kind, coef, y, dy, x)
    # The masks settle the corners and NaN as JAX does.
    if kind == "relu":
        return jnp.where(x > 0, dx, 0)
    return jnp.where((x > 0) & (x < coef), dx, 0) if kind == "clipped_relu" else dx


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    """`c[0] + c[1] * x + ...`, by Horner's rule."""
    *lower, second, highest = coefficients
    result = x * highest + second
    for coefficient in reversed(lower):
        result = result * x + coefficient
    return result

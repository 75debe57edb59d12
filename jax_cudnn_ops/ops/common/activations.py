"""The activations that ops can fuse: in `jax.numpy`, and as nodes of a cuDNN graph.

The graph API's own modes are not all fit for float32. Its tanh and gelu use an instruction good to
three digits, its elu and softplus lose small results, and its relu passes a gradient at NaN.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.runtime import Value, where

_REFERENCES: dict[str, Callable[[Array, Any], Array]] = {
    "relu": lambda x, _: jax.nn.relu(x),
    # As `jax.nn.relu6`, it passes no gradient at either corner.
    "clipped_relu": lambda x, ceiling: jnp.where(x >= ceiling, ceiling, jax.nn.relu(x)),
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "sigmoid": lambda x, _: jax.nn.sigmoid(x),
    "hard_sigmoid": lambda x, _: jax.nn.hard_sigmoid(x),
    "tanh": lambda x, _: jnp.tanh(x),
    "silu": lambda x, _: jax.nn.silu(x),
    "hard_swish": lambda x, _: jax.nn.hard_swish(x),
    "mish": lambda x, _: jax.nn.mish(x),
    "gelu": lambda x, _: jax.nn.gelu(x, approximate=True),
    "gelu_exact": lambda x, _: jax.nn.gelu(x, approximate=False),
    "softplus": lambda x, _: jax.nn.softplus(x),
    "sqrt": lambda x, _: jnp.sqrt(x),
}
KINDS = ("identity", *_REFERENCES, "complement")  # The two affine ones are polynomials.
_ALIASES = {"relu6": "clipped_relu", "swish": "silu"}
_DEFAULT_COEFS = {"clipped_relu": 6.0, "leaky_relu": 0.01, "elu": 1.0}
# The tanh form of gelu is x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x**2)).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Below -2.5, the normal distribution is exp(-x**2 / 2) / x times this fitted series in 1 / x**2.
_NORMAL_TAIL = (-0.3989412, 0.3984191, -1.152619, 4.487759, -14.23752, 22.14844)


@dataclasses.dataclass(frozen=True)
class Activation:
    """A checked activation. It is a primitive's parameter unless its `coef` is traced."""

    kind: str
    coef: float | Array

    @classmethod
    def parse(cls, op: str, name: str, kind: Any, coef: Any = None) -> "Activation":
        arguments.choice(op, name, kind, (*KINDS, *_ALIASES))
        given, kind = kind, _ALIASES.get(kind, kind)
        if coef is None:
            return cls(kind, _DEFAULT_COEFS.get(kind, 0.0))
        if kind not in _DEFAULT_COEFS:
            raise ValueError(
                f'{op}: coef must go with "clipped_relu", "leaky_relu" or "elu", got {given!r}. '
                "Leave it out."
            )
        traced = arguments.scalar(op, "coef", coef)
        if isinstance(coef, jax.core.Tracer):
            return cls(kind, traced)
        if kind == "clipped_relu" and not float(coef) >= 0:
            raise ValueError(f"{op}: coef must not be negative, got {coef}. Pass the ceiling.")
        return cls(kind, float(coef))

    @classmethod
    def after(cls, op: str, kind: Any) -> "Activation":
        """From another op's `activation=`."""
        return cls.parse(op, "activation", "identity" if kind is None else kind)

    def result_dtype(self, dtype: np.dtype) -> np.dtype:
        if self.kind == "identity":
            return dtype
        if self.kind in ("relu", "complement"):
            return jnp.result_type(dtype, 1)
        return arguments.inexact_dtype(dtype)

    def unsupported(self) -> str | None:
        if isinstance(self.coef, float) and abs(self.coef) < 1e38:
            return None
        return "cuDNN takes coef as a finite constant"

    @property
    def is_read_off_its_result(self) -> bool:
        """Whether its slope at `x` is also its slope at `f(x)`, so that `x` need not be kept."""
        return self.kind in ("identity", "relu")

    def on_graph(self, x: Value) -> Value:
        return graph_value(self.kind, float(self.coef), x)

    def __call__(self, x: Array) -> Array:
        coef = self.coef.astype(x.dtype) if isinstance(self.coef, Array) else self.coef
        return _REFERENCES[self.kind](x, coef)


IDENTITY = Activation("identity", 0.0)


def graph_value(kind: str, coef: float, x: Value) -> Value:
    match kind:
        case "identity":
            return x
        case "complement":
            return x * -1 + 1
        case "relu":
            return x.apply("RELU_FWD")
        case "clipped_relu":
            return x.apply("RELU_FWD", upper_clip=coef)
        case "leaky_relu":
            return where(x < 0, x * coef, x)
        case "elu":
            near_zero = x * _series(x, [coef, coef / 2, coef / 6, coef / 24])
            return where(x < -0.06, x.apply("ELU_FWD", alpha=coef), where(x < 0, near_zero, x))
        case "sigmoid":
            return x.apply("SIGMOID_FWD")
        case "hard_sigmoid":
            return graph_value("clipped_relu", 6.0, x + 3) * (1 / 6)
        case "tanh":
            square = x * x
            near_zero = x * _series(square, [1, -1 / 3, 2 / 15])
            return where(square < 0.15**2, near_zero, (x * 2).apply("SIGMOID_FWD") * 2 + -1)
        case "silu":
            return x.apply("SWISH_FWD")
        case "hard_swish":
            return x * graph_value("hard_sigmoid", coef, x)
        case "mish":
            gate = x.apply("SIGMOID_FWD")
            rest = gate * -1 + 1
            return x * (gate * (rest + 1)).apply("DIV", rest * rest + 1)
        case "gelu":
            return x * (x * _series(x * x, [_GELU_LINEAR, _GELU_CUBIC])).apply("SIGMOID_FWD")
        case "gelu_exact":
            inverse = x.apply("RECIPROCAL")
            tail = _bell(x) * inverse * _series(inverse * inverse, _NORMAL_TAIL)
            return x * where(x < -2.5, tail, _normal_distribution(x))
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
        case "leaky_relu":
            return where(x.apply("CMP_GE", 0), dy, dy * coef)
        case "elu":
            return dy.apply("ELU_BWD", x, alpha=coef)
        case "sigmoid":
            return dy.apply("SIGMOID_BWD", x)
        case "hard_sigmoid":
            return graph_gradient("clipped_relu", 6.0, x + 3, dy * (1 / 6))
        case "tanh":
            return dy.apply("SIGMOID_BWD", x * 2) * 4
        case "silu":
            return dy.apply("SWISH_BWD", x)
        case "hard_swish":
            gate = graph_value("hard_sigmoid", coef, x)
            return dy * gate + graph_gradient("hard_sigmoid", coef, x, dy * x)
        case "mish":
            gate = x.apply("SIGMOID_FWD")
            rest = gate * -1 + 1
            share = (rest * rest + 1).apply("RECIPROCAL")
            return dy * gate * share * (x * (rest * rest * share * 4) + rest + 1)
        case "gelu":
            square = x * x
            gate = x * _series(square, [_GELU_LINEAR, _GELU_CUBIC])
            slope = _series(square, [_GELU_LINEAR, 3 * _GELU_CUBIC])
            return dy * gate.apply("SIGMOID_FWD") + dy.apply("SIGMOID_BWD", gate) * x * slope
        case "gelu_exact":
            return dy * (_normal_distribution(x) + x * _bell(x) * (1 / math.sqrt(2 * math.pi)))
        case "softplus":
            return dy.apply("SOFTPLUS_BWD", x)
        case "sqrt":
            return (dy * 0.5).apply("DIV", x.apply("SQRT"))
    raise KeyError(kind)


def _bell(x: Value) -> Value:
    return (x * x * -0.5).apply("EXP")


def _normal_distribution(x: Value) -> Value:
    """It loses the digits of its lower tail, and cuDNN has no `erfc`."""
    return (x * math.sqrt(0.5)).apply("ERF") * 0.5 + 0.5


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    """`c[0] + c[1] * x + ...`, by Horner's rule."""
    *lower, second, highest = coefficients
    result = x * highest + second
    for coefficient in reversed(lower):
        result = result * x + coefficient
    return result

"""The primitives for an activation of a sum, and for its gradient."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.core import Backend, Context, Op, UnsupportedError, accumulator
from jax_cudnn_ops.ops.common import elementwise
from jax_cudnn_ops.ops.common.activations import Activation, graph_gradient, graph_value
from jax_cudnn_ops.ops.pointwise.polynomial import (
    add_narrow_bias,
    as_operand,
    is_narrow_bias,
    polynomial,
)
from jax_cudnn_ops.ops.reduction.primitives import broadcast_as, sum_as
from jax_cudnn_ops.runtime import Value, legacy


def activate(
    function: Activation, addends: Sequence[Array], dtype: np.dtype, context: Context
) -> Array:
    """Activates the sum of `addends`, which have one rank and broadcast to the first."""
    if function.kind == "identity":
        return polynomial([[x] for x in addends], dtype, context)
    if function.kind == "complement":
        terms = [[x, jnp.asarray(-1)] for x in addends]
        return polynomial([*terms, [jnp.asarray(1)]], dtype, context)
    operands = [as_operand(x, dtype) for x in addends]
    return _activate(*operands, function=function, dtype=dtype, context=context)


def activation_tangent(
    function: Activation,
    result: Array,
    at: Sequence[Array],
    tangents: Sequence[Any],
    context: Context,
) -> Array:
    """The sum of `tangents`, some of which may be None, times the slope at the sum of `at`."""
    tangent = polynomial([[t] for t in tangents if t is not None], result.dtype, context)
    tangent = broadcast_as(tangent, jax.typeof(result), context)
    if function.kind == "identity":
        return tangent
    return _gradient(tangent, *at, function=function, dtype=result.dtype, context=context)


def _argument(addends: Sequence[Array], dtype: np.dtype) -> Array:
    return functools.reduce(operator.add, (x.astype(accumulator(dtype)) for x in addends))


def _reference(*addends: Array, function: Activation, dtype: np.dtype) -> Array:
    if function.kind == "relu" and is_narrow_bias(addends, dtype):
        return function(add_narrow_bias(*addends))
    return function(_argument(addends, dtype)).astype(dtype)


def _gradient_reference(
    tangent: Array, *addends: Array, function: Activation, dtype: np.dtype
) -> Array:
    x, tangent = jnp.broadcast_arrays(_argument(addends, dtype), _argument([tangent], dtype))
    # Forward mode would multiply an infinite `x` by the zero slope of `hard_swish`'s gate.
    return jax.vjp(function, x)[1](tangent)[0].astype(dtype)


def _formula(
    function: Activation,
    graph_form: Callable[..., Value],
    legacy_form: Callable[..., Array],
    addends: int,
) -> elementwise.Formula:
    """Adds its first `addends` operands, and gives the sum and any others to the forms."""

    def evaluate(form: Callable[..., Any], add: Callable[..., Any], *values: Any) -> Any:
        x = functools.reduce(add, values[:addends])
        return form(function.kind, function.coef, x, *values[addends:])

    return elementwise.Formula(
        functools.partial(evaluate, graph_form, operator.add),
        functools.partial(evaluate, legacy_form, functools.partial(legacy.op_tensor, "add")),
    )


def _legacy_value(kind: str, coef: float, x: Array) -> Array:
    if kind not in ("relu", "clipped_relu", "elu", "sigmoid", "tanh", "silu", "sqrt"):
        raise UnsupportedError(f"cuDNN has no float64 {kind}")
    if kind == "sqrt":
        return jnp.where(x == 0, x, legacy.op_tensor(kind, x, x))  # cuDNN drops the sign of zero.
    y = legacy.activation(kind, coef, x)
    # cuDNN's exp(x) - 1 cancels near zero.
    return jnp.where((x < 0) & (x > -1e-3), coef * jnp.expm1(x), y) if kind == "elu" else y


def _legacy_gradient(kind: str, coef: float, x: Array, dy: Array) -> Array:
    y = _legacy_value(kind, coef, x)
    if kind == "sqrt":
        return legacy.op_tensor("mul", dy, 0.5 / y)
    dx = legacy.activation_backward(kind, coef, y, dy, x)
    # The masks settle the corners and NaN as JAX does.
    if kind == "relu":
        return jnp.where(x > 0, dx, 0)
    return jnp.where((x > 0) & (x < coef), dx, 0) if kind == "clipped_relu" else dx


def _on_cudnn(
    context: Context, x: Array, *biases: Array, function: Activation, dtype: np.dtype
) -> Array:
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, *(b.shape for b in biases)))
    formula = _formula(function, graph_value, _legacy_value, 1 + len(biases))
    return elementwise.run(context, formula, [x, *biases], dtype)


def _gradient_on_cudnn(
    context: Context,
    tangent: Array,
    x: Array,
    *biases: Array,
    function: Activation,
    dtype: np.dtype,
) -> Array:
    x, tangent, *_ = jnp.broadcast_arrays(x, tangent, *biases)
    formula = _formula(function, graph_gradient, _legacy_gradient, 1 + len(biases))
    return elementwise.run(context, formula, [x, *biases, tangent], dtype)


_activate = Op("activation", _reference, [Backend("cudnn", _on_cudnn)])
_activate.def_batch(_activate, broadcasts=True)

# t, x -> f'(x) t. Its own JVP, the second derivative, comes from the reference.
_gradient = Op("activation_gradient", _gradient_reference, [Backend("cudnn", _gradient_on_cudnn)])
_gradient.def_batch(_gradient, broadcasts=True)


@_activate.def_jvp
def _jvp(
    result: Array, addends: Any, tangents: Any, *, function: Activation, context: Context, **_: Any
) -> Array:
    """d f(x + b) = f'(x + b) (dx + db). The next layer keeps the result anyway."""
    at = [result] if function.is_read_off_its_result else addends
    return activation_tangent(function, result, at, tangents, context)


@_gradient.def_transpose
def _transpose(cotangent: Array, operands: Sequence[Any], **params: Any) -> Array:
    """A diagonal map is its own transpose, and that of a broadcast is a sum."""
    return sum_as(_gradient(cotangent, *operands[1:], **params), operands[0], params["context"])

"""Activations, and elementwise arithmetic with broadcasting."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Backend, Context, Implementation, Need, Op, arguments, choose
from jax_cudnn_ops.ops.common import elementwise
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.common.shapes import broadcasts_to, with_rank
from jax_cudnn_ops.ops.pointwise.activation import activate
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial
from jax_cudnn_ops.runtime import extreme, legacy


def _slower_activation(x: Array, function: Activation) -> str | None:
    if function.kind in ("elu", "tanh", "mish", "gelu_exact", "complement"):
        return f"cuDNN is slower than XLA for {function.kind}"
    return elementwise.slower([x], function.result_dtype(x.dtype))


def _slower_extremum(operands: Sequence[Array], dtype: np.dtype, is_scaled: bool) -> str | None:
    reason = "cuDNN would scale in a pass of its own"
    return reason if is_scaled else elementwise.slower(operands, dtype)


_ACTIVATION_BACKENDS = (
    Backend(
        "cudnn",
        unsupported=lambda _, f: f.unsupported(),
        slower=_slower_activation,
        needs=Need.EAGER_CALL,
    ),
)
_CUSTOM_BACKENDS = (Backend("cudnn", unsupported="cuDNN cannot run a Python function"),)
_EXTREMUM_BACKENDS = (Backend("cudnn", slower=_slower_extremum, needs=Need.EAGER_CALL),)


def activation(
    x: ArrayLike,
    kind: str,
    *,
    coef: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Applies an activation function to each element of `x`.

    Args:
        x: any array.
        kind: `"identity"`, `"relu"`, `"clipped_relu"` or `"relu6"`, `"leaky_relu"`, `"elu"`,
            `"sigmoid"`, `"hard_sigmoid"`, `"tanh"`, `"silu"` or `"swish"`, `"hard_swish"`,
            `"mish"`, `"gelu"` (the tanh form), `"gelu_exact"`, `"softplus"`, `"sqrt"` or
            `"complement"` (`1 - x`).
        coef: the ceiling of `"clipped_relu"` (6), the slope of `"leaky_relu"` below zero (0.01) or
            the alpha of `"elu"` (1). A traced one is differentiable, and runs on XLA.

    Examples:
        >>> print(jco.activation(jnp.array([-1.0, 2.0, 9.0]), "clipped_relu"))
        [0. 2. 6.]
    """
    x = arguments.array("activation", "x", x)
    function = Activation.parse("activation", "kind", kind, coef)
    dtype = function.result_dtype(x.dtype)
    context = choose("activation", implementation, _ACTIVATION_BACKENDS, [x], x, function)
    return activate(function, [x], dtype, context)


def custom_activation(
    fn: Callable[[Array], Array],
    derivative: Callable[[Array], Array],
    *,
    implementation: Implementation | None = None,
) -> Callable[..., Array]:
    """Returns an elementwise op that computes `fn(x)` and has the slope `derivative(x)`.

    Where the slope is not finite, no gradient passes. The op always runs on XLA.

    Examples:
        >>> root = jco.custom_activation(jnp.sqrt, lambda x: 0.5 / jnp.sqrt(x))
        >>> print(jax.grad(root)(4.0), jax.grad(root)(0.0))
        0.25 0.0
    """
    op = "custom_activation"
    for name, value in (("fn", fn), ("derivative", derivative)):
        if not callable(value):
            raise TypeError(f"{op}: {name} must be a function, got {value!r}. Pass one of x.")

    @jax.custom_jvp
    def function(x: Array) -> Array:
        y = jnp.asarray(fn(x))
        if y.shape != x.shape:
            raise ValueError(
                f"{op}: fn must keep the shape of x {x.shape}, got {y.shape}. Make it elementwise."
            )
        return y

    @function.defjvp
    def _(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        (x,), (tangent,) = primals, tangents
        y, slope = function(x), derivative(lax.stop_gradient(x))
        if jnp.shape(slope) not in ((), x.shape):
            raise ValueError(
                f"{op}: derivative must keep the shape of x {x.shape}, got {jnp.shape(slope)}. "
                "Make it elementwise."
            )
        # Masking the argument too keeps NaN out of the second derivative.
        finite = jnp.isfinite(slope)
        slope = jnp.where(finite, derivative(jnp.where(finite, x, lax.stop_gradient(x))), 0)
        return y, (jnp.where(finite, tangent, 0) * slope).astype(y.dtype)

    def apply(x: ArrayLike, *, implementation: Implementation | None = implementation) -> Array:
        x = arguments.inexact(arguments.array(op, "x", x))
        choose(op, implementation or "auto", _CUSTOM_BACKENDS, [x])
        return function(x)

    return apply


def gate_bias(
    x: ArrayLike, gate: ArrayLike, *, implementation: Implementation | None = None
) -> Array:
    """Returns `x + gate`, where `gate` broadcasts to the shape of `x`.

    Examples:
        >>> jco.gate_bias(jnp.zeros((2, 4, 4, 8)), jnp.ones((2, 1, 1, 8))).shape
        (2, 4, 4, 8)
    """
    x, gate = arguments.array("gate_bias", "x", x), arguments.array("gate_bias", "gate", gate)
    if not broadcasts_to(gate.shape, x.shape):
        raise ValueError(
            f"gate_bias: gate must broadcast to the shape of x {x.shape}, got {gate.shape}. "
            "Insert axes of size 1, as band_mean(..., keepdims=True) does."
        )
    return _sum_of_products("gate_bias", [x, gate], [[x], [gate]], implementation)


def weighted_sum(
    arrays: Sequence[ArrayLike],
    weights: Sequence[ArrayLike] | ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the sum of `weights[i] * arrays[i]`, accumulated in at least float32.

    Args:
        arrays: one or more arrays that broadcast together.
        weights: one scalar for each, as a list or a vector. They are differentiable.

    Examples:
        >>> print(jco.weighted_sum([jnp.ones(2), jnp.arange(2.0)], [0.5, 2.0]))
        [0.5 2.5]
    """
    op = "weighted_sum"
    operands = arguments.arrays(op, arrays)
    if weights is None:
        return _sum_of_products(op, operands, [[x] for x in operands], implementation)
    listed = list(weights) if arguments.is_sequence(weights) else None  # type: ignore[arg-type]
    if listed is None or len(listed) != len(operands):
        raise ValueError(
            f"{op}: weights must hold {len(operands)} scalars, one for each array, "
            f"got {'no sequence' if listed is None else len(listed)}. Pass a list of that length."
        )
    terms = [[x, arguments.scalar(op, f"weights[{i}]", listed[i])] for i, x in enumerate(operands)]
    return _sum_of_products(op, operands, terms, implementation)


def square(
    x: ArrayLike, *, scale: ArrayLike = 1.0, implementation: Implementation | None = None
) -> Array:
    """Returns `scale * x * x`, with the shape of `x`. `scale` is a differentiable scalar.

    Examples:
        >>> print(jco.square(jnp.arange(3.0), scale=0.5))
        [0.  0.5 2. ]
    """
    x = arguments.array("square", "x", x)
    term = [*arguments.scale("square", "scale", scale), x, x]
    return _sum_of_products("square", [x], [term], implementation)


def binary(
    x: ArrayLike,
    y: ArrayLike,
    op: str,
    *,
    x_scale: ArrayLike = 1.0,
    y_scale: ArrayLike = 1.0,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `op(x_scale * x, y_scale * y)`.

    Args:
        x: any array.
        y: one that broadcasts with it.
        op: `"add"`, `"mul"`, `"min"` or `"max"`. At a tie each side gets half of the gradient.
        x_scale: a differentiable scalar.
        y_scale: likewise.

    Examples:
        >>> print(jco.binary(jnp.arange(3.0), 1.0, "max", x_scale=2.0))
        [1. 2. 4.]
    """
    operands = [arguments.array("binary", "x", x), arguments.array("binary", "y", y)]
    arguments.choice("binary", "op", op, ("add", "mul", "min", "max"))
    left = [*arguments.scale("binary", "x_scale", x_scale), operands[0]]
    right = [*arguments.scale("binary", "y_scale", y_scale), operands[1]]
    if op in ("add", "mul"):
        terms = [left, right] if op == "add" else [left + right]
        return _sum_of_products("binary", operands, terms, implementation)

    rank = len(arguments.broadcast_shape("binary", operands))
    dtype = jnp.result_type(*left, *right)
    case = operands, dtype, len(left + right) > 2
    context = choose("binary", implementation, _EXTREMUM_BACKENDS, operands, *case)
    sides = (with_rank(polynomial([side], dtype, context), rank) for side in (left, right))
    return _extremum(*sides, kind=op, context=context)


def _sum_of_products(
    op: str, operands: list[Array], terms: list[list[Array]], implementation: Implementation | None
) -> Array:
    arguments.broadcast_shape(op, operands)
    dtype = jnp.result_type(*(x for term in terms for x in term))
    context = choose(op, implementation, elementwise.BACKENDS, operands, operands, dtype)
    return polynomial(terms, dtype, context)


def _extremum_reference(x: Array, y: Array, *, kind: str) -> Array:
    return jnp.maximum(x, y) if kind == "max" else jnp.minimum(x, y)


def _extremum_on_cudnn(context: Context, x: Array, y: Array, *, kind: str) -> Array:
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    x, y = (y, x) if y.shape == shape else (jnp.broadcast_to(x, shape), y)
    formula = elementwise.Formula(
        lambda *values: extreme(kind, values), functools.partial(legacy.op_tensor, kind)
    )
    return elementwise.run(context, formula, [x, y], x.dtype)


# cuDNN has no gradient for these, so the reference gives it.
_extremum = Op("extremum", _extremum_reference, [Backend("cudnn", _extremum_on_cudnn)])
_extremum.def_batch(_extremum, broadcasts=True)

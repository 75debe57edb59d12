"""Elementwise arithmetic with broadcasting."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.core.backend import dispatch
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.ops.common.shapes import with_rank
from jax_cudnn_ops.ops.pointwise import cudnn as elementwise
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial
from jax_cudnn_ops.runtime import legacy
from jax_cudnn_ops.runtime.graph import extreme


def gate_bias(
    x: ArrayLike, gate: ArrayLike, *, implementation: Implementation | None = None
) -> Array:
    """Returns `x + gate`, where `gate` broadcasts to the shape of `x`.

    Examples:
        >>> jco.gate_bias(jnp.zeros((2, 4, 4, 8)), jnp.ones((2, 1, 1, 8))).shape
        (2, 4, 4, 8)
    """
    x, gate = arguments.array("gate_bias", "x", x), arguments.array("gate_bias", "gate", gate)
    sizes = zip(reversed(gate.shape), reversed(x.shape), strict=False)
    if gate.ndim > x.ndim or any(size not in (1, full) for size, full in sizes):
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

    def compute(options: Options) -> Array:
        sides = (with_rank(polynomial([side], dtype, options), rank) for side in (left, right))
        return _extremum(*sides, kind=op, options=options)

    def objection() -> str | None:
        if len(left + right) > 2:
            return "cuDNN would scale in a pass of its own"
        return elementwise.objection(operands, dtype)

    return dispatch("binary", compute, operands, implementation, objection)


def _sum_of_products(
    op: str, operands: list[Array], terms: list[list[Array]], implementation: Implementation | None
) -> Array:
    arguments.broadcast_shape(op, operands)
    dtype = jnp.result_type(*(x for term in terms for x in term))
    compute = functools.partial(polynomial, terms, dtype)
    return dispatch(
        op, compute, operands, implementation, lambda: elementwise.objection(operands, dtype)
    )


def _extremum_reference(x: Array, y: Array, *, kind: str) -> Array:
    return jnp.maximum(x, y) if kind == "max" else jnp.minimum(x, y)


def _extremum_route(context: Context, x: Array, y: Array, *, kind: str) -> Array:
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    x, y = (y, x) if y.shape == shape else (jnp.broadcast_to(x, shape), y)
    formula = elementwise.Formula(
        lambda *values: extreme(kind, values), functools.partial(legacy.op_tensor, kind)
    )
    return elementwise.run(context, formula, [x, y], x.dtype)


# cuDNN has no gradient for these, so the reference gives it.
_extremum = Op("extremum", _extremum_reference, _extremum_route)
_extremum.def_batch(_extremum, broadcasts=True)

"""Reductions over any axes."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import FLOATS, Backend, Implementation, Need, accumulator, arguments, choose
from jax_cudnn_ops.ops.reduction import cudnn, primitives, reference

_EXTREMES = ("min", "max", "abs_max")
_SUM_BACKENDS = (Backend("cudnn", slower=cudnn.slower_sum, needs=Need.EAGER_CALL),)
_BACKENDS = (Backend("cudnn", slower="cuDNN has no gradient for it, so XLA would repeat it"),)
_ARG_BACKENDS = (Backend("cudnn", slower="cuDNN would need two passes"),)


def reduce(
    x: ArrayLike,
    op: str,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Reduces `x` over one axis, several, or by default all, accumulating in at least float32.

    Args:
        x: any array.
        op: `"sum"`, `"mean"`, `"prod"`, `"prod_nonzero"`, `"min"`, `"max"`, `"abs_max"`,
            `"norm1"`, `"norm2"` or `"logsumexp"`. Tied extremes share the gradient equally.
        axis: the axes to reduce.
        keepdims: whether they stay, with size 1.

    Examples:
        >>> print(jco.reduce(jnp.array([[3.0, 4.0], [0.0, 1.0]]), "norm2", axis=1))
        [5. 1.]
    """
    x = arguments.array("reduce", "x", x)
    arguments.choice("reduce", "op", op, ("sum", "mean", *reference.KINDS))
    axes = tuple(sorted(arguments.axes("reduce", range(x.ndim) if axis is None else axis, x.shape)))
    if op == "mean":
        return mean("reduce", x, axes, [], keepdims, implementation)
    if op in _EXTREMES:
        _check_not_empty("reduce", op, x, axes)
    backends = _SUM_BACKENDS if op == "sum" else _BACKENDS
    context = choose("reduce", implementation, backends, [x], x, axes)
    if op == "sum":
        y = primitives.total(x, axes, context, dtype=x.dtype if x.dtype in FLOATS else None)
    else:
        operand = arguments.inexact(x) if op in ("norm2", "logsumexp") else x
        y = primitives.reduce(operand, kind=op, axes=axes, context=context)
    y = y.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else y
    return y if arguments.flag("reduce", "keepdims", keepdims) else y.squeeze(axes)


def arg_reduce(
    x: ArrayLike, op: str, axis: int, *, implementation: Implementation | None = None
) -> Array:
    """Returns the index along `axis` of the first `"min"`, `"max"` or `"abs_max"`.

    As in `jnp.argmax`, a NaN counts as the extreme. The result has the shape of `x` less `axis`.

    Examples:
        >>> print(jco.arg_reduce(jnp.array([1.0, -5.0, 5.0]), "abs_max", axis=0))
        1
    """
    x = arguments.array("arg_reduce", "x", x)
    arguments.choice("arg_reduce", "op", op, _EXTREMES)
    axis = arguments.axis("arg_reduce", axis, x.shape)
    _check_not_empty("arg_reduce", op, x, [axis])
    context = choose("arg_reduce", implementation, _ARG_BACKENDS, [x])
    values = jnp.abs(x) if op == "abs_max" else x
    if context.backend == "xla":
        return reference.first_extreme(values, axis, smallest=op == "min")
    # cuDNN's indices need not be the first of a tie, so it finds the value and XLA the place.
    best = primitives.reduce(lax.stop_gradient(x), kind=op, axes=(axis,), context=context)
    return jnp.argmax((values.astype(best.dtype) == best) | jnp.isnan(values), axis)


def mean(
    op: str,
    x: Array,
    axes: tuple[int, ...],
    factors: Sequence[Array],
    keepdims: bool,
    implementation: Implementation | None,
) -> Array:
    """The mean over `axes`, times the scalar `factors`."""
    dtype = jnp.result_type(arguments.inexact_dtype(x.dtype), *factors)
    count = math.prod(x.shape[axis] for axis in axes)
    context = choose(op, implementation, _SUM_BACKENDS, [x], x, axes)
    divisor = count if jax.export.is_symbolic_dim(count) else float(count)
    narrow = None if factors else dtype  # With factors, the one rounding comes after them.
    means = primitives.total(arguments.inexact(x), axes, context, divisor=divisor, dtype=narrow)
    wide = accumulator(dtype)
    for factor in factors:
        means = means.astype(wide) * factor.astype(wide)
    y = means.astype(dtype)
    return y if arguments.flag(op, "keepdims", keepdims) else y.squeeze(axes)


def _check_not_empty(op: str, kind: str, x: Array, axes: Sequence[int]) -> None:
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(
            f"{op}: {kind!r} needs at least one element along axes {tuple(axes)}, "
            f"got x of shape {x.shape}. Handle the empty case before the call."
        )

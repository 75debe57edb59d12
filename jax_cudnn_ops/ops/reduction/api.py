"""Reductions over any axes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.core.backend import dispatch
from jax_cudnn_ops.core.dtypes import FLOAT64, FLOATS, accumulator
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.ops.common.shapes import can_align, collapse, shifted
from jax_cudnn_ops.ops.reduction import cudnn as stages
from jax_cudnn_ops.ops.reduction.primitives import total
from jax_cudnn_ops.runtime.graph import Value, extreme, where

_REFERENCES: dict[str, Callable[..., Array]] = {
    "prod": jnp.prod,
    "prod_nonzero": lambda x, **over: jnp.prod(jnp.where(x == 0, jnp.ones((), x.dtype), x), **over),
    "min": jnp.min,
    "max": jnp.max,
    "abs_max": lambda x, **over: jnp.max(jnp.abs(x), **over),
    "norm1": lambda x, **over: jnp.sum(jnp.abs(x), **over),
    "norm2": lambda x, **over: jnp.sqrt(jnp.sum((x * jnp.conj(x)).real, **over)),
}
_EXTREMES = ("min", "max", "abs_max")
_NO_GRADIENT = "cuDNN has no gradient for this reduction, so XLA would have to repeat it"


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
            `"norm1"` or `"norm2"`. Tied extremes share the gradient equally.
        axis: the axes to reduce.
        keepdims: whether they stay, with size 1.

    Examples:
        >>> print(jco.reduce(jnp.array([[3.0, 4.0], [0.0, 1.0]]), "norm2", axis=1))
        [5. 1.]
    """
    x = arguments.array("reduce", "x", x)
    arguments.choice("reduce", "op", op, ("sum", "mean", *_REFERENCES))
    axes = tuple(sorted(arguments.axes("reduce", range(x.ndim) if axis is None else axis, x.shape)))
    if op == "mean":
        return mean("reduce", x, axes, [], keepdims, implementation)
    if op in _EXTREMES:
        _check_not_empty("reduce", op, x, axes)

    def compute(options: Options) -> Array:
        if op == "sum":
            y = total(x, axes, options, dtype=x.dtype if x.dtype in FLOATS else None)
        else:
            operand = arguments.inexact(x) if op == "norm2" else x
            y = _reduce(operand, kind=op, axes=axes, options=options)
        y = y.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else y
        return y if keepdims else y.squeeze(axes)

    objection = functools.partial(_sum_objection, x, axes) if op == "sum" else lambda: _NO_GRADIENT
    return dispatch("reduce", compute, [x], implementation, objection)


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

    def compute(options: Options) -> Array:
        values = jnp.abs(x) if op == "abs_max" else x
        if options.implementation == "xla":
            return _first_extreme(values, axis, smallest=op == "min")
        # cuDNN's indices need not be the first of a tie, so it finds the value and XLA the place.
        best = _reduce(lax.stop_gradient(x), kind=op, axes=(axis,), options=options)
        return jnp.argmax((values == best) | jnp.isnan(values), axis)

    return dispatch(
        "arg_reduce", compute, [x], implementation, lambda: "cuDNN would need two passes"
    )


def _first_extreme(x: Array, axis: int, *, smallest: bool) -> Array:
    """On a GPU `jnp.argmax` may pick any NaN, so floats are ranked as integers."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.argmin(x, axis) if smallest else jnp.argmax(x, axis)
    x = lax.stop_gradient(-x if smallest else x).astype(accumulator(x.dtype))
    integers = jnp.iinfo(f"int{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, integers.dtype)
    ranks = jnp.where(bits < 0, integers.min - bits, bits)
    return jnp.argmax(jnp.where(jnp.isnan(x), integers.max, ranks), axis)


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

    def compute(options: Options) -> Array:
        divisor = count if jax.export.is_symbolic_dim(count) else float(count)
        narrow = None if factors else dtype  # With factors, the one rounding comes after them.
        means = total(arguments.inexact(x), axes, options, divisor=divisor, dtype=narrow)
        y = math.prod(factors, start=means).astype(dtype)  # type: ignore[attr-defined]
        return y if keepdims else y.squeeze(axes)

    return dispatch(op, compute, [x], implementation, functools.partial(_sum_objection, x, axes))


def _sum_objection(x: Array, axes: Sequence[int]) -> str | None:
    if x.dtype == FLOAT64:
        return "cuDNN's float64 routines are slower than XLA"
    sizes, reduced = collapse(x.shape, [axis in axes for axis in range(x.ndim)])
    if not any(reduced):
        return "there is nothing to add"
    is_per_item = all(x.shape[axis] == 1 or axis in axes for axis in range(1, x.ndim))
    if reduced[-1] and (0 in axes or not is_per_item):
        return "cuDNN is slower than XLA along the last axes"
    is_narrow = not reduced[-1] and sizes[-1] < 8 and can_align(*sizes[-2:])
    if x.shape[-1] % 8 and not is_narrow:
        return "cuDNN is slower than XLA unless rows hold a multiple of 8 elements"
    return None


def _check_not_empty(op: str, kind: str, x: Array, axes: Sequence[int]) -> None:
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(
            f"{op}: {kind!r} needs at least one element along axes {tuple(axes)}, "
            f"got x of shape {x.shape}. Handle the empty case before the call."
        )


def _reference(x: Array, *, kind: str, axes: tuple[int, ...]) -> Array:
    return _REFERENCES[kind](x.astype(accumulator(x.dtype)), axis=axes, keepdims=True)


def _formula(kind: str, slices: Sequence[Value]) -> Value:
    match kind:
        case "prod":
            return functools.reduce(operator.mul, slices)
        case "prod_nonzero":
            return _formula("prod", [where(x.apply("CMP_NEQ", 0), x, 1) for x in slices])
        case "min" | "max":
            return extreme(kind, slices)
        case "abs_max":
            return extreme("max", [x.apply("ABS") for x in slices])
        case "norm1":
            return functools.reduce(operator.add, (x.apply("ABS") for x in slices))
        case "norm2":
            return functools.reduce(operator.add, (x * x for x in slices)).apply("SQRT")
    raise KeyError(kind)


def _route(context: Context, x: Array, *, kind: str, axes: tuple[int, ...]) -> Array:
    reference = functools.partial(_reference, kind=kind)
    y = stages.reduce_in_stages(
        context,
        x,
        axes,
        kernel=functools.partial(stages.combine_slices, functools.partial(_formula, kind)),
        legacy_mode=kind,
        reference=reference,
        # A partial product that is zero has underflowed, and must count.
        finish=functools.partial(_reference, kind="prod" if kind == "prod_nonzero" else kind),
    )
    if x.dtype == FLOAT64 and kind in ("min", "max"):
        # cuDNN starts from the largest finite number, which hides a run of infinities.
        in_doubt = jnp.any(jnp.abs(y) == jnp.finfo(x.dtype).max)
        return lax.cond(in_doubt, lambda: reference(x, axes=axes), lambda: y)
    return y


# cuDNN has no gradient for these, so the reference gives it.
_reduce = Op("reduce", _reference, _route)


@_reduce.def_batch
def _batch(x: Array, *, kind: str, axes: tuple[int, ...], options: Options) -> Array:
    return _reduce(x, kind=kind, axes=shifted(axes), options=options)

"""Batch norm with a primitive for each launch, for statistics under a mask or across a name.

A collective must stand outside our primitives, where `vmap` and `shard_map` can see it. So the
derivative is written out here. Its tangent has two linear steps with a sum over the name between
them, and the transpose of each is one of the backward kernels.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import (
    Backend,
    Context,
    Need,
    Op,
    accumulator,
    is_linear,
    saveable,
    sharding,
)
from jax_cudnn_ops.core.functions import Rule
from jax_cudnn_ops.core.vjp import over_groups
from jax_cudnn_ops.ops.norm import moments, native_batch, reference
from jax_cudnn_ops.ops.norm.moments import Moments, Spread
from jax_cudnn_ops.ops.norm.native_batch import Point
from jax_cudnn_ops.ops.norm.reference import PIXELS, Norm, Normalised


def batch_norm(*operands: Any, context: Context, norm: Norm, axis_name: Any) -> Normalised:
    """Takes the operands of `reference.matrix_norm`, and a mask of `(N, 1)` or `(N, C)`."""
    return _batch_norm(context, norm, Spread(axis_name), *sharding.vary_together(operands))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _batch_norm(context: Context, norm: Norm, spread: Spread, *operands: Any) -> Normalised:
    return _forward(context, norm, spread, *operands, training=False)[0]


def _forward(
    context: Context, norm: Norm, spread: Spread, *operands: Any, training: bool
) -> tuple[Normalised, Point, Array, Moments]:
    x, scale, bias, residual, mask = operands
    params: Any = dict(context=context, norm=norm, groups=0)
    count, (shift, offset, variance) = saveable(_moments(x, mask, **params), context)
    parts = count, shift, count * offset, count * (variance + offset**2)
    count, found = moments.pooled(*parts, total=spread.sum)
    shift, offset, variance = found = found.unless_empty(count)
    point = Point(x, residual, mask, shift, *_factors(norm, offset, variance, scale, bias))
    y, passed = saveable(_rescale(point, training=training, **params), context)
    statistics = shift + offset, lax.rsqrt(variance + norm.epsilon), variance
    return (
        Normalised(y, *lax.stop_gradient(statistics)),
        point._replace(passed=passed),
        count,
        found,
    )


def _factors(norm: Norm, offset: Array, variance: Array, scale: Array, bias: Array) -> Any:
    gain = lax.rsqrt(variance + norm.epsilon) * scale
    return gain, bias - offset * gain


@_batch_norm.defjvp
def _jvp(context: Context, norm: Norm, spread: Spread, operands: Any, tangents: Any) -> Any:
    """With `d` for `x - shift`: d offset = mean(dx), and d variance = 2 mean((d - offset) dx)."""
    (_, scale, bias, *_), (dx, dscale, dbias, dresidual, _) = operands, tangents
    context = context.given(Need.GRADIENT)
    params: Any = dict(context=context, norm=norm, groups=0)
    results, point, count, found = _forward(context, norm, spread, *operands, training=True)

    direct, *sums = _along_x(point, dx, **params)
    doffset, dproduct = (total / count for total in spread.sum(sums))
    _, (dgain, dlift) = jax.jvp(
        functools.partial(_factors, norm),
        (found.offset, found.variance, scale, bias),
        (doffset, 2 * (dproduct - found.offset * doffset), dscale, dbias),
    )
    dy = direct + _along_factors(point, dgain, dlift, dresidual, **params)
    return results, Normalised(dy, *map(jnp.zeros_like, results[1:]))


def _moments_reference(x: Array, mask: Array | None, *, norm: Norm) -> tuple[Array, Moments]:
    if mask is None:
        _, found = moments.centre(x, PIXELS)
        return jnp.full_like(found.shift, x.size // x.shape[-1]), found
    count, _, found = moments.under_mask(x, mask, PIXELS)
    return jnp.broadcast_to(count, found.shift.shape), found


def _y(point: Point, norm: Norm) -> Array:
    x, residual, mask, shift, gain, lift, _ = point
    distance = x.astype(gain.dtype) - shift
    y = reference.sparing_padding(lambda d: d * gain + lift, distance, mask)
    y = y if residual is None else y + residual.astype(y.dtype)
    return (norm.function(y) if norm.relu else y).astype(x.dtype)


def _rescale_reference(point: Point, *, training: bool, norm: Norm) -> tuple[Array, Array | None]:
    y = _y(point, norm)
    return y, norm.passed(y) if norm.relu and training else None


def _along_x_reference(point: Point, dx: Array, *, norm: Norm) -> tuple[Array, Array, Array]:
    """The tangent of `y` while the factors stay, and the sums of `dx` and of `d * dx`."""
    _, direct = jax.jvp(lambda x: _y(point._replace(x=x), norm), (point.x,), (dx,))
    wide, counts = accumulator(dx.dtype), True if point.mask is None else point.mask
    distance, dx = (
        jnp.where(counts, a, 0) for a in (point.x.astype(wide) - point.shift, dx.astype(wide))
    )
    return direct, dx.sum(PIXELS, keepdims=True), (distance * dx).sum(PIXELS, keepdims=True)


def _along_factors_reference(point: Point, *tangents: Any, norm: Norm) -> Array:
    """The tangent of `y` for those of the gain, the lift and the residual."""

    def y(gain: Array, lift: Array, residual: Array | None) -> Array:
        return _y(point._replace(gain=gain, lift=lift, residual=residual), norm)

    return jax.jvp(y, (point.gain, point.lift, point.residual), tangents)[1]


def _to_x_reference(point: Point, *cotangents: Array, norm: Norm) -> Array:
    along = functools.partial(_along_x_reference, point, norm=norm)
    return jax.linear_transpose(along, point.x)(cotangents)[0]


def _to_factors_reference(point: Point, dy: Array, *, norm: Norm) -> Any:
    along = functools.partial(_along_factors_reference, point, norm=norm)
    return jax.linear_transpose(along, point.gain, point.lift, point.residual)(dy)


def _define(
    name: str, formula: Rule, kernel: Rule | None = None, witness: Rule | None = None
) -> Op:
    """The `formula` takes images, and the primitive and its `kernel` take matrices."""

    def on_matrices(*operands: Any, norm: Norm, **params: Any) -> Any:
        return reference.on_images(functools.partial(formula, norm=norm, **params), norm, *operands)

    backends = [Backend("native", over_groups(kernel, static=1))] if kernel else []
    op = Op(f"batch_norm_{name}", over_groups(on_matrices), backends, witness=witness)
    op.def_batch_by_groups()
    return op


def _transpose_into(other: Op, cotangents: Any, operands: Any, **params: Any) -> Any:
    point, *linear = operands
    found = other(point, *(cotangents if isinstance(cotangents, tuple) else [cotangents]), **params)
    return list(itertools.compress(jax.tree.leaves(found), map(is_linear, jax.tree.leaves(linear))))


_moments = _define("moments", _moments_reference, native_batch.take_moments, lambda x, _: x)
_rescale = _define("rescale", _rescale_reference, native_batch.rescale, lambda point: point.x)
_along_x = _define("along_x", _along_x_reference)
_along_factors = _define("along_factors", _along_factors_reference)
# These follow the forward pass, which leaves the relu's bits in memory if it is a kernel.
_to_x = _define("to_x", _to_x_reference, native_batch.to_x, lambda point, *_: point.passed)
_to_factors = _define(
    "to_factors", _to_factors_reference, native_batch.to_factors, lambda point, _: point.passed
)
for _along, _to in [(_along_x, _to_x), (_along_factors, _to_factors)]:
    _along.def_transpose(functools.partial(_transpose_into, _to))
    _to.def_transpose(functools.partial(_transpose_into, _along))

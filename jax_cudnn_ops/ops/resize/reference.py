"""`resize` in `jax.numpy`: along each axis in turn, a weighted sum of a few gathers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import accumulator
from jax_cudnn_ops.ops.resize.axis import Axis

_LONGEST_RUN = 16  # Taps.


@functools.partial(jax.jit, static_argnames="axes", inline=True)
def resize(x: Array, *, axes: Sequence[Axis]) -> Array:
    """Of `(N, *sizes, channels)`."""
    shape = x.shape[0], *(axis.outputs for axis in axes), x.shape[-1]
    if 0 in (*x.shape, *shape):
        return jnp.zeros_like(x, shape=shape)
    for at in cheapest_order(axes):
        resample = _resample if axes[at].is_static else _gather
        x = resample(x, axes[at], 1 + at)
    return x


def cheapest_order(axes: Sequence[Axis]) -> list[int]:
    """Of the axes that change. It keeps the array small, and smallest for the inner axes."""

    def key(at: int) -> tuple[float, int]:
        growth = axes[at].outputs / axes[at].inputs if axes[at].is_static else 1
        return growth, at if growth < 1 else -at

    return sorted((at for at, axis in enumerate(axes) if not axis.is_kept), key=key)


def _gather(x: Array, axis: Axis, at: int) -> Array:
    wide = accumulator(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else np.dtype(np.float32)
    starts, weights = axis.table(jnp.finfo(wide).dtype)

    def take(x: Array, pixels: Array) -> Array:
        index = (*[slice(None)] * at, pixels)
        return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    if axis.filter.is_nearest and not axis.is_transposed:
        return take(x, starts)

    # A long span is summed in runs. XLA fuses the gathers of a run, and may store only its sum.
    span = weights.shape[1]
    runs = -(-span // _LONGEST_RUN) if isinstance(span, int) else span
    length = -(-span // runs) if isinstance(span, int) else 1
    xp = weights.__array_namespace__()
    weights = xp.pad(weights[..., 0], [(0, 0), (0, runs * length - span)])
    firsts = starts[:, None] + length * xp.arange(runs, dtype=np.int32)[None]

    widened = x.astype(wide)  # So that a tangent, too, is summed in that type.

    def term(tap: int) -> Array:
        values = take(widened, xp.minimum(firsts + tap, axis.inputs - 1))
        weight = xp.expand_dims(weights[:, tap::length], [*range(at), *range(at + 2, values.ndim)])
        return jnp.where(weight == 0, 0, values) * weight.astype(wide)  # Zero keeps out a NaN.

    sums = functools.reduce(jnp.add, map(term, range(length)))
    if runs != 1 and length > 1:
        sums = lax.optimization_barrier(sums)  # A CPU would store each term.
    return sums.sum(at + 1).astype(x.dtype)


_resample = jax.custom_jvp(_gather, nondiff_argnums=(1, 2))


@_resample.defjvp
def _(axis: Axis, at: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Any]:
    """The tangent is written as the transpose of a gather, so that the gradient is that gather."""
    y = _resample(*primals, axis, at)
    if not jnp.issubdtype(y.dtype, jnp.inexact):
        return y, np.zeros(y.shape, jax.dtypes.float0)
    pull_back = functools.partial(_gather, axis=axis.transpose(), at=at)
    return y, jax.linear_transpose(pull_back, y)(*tangents)[0]

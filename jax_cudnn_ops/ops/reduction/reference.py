"""Reductions in `jax.numpy`. They keep their axes, and accumulate in at least float32.

The axes come back last, so that XLA cancels that against a caller's `squeeze`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import accumulator

KINDS: dict[str, Callable[..., Array]] = {
    "prod": jnp.prod,
    "prod_nonzero": lambda x, **over: jnp.prod(jnp.where(x == 0, jnp.ones((), x.dtype), x), **over),
    "min": jnp.min,
    "max": jnp.max,
    "abs_max": lambda x, **over: jnp.max(jnp.abs(x), **over),
    "norm1": lambda x, **over: jnp.sum(jnp.abs(x), **over),
    "norm2": lambda x, **over: jnp.sqrt(jnp.sum((x * jnp.conj(x)).real, **over)),
    "logsumexp": jax.nn.logsumexp,
}


def reduce(x: Array, *, kind: str, axes: tuple[int, ...]) -> Array:
    return jnp.expand_dims(KINDS[kind](x.astype(accumulator(x.dtype)), axis=axes), axes)


def total(x: Array, *, axes: tuple[int, ...], divisor: Any = 1, dtype: Any = None) -> Array:
    sums = jnp.sum(x.astype(accumulator(x.dtype)), axes)
    return jnp.expand_dims(divide(sums, divisor, dtype), axes)


def divide(sums: Array, divisor: Any, dtype: np.dtype | None) -> Array:
    y = sums if divisor == 1 else sums / divisor
    return y if dtype is None else y.astype(dtype)


def first_extreme(x: Array, axis: int, *, smallest: bool) -> Array:
    """On a GPU `jnp.argmax` may pick any NaN, so floats are ranked as integers."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.argmin(x, axis) if smallest else jnp.argmax(x, axis)
    x = lax.stop_gradient(-x if smallest else x).astype(accumulator(x.dtype))
    integers = jnp.iinfo(f"int{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, integers.dtype)
    ranks = jnp.where(bits < 0, integers.min - bits, bits)
    return jnp.argmax(jnp.where(jnp.isnan(x), integers.max, ranks), axis)

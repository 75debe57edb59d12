"""Where an op's arrays have their batch, and how that is divided among devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.core.dtypes import accumulator


class BatchAxes(NamedTuple):
    """As in `vmap`, with None for a weight.

    If the first operand has none, the op mixes its rows, which then stay together.
    """

    operands: Any = 0
    results: Any = 0
    depth: int = 0  # How many of the last group axes come after the shards, and so stay whole.

    def __str__(self) -> str:
        return str(self.first)  # Keeps printed jaxprs short.

    @property
    def first(self) -> int | None:
        return jax.tree.leaves(self.operands, lambda axis: axis is None)[0]


def map_axes(f: Callable[[Any, int | None], Any], axes: Any, arrays: Any) -> Any:
    """`f(array, axis)` for each array, where `axes` is a prefix of the pytree `arrays`."""

    def on_subtree(axis: int | None, subtree: Any) -> Any:
        return jax.tree.map(lambda x: f(x, axis), subtree)

    return jax.tree.map(on_subtree, axes, arrays, is_leaf=lambda axis: axis is None)


def split(x: Array, axis: int | None, groups: int, parts: int, to: int = 0) -> Array:
    """Makes equal parts of a batch axis the group axis `to`. A weight goes to every part."""
    if axis is None:
        return jnp.moveaxis(jnp.broadcast_to(x, (parts, *x.shape)), 0, to)
    at = groups + axis
    divided = x.reshape(*x.shape[:at], parts, x.shape[at] // parts, *x.shape[at + 1 :])
    return jnp.moveaxis(divided, at, to)


def join(x: Array, axis: int | None, groups: int, source: int = 0) -> Array:
    """The transpose of `split`."""
    if axis is None:
        return x.sum(source, accumulator(x.dtype)).astype(x.dtype)
    at = groups + axis
    return jax.lax.collapse(jnp.moveaxis(x, source, at), at, at + 2)

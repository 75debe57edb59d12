"""All that lies around each layer of a recurrent network: layouts, padding, dropout, directions."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.core import sharding
from jax_cudnn_ops.core.dtypes import promote
from jax_cudnn_ops.ops.recurrent import reference
from jax_cudnn_ops.ops.recurrent.reference import Cell, State
from jax_cudnn_ops.ops.recurrent.weights import RNNWeights


@dataclasses.dataclass(frozen=True)
class Stack:
    """The computation, on checked arguments. Inside, arrays are time-major."""

    cell: Cell
    state_sizes: Any  # A `State` of them.
    batch_axis: int | None
    reverse: bool
    dropout_rate: float
    keeps_dtype: tuple[str | None, ...]  # The fields of a given state that come back in their own.
    layer: Callable[..., tuple[Array, State]]  # As `reference.layer`.

    def __call__(
        self,
        x: Array,
        layers: list[list[RNNWeights]],
        state: State | None,
        lengths: Array | None,
        resets: Array | None,
        key: Array | None,
    ) -> tuple[Array, State]:
        def time_major(array: Array) -> Array:
            axis = self.batch_axis
            return array[:, None] if axis is None else jnp.moveaxis(array, axis, 1)

        x, resets = jax.tree.map(time_major, (x, resets))
        (steps, batch, _), directions = x.shape, len(layers[0])
        shape = len(layers), directions, batch
        if state is None:
            starts = jax.tree.map(lambda size: jnp.zeros((*shape, size), x.dtype), self.state_sizes)
        else:
            starts = jax.tree.map(lambda s: s.reshape(*shape, s.shape[-1]), state)
        starts = self.cell.typed(starts, x.dtype)
        if lengths is not None:
            lengths = jnp.clip(lengths.reshape(batch), 0, steps)
            x = reference.zero_padding(x, lengths)

        def in_order(array: Array) -> Array:
            return reference.reverse_rows(array, lengths) if self.reverse else array

        x, resets = jax.tree.map(in_order, (x, resets))
        ends = []
        for index, layer in enumerate(layers):
            if index and key is not None:
                keep = jax.random.bernoulli(
                    jax.random.fold_in(key, index), 1 - self.dropout_rate, x.shape
                )
                x = jnp.where(keep, x / (1 - self.dropout_rate or 1), 0)
            start = jax.tree.map(operator.itemgetter(index), starts)
            weights = jax.tree.map(lambda *each: jnp.stack(each), *layer)
            # A scan's carry must vary over the same mesh axes before and after a step.
            x, end = self.layer(*sharding.vary_together((x, start, weights, lengths, resets)))
            if self.cell.clip is not None:
                has_run = steps > 0 if lengths is None else (lengths > 0)[None, :, None]
                end = end._replace(c=jnp.where(has_run, self.cell.clipped(end.c), end.c))
            ends.append(end)
        x, last = in_order(x), jax.tree.map(lambda *each: jnp.concatenate(each), *ends)
        for name, given in state._asdict().items() if state else ():
            if name in self.keeps_dtype and given is not None:
                restored = _as_given(getattr(last, name), given, steps, lengths)
                last = last._replace(**{name: restored})
        if self.batch_axis is None:
            return x[:, 0], jax.tree.map(lambda s: s[:, 0], last)
        return jnp.moveaxis(x, 1, self.batch_axis), last


def _as_given(end: Array, given: Array, steps: int, lengths: Array | None) -> Array:
    """`end` in the dtype of `given`, which a row with no steps returns unrounded."""
    if not jnp.issubdtype(given.dtype, jnp.floating):
        return end
    if promote(end, given.dtype) == end.dtype:
        return end.astype(given.dtype)
    has_run = steps != 0 if lengths is None else (lengths > 0)[None, :, None]
    return jnp.where(has_run, end.astype(given.dtype), given.reshape(end.shape))

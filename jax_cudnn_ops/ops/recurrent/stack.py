"""All that lies around each layer of a recurrent network: layouts, padding, dropout, directions."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.core import sharding
from jax_cudnn_ops.ops.recurrent import reference
from jax_cudnn_ops.ops.recurrent.reference import Cell, State
from jax_cudnn_ops.ops.recurrent.weights import RNNWeights


@dataclasses.dataclass(frozen=True)
class Stack:
    """The computation, on checked arguments. Inside, arrays are time-major."""

    cell: Cell
    state_sizes: Any  # A `State` of them.
    batch_axis: int | None
    dropout_rate: float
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
            state = jax.tree.map(lambda size: jnp.zeros((*shape, size), x.dtype), self.state_sizes)
        starts = jax.tree.map(lambda s: s.reshape(*shape, s.shape[-1]), state)
        starts = self.cell.typed(starts, x.dtype)
        if lengths is not None:
            lengths = jnp.clip(lengths.reshape(batch), 0, steps)
            x = reference.zero_padding(x, lengths)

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
        last = jax.tree.map(lambda *each: jnp.concatenate(each), *ends)
        if self.batch_axis is None:
            return x[:, 0], jax.tree.map(lambda s: s[:, 0], last)
        return jnp.moveaxis(x, 1, self.batch_axis), last

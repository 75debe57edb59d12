"""All that lies around each layer of a recurrent network: layouts, padding, dropout, directions."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.core import sharding
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.ops.recurrent import cudnn as recurrent_route
from jax_cudnn_ops.ops.recurrent import native as recurrent_kernel
from jax_cudnn_ops.ops.recurrent.reference import Cell, State, Weights, scan


@dataclasses.dataclass(frozen=True)
class Stack:
    """The computation, on checked arguments. Inside, arrays are time-major."""

    cell: Cell
    state_sizes: tuple[int, ...]
    batch_axis: int | None
    dropout_rate: float
    unroll: int
    options: Options
    is_native: bool

    def __call__(
        self,
        x: Array,
        layers: list[list[Weights]],
        state: State | None,
        lengths: Array | None,
        resets: Array | None,
        key: Array | None,
    ) -> tuple[Array, State]:
        def time_major(array: Array) -> Array:
            return (
                array[:, None]
                if self.batch_axis is None
                else jnp.moveaxis(array, self.batch_axis, 1)
            )

        x, resets = jax.tree.map(time_major, (x, resets))
        (steps, batch, _), directions = x.shape, len(layers[0])
        shapes = [(len(layers), directions, batch, size) for size in self.state_sizes]
        starts = [
            jnp.zeros(shape, x.dtype) if state is None else state[i].reshape(shape)
            for i, shape in enumerate(shapes)
        ]
        if lengths is not None:
            lengths = jnp.clip(lengths.reshape(batch), 0, steps)
            x = _zero_padding(x, lengths)

        ends = []
        for index, layer in enumerate(layers):
            if index and key is not None:
                keep = jax.random.bernoulli(
                    jax.random.fold_in(key, index), 1 - self.dropout_rate, x.shape
                )
                x = jnp.where(keep, x / (1 - self.dropout_rate or 1), 0)
            x, end = self._layer(x, tuple(start[index] for start in starts), layer, lengths, resets)
            ends.append(end)
        last = tuple(map(jnp.concatenate, zip(*ends, strict=True)))
        if self.batch_axis is None:
            return x[:, 0], tuple(s[:, 0] for s in last)
        return jnp.moveaxis(x, 1, self.batch_axis), last

    def _layer(
        self,
        x: Array,
        state: State,
        directions: list[Weights],
        lengths: Array | None,
        resets: Array | None,
    ) -> tuple[Array, State]:
        weights = tuple(map(jnp.stack, zip(*directions, strict=True)))
        # A scan's carry must vary over the same mesh axes before and after a step.
        x, state, weights, lengths, resets = sharding.vary_trees_together(
            (x, state, weights, lengths, resets)
        )
        if self.is_native:
            masks = _is_live(x, lengths), resets
            y, (h, *c) = recurrent_kernel.layer(self.cell, x, state, weights, *masks, self.options)
        else:
            y, (h, *c) = self._all_forward(x, state, weights, lengths, resets)
        if c and self.cell.clip is not None:
            has_run = x.shape[0] > 0 if lengths is None else (lengths > 0)[None, :, None]
            c = [jnp.where(has_run, self.cell.clipped(c[0]), c[0])]
        return y, (h, *c)

    def _all_forward(
        self, x: Array, state: State, weights: Weights, lengths: Array | None, resets: Array | None
    ) -> tuple[Array, State]:
        """Both directions run forward and side by side, the second on reversed rows."""
        is_paired = len(weights[0]) == 2
        xs = jnp.stack([x, _reverse(x, lengths)]) if is_paired else x[None]
        if self.options.implementation == "xla":
            one = functools.partial(
                scan, self.cell, is_live=_is_live(x, lengths), resets=resets, unroll=self.unroll
            )
            ys, last = jax.vmap(one)(xs, state, weights)
        else:
            ys, last = recurrent_route.layer(self.cell, xs, state, weights, lengths, self.options)
        y = jnp.concatenate([ys[0], _reverse(ys[1], lengths)], -1) if is_paired else ys[0]
        return _zero_padding(y, lengths), last


def _is_live(x: Array, lengths: Array | None) -> Array | None:
    return None if lengths is None else jnp.arange(x.shape[0])[:, None] < lengths[None]


def _zero_padding(x: Array, lengths: Array | None) -> Array:
    is_live = _is_live(x, lengths)
    return x if is_live is None else jnp.where(is_live[..., None], x, 0)


def _reverse(x: Array, lengths: Array | None) -> Array:
    """Reverses each row within its length, and leaves its padding in place."""
    if lengths is None or x.size == 0:
        return x[::-1]
    steps = jnp.arange(x.shape[0])[:, None]
    sources = jnp.where(steps < lengths[None], lengths[None] - 1 - steps, steps)
    return jax.vmap(_permute_steps, 1, 1)(x, sources)


def _permute_steps(row: Array, sources: Array) -> Array:
    return row.at[sources].get(
        mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )

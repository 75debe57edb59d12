"""The CTC loss in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import accumulator

NEVER = -1e30
"""Stands for the logarithm of zero, and keeps sums and their gradients finite."""


def loss(logits: Array, is_frame: Array, labels: Array, *, blank: int) -> Array:
    """The forward algorithm. Each label is padded with blanks, and fits its frames."""
    logits = jnp.where(is_frame[..., None], logits.astype(accumulator(logits.dtype)), 0)
    log_probs = jnp.maximum(jax.nn.log_softmax(logits), NEVER)
    # The states are a blank before each label and after the last.
    edge = min(1, labels.shape[1]) if isinstance(labels.shape[1], int) else 1
    states = lax.pad(labels, jnp.int32(blank), [(0, 0, 0), (edge, 1, 1)])
    emissions = jnp.take_along_axis(log_probs, states[:, None, :], 2, mode="clip")
    may_skip = states != _shift(states, 2, blank)

    def step(alpha: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        emission, counts = frame
        skipped = jnp.where(may_skip, _shift(alpha, 2, NEVER), NEVER)
        arrival = jax.nn.logsumexp(jnp.stack([alpha, _shift(alpha, 1, NEVER), skipped]), 0)
        return jnp.where(counts[:, None], arrival + emission, alpha), None

    start = jnp.full_like(states, NEVER, log_probs.dtype).at[:, 0].set(0)
    alpha, _ = lax.scan(step, start, (emissions.swapaxes(0, 1), is_frame.T))
    from_last = 2 * jnp.sum(labels != blank, 1, keepdims=True) - jnp.arange(states.shape[1])[None]
    return -jax.nn.logsumexp(jnp.where((from_last == 0) | (from_last == 1), alpha, NEVER), 1)


def _shift(x: Array, places: int, fill: float) -> Array:
    return jnp.pad(x, [(0, 0), (places, 0)], constant_values=fill)[:, : x.shape[1]]


def loss_and_gradient(logits: Array, *rest: Array, blank: int) -> list[Array]:
    wide = logits.astype(accumulator(logits.dtype))
    losses, pullback = jax.vjp(lambda x: loss(x, *rest, blank=blank), wide)
    return [losses, *pullback(jnp.ones_like(losses))]

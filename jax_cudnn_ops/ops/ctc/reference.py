"""The speech ops in `jax.numpy`.

Each row's labels are padded with blanks, hold only other classes, and fit the row's frames.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import accumulator

NEVER = -1e30
"""Stands for the logarithm of zero, and keeps sums and their gradients finite."""


def loss(logits: Array, is_frame: Array, labels: Array, *, blank: int) -> Array:
    return _loss_of(_emissions(logits, is_frame, labels, blank), is_frame, labels, blank)


def loss_and_gradient(logits: Array, *rest: Array, blank: int) -> list[Array]:
    wide = logits.astype(accumulator(logits.dtype))
    losses, pullback = jax.vjp(lambda x: loss(x, *rest, blank=blank), wide)
    return [losses, *pullback(jnp.ones_like(losses))]


def flows(logits: Array, is_frame: Array, labels: Array, *, blank: int) -> Array:
    """`(B, T, L)`: the probability that an alignment is on each label in each frame."""
    emissions = _emissions(logits, is_frame, labels, blank)
    return jax.grad(lambda x: -_loss_of(x, is_frame, labels, blank).sum())(emissions)[..., 1::2]


def align(logits: Array, is_frame: Array, labels: Array, *, blank: int) -> tuple[Array, Array]:
    """Viterbi's algorithm gives the likeliest path, which is undefined in padding, and its loss."""
    states = _states(labels, blank)

    def forward(best: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
        (emission, counts), ways = frame, _ways(best, states, blank)
        moves = jnp.where(counts[:, None], lax.argmax(ways, 0, jnp.int8), 0)
        return jnp.where(counts[:, None], ways.max(0) + emission, best), moves

    def backward(state: Array, moves: Array) -> tuple[Array, Array]:
        return state - jnp.take_along_axis(moves, state, 1).astype(state.dtype), state[:, 0]

    emissions = _emissions(logits, is_frame, labels, blank)
    best, moves = lax.scan(forward, _start(emissions), (emissions.swapaxes(0, 1), is_frame.T))
    ends = _ends(best, labels, blank)
    last = ends.shape[1] - 1 - lax.argmax(ends[:, ::-1], 1, jnp.int32)
    _, visited = lax.scan(backward, last[:, None].astype(jnp.int32), moves, reverse=True)
    return jnp.take_along_axis(states, visited.T, 1), -ends.max(1)


def path_loss(logits: Array, is_frame: Array, path: Array) -> Array:
    return -jnp.where(is_frame, _log_probs(logits, is_frame, path[..., None])[..., 0], 0).sum(1)


def best_classes(logits: Array, is_frame: Array) -> Array:
    return jnp.where(is_frame, lax.argmax(logits, 2, jnp.int32), 0)


def transducer_loss(logits: Array, is_frame: Array, labels: Array, *, blank: int) -> Array:
    return _transducer_loss_of(_node_emissions(logits, is_frame, labels, blank), labels, blank)


def transducer_flows(logits: Array, is_frame: Array, labels: Array, *, blank: int) -> Array:
    """`(B, T, L + 1, 2)`: the probability of leaving each node by a blank, and by a label."""
    emissions = _node_emissions(logits, is_frame, labels, blank)
    return jax.grad(lambda x: -_transducer_loss_of(x, labels, blank).sum())(emissions)


def _log_probs(logits: Array, counts: Array, classes: Array) -> Array:
    """Of some classes alone, which saves an array. Logits that do not count may hold anything."""
    logits = jnp.where(counts[..., None], logits.astype(accumulator(logits.dtype)), 0)
    top = lax.stop_gradient(logits.max(-1, keepdims=True))
    taken = jnp.take_along_axis(logits, classes, -1, mode="clip") - top
    return jnp.maximum(taken - jnp.log(jnp.exp(logits - top).sum(-1, keepdims=True)), NEVER)


def _states(labels: Array, blank: int) -> Array:
    """A blank before each label and after the last."""
    edge = min(1, labels.shape[1]) if isinstance(labels.shape[1], int) else 1
    return lax.pad(labels, jnp.int32(blank), [(0, 0, 0), (edge, 1, 1)])


def _emissions(logits: Array, is_frame: Array, labels: Array, blank: int) -> Array:
    return _log_probs(logits, is_frame, _states(labels, blank)[:, None])


def _loss_of(emissions: Array, is_frame: Array, labels: Array, blank: int) -> Array:
    """The forward algorithm."""
    states = _states(labels, blank)

    def step(alpha: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        emission, counts = frame
        arrival = jax.nn.logsumexp(_ways(alpha, states, blank), 0)
        return jnp.where(counts[:, None], arrival + emission, alpha), None

    alpha, _ = lax.scan(step, _start(emissions), (emissions.swapaxes(0, 1), is_frame.T))
    return -jax.nn.logsumexp(_ends(alpha, labels, blank), 1)


def _start(emissions: Array) -> Array:
    shape = emissions.shape[0], emissions.shape[2]
    return jnp.full_like(emissions, NEVER, shape=shape).at[:, 0].set(0)


def _ways(alpha: Array, states: Array, blank: int) -> Array:
    """To each state: from itself, from the one before, and over a blank from another label."""
    skipped = jnp.where(states != _shift(states, 2, blank), _shift(alpha, 2, NEVER), NEVER)
    return jnp.stack([alpha, _shift(alpha, 1, NEVER), skipped])


def _ends(alpha: Array, labels: Array, blank: int) -> Array:
    """An alignment ends on the last label, or on the blank after it."""
    from_last = 2 * jnp.sum(labels != blank, 1, keepdims=True) - jnp.arange(alpha.shape[1])[None]
    return jnp.where((from_last == 0) | (from_last == 1), alpha, NEVER)


def _node_emissions(logits: Array, is_frame: Array, labels: Array, blank: int) -> Array:
    """Of a blank and of the next label. At a node that does not count, a blank is certain."""
    is_reached = jnp.pad(labels != blank, [(0, 0), (1, 0)], constant_values=True)
    counts = is_frame[:, :, None] & is_reached[:, None]
    labels = jnp.pad(labels, [(0, 0), (0, 1)], constant_values=blank)[:, None]
    classes = jnp.stack([jnp.full_like(labels, blank), labels], 3)
    taken = _log_probs(logits, counts, classes)
    of_labels = jnp.where(counts & (labels != blank), taken[..., 1], NEVER)
    return jnp.stack([jnp.where(counts, taken[..., 0], 0), of_labels], 3)


def _transducer_loss_of(emissions: Array, labels: Array, blank: int) -> Array:
    """The forward algorithm, one diagonal at a time."""

    def step(carry: tuple[Array, Array], diagonal: tuple[Array, Array]) -> tuple[Any, None]:
        (stayed, left), (of_blanks, of_labels) = carry, diagonal
        alpha = jnp.logaddexp(stayed, _shift(left, 1, NEVER))
        return (alpha + of_blanks, alpha + of_labels), None

    start = _start(emissions)
    diagonals = _diagonals(emissions[..., 0], 0), _diagonals(emissions[..., 1], NEVER)
    (stayed, _), _ = lax.scan(step, (start, jnp.full_like(start, NEVER)), diagonals)
    return -jnp.take_along_axis(stayed, jnp.sum(labels != blank, 1, keepdims=True), 1)[:, 0]


def _diagonals(x: Array, fill: float) -> Array:
    """`[t + u, b, u]` holds `x[b, t, u]`. Columns that are cut one short each start one later."""
    batch, frames, columns = x.shape
    padded = jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, 0), (0, columns)], constant_values=fill)
    steps = frames + columns - 1
    skewed = lax.collapse(padded, 1)[:, : columns * steps].reshape(batch, columns, steps)
    return skewed.transpose(2, 0, 1)


def _shift(x: Array, places: int, fill: float) -> Array:
    return jnp.pad(x, [(0, 0), (places, 0)], constant_values=fill)[:, : x.shape[1]]

"""The CTC loss and its gradient on `cudnnCTCLoss_v8`.

cuDNN wants the blank at 0, each row's frames first, and the labels end to end. It gets only the
classes that a row uses, as *symbols* numbered from the blank, which also saves it most of its work.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import FLOAT32, FLOAT64, Context, CustomVjp, Saved, UnsupportedError
from jax_cudnn_ops.ops.ctc import reference
from jax_cudnn_ops.ops.ctc.reference import NEVER
from jax_cudnn_ops.runtime import Step, View, custom_call, kernels, map_items

_LONGEST_LABEL, _LONGEST_DETERMINISTIC_LABEL, _MOST_FRAMES = 2047, 255, 65_535
_SHORTEST_PADDING = 16  # With labels padded to under 5, cuDNN writes past its shared memory.
_SMALLEST_LOG_PROB = -60.0  # cuDNN takes exponentials in float32, which end near -87.


def _forward(
    context: Context, logits: Array, is_frame: Array, labels: Array, *, training: bool, blank: int
) -> list[Array]:
    """cuDNN gives the losses and their gradient in one call, so that is the residual."""
    frames, length = logits.shape[1], labels.shape[1]
    if logits.dtype == FLOAT64:
        raise UnsupportedError("cuDNN has no float64 CTC loss")
    if length > _LONGEST_LABEL or frames > _MOST_FRAMES:
        raise UnsupportedError(
            f"cuDNN takes up to {_LONGEST_LABEL} labels and {_MOST_FRAMES} frames, "
            f"not {length} and {frames}"
        )
    if context.options.deterministic and length > _LONGEST_DETERMINISTIC_LABEL:
        raise UnsupportedError(
            f"cuDNN is deterministic for up to {_LONGEST_DETERMINISTIC_LABEL} labels, not {length}"
        )
    return map_items(
        functools.partial(_group, blank=blank),
        [logits, is_frame, labels],
        _workspace_floats(frames, length + 1, max(length, _SHORTEST_PADDING)),
    )


def _backward(context: Context, saved: Saved, dy: Array, *, blank: int) -> list[Any]:
    logits, is_frame, _ = saved.operands
    gradient = jnp.where(is_frame[..., None], saved.residuals * dy[:, None, None], 0)
    return [gradient.astype(logits.dtype), None, None]


def _residuals(operands: Any, losses: Array, *, blank: int) -> Array:
    return reference.loss_and_gradient(*operands, blank=blank)[1]


loss = CustomVjp("cudnn", "ctc_loss", reference.loss, _forward, _backward, _residuals)


def _group(logits: Array, is_frame: Array, labels: Array, *, blank: int) -> list[Array]:
    """The gradient is `softmax(logits)` less the share of the alignments that take each class."""
    batch, frames, classes = logits.shape
    size = min(classes, labels.shape[1] + 1)
    rows = jnp.arange(batch)[:, None]

    is_labelled = jnp.any(labels[:, :, None] == jnp.arange(classes, dtype=jnp.int32)[None, None], 1)
    is_labelled &= (jnp.arange(classes) != blank)[None]
    symbol_of_class = jnp.where(is_labelled, jnp.cumsum(is_labelled, 1, dtype=jnp.int32), size)
    symbol_of_class = jnp.where((jnp.arange(classes) == blank)[None], 0, symbol_of_class)
    class_of_symbol = _invert(symbol_of_class, size)
    place_of_frame = jnp.where(is_frame, jnp.cumsum(is_frame, 1, dtype=jnp.int32) - 1, frames)
    frame_at_place = _invert(place_of_frame, frames)

    logits = logits.astype(FLOAT32)
    scores = _pick(logits, frame_at_place, class_of_symbol, -jnp.inf)
    normalisers = jax.nn.logsumexp(logits, 2)
    normalisers = jnp.where(normalisers == jnp.inf, jnp.nan, normalisers)  # As in a softmax.
    used_normalisers = jax.nn.logsumexp(scores, 2)
    is_placed = frame_at_place < frames
    # With no symbol left in a frame, its loss comes from the normalisers.
    log_probs = jnp.where(scores > -jnp.inf, scores - used_normalisers[..., None], NEVER)
    is_read = is_placed[..., None] & (class_of_symbol < classes)[:, None]

    symbols, frame_counts = symbol_of_class[rows, labels], is_frame.sum(1, dtype=jnp.int32)
    losses, gradient = _align(jnp.maximum(log_probs, NEVER), is_read, symbols, frame_counts)

    # The symbols' share of each frame was left out above.
    shares = used_normalisers - normalisers.at[rows, frame_at_place].get(mode="clip")
    losses -= jnp.sum(jnp.where(is_placed, jnp.maximum(shares, NEVER), 0), 1)
    occupancy = _pick(jnp.exp(log_probs) - gradient, place_of_frame, symbol_of_class, 0.0)
    probs = jnp.exp(logits - normalisers[..., None])
    return [losses, jnp.where(is_frame[..., None], probs - occupancy, 0)]


def _invert(places: Array, size: int) -> Array:
    """For each of `size` places, the index that goes there, or one past the last if none does."""
    batch, count = places.shape
    inverse = jnp.full((batch, size), count, jnp.int32).at[jnp.arange(batch)[:, None], places]
    return inverse.set(jnp.arange(count, dtype=jnp.int32)[None], mode="drop")


def _pick(x: Array, frames: Array, columns: Array, fill: float) -> Array:
    """`x[b, frames[b, i], columns[b, j]]`, and `fill` past the end of either axis."""

    def row(x: Array, frames: Array, columns: Array) -> Array:
        # One index for both axes would be written out, at three times the size of the result.
        take = functools.partial(jnp.take, mode="fill", fill_value=fill)
        return take(take(x, frames, 0), columns, 1)

    return jax.vmap(row)(x, frames, columns)


def _align(
    log_probs: Array, is_read: Array, symbols: Array, frame_counts: Array
) -> tuple[Array, Array]:
    """The losses and their gradient, which is undefined past each row's frames."""
    label_counts = jnp.sum(symbols > 0, 1, dtype=jnp.int32)
    # cuDNN gets an empty label wrong. Such a row has one symbol, so both results are zero.
    is_empty = label_counts == 0
    padded = jnp.pad(log_probs, [(0, 0), (0, 0), (0, max(0, 2 - log_probs.shape[2]))])
    losses, gradient = _cudnn(
        jnp.where(padded >= _SMALLEST_LOG_PROB, padded, _SMALLEST_LOG_PROB),
        jnp.maximum(symbols, 1),
        jnp.maximum(label_counts, 1),
        jnp.maximum(frame_counts, 1),
    )
    is_extreme = jnp.any(is_read & ~(log_probs >= _SMALLEST_LOG_PROB), (1, 2))
    # A frame's gradient sums to zero, unless cuDNN has lost a state, as it can for long labels.
    drift = jnp.max(jnp.abs(gradient.sum(2)), 1, where=is_read[..., 0], initial=0)
    is_wrong = (is_extreme | ~(drift <= 1e-4 + 5e-6 * losses)) & ~is_empty
    inputs = [is_wrong.astype(jnp.uint8), padded, symbols, label_counts, frame_counts]
    losses, gradient = _redo(inputs, [losses, gradient])
    gradient = jnp.where(is_empty[:, None, None], 0, gradient[..., : log_probs.shape[2]])
    return jnp.where(is_empty, 0, losses), gradient


def _workspace_floats(frames: int, symbols: int, length: int) -> int:
    """What cuDNN needs for one row."""
    states = 2 * length + 1
    return frames * (symbols + 2 * states) + states + 2


def _cudnn(logits: Array, labels: Array, label_counts: Array, frame_counts: Array) -> list[Array]:
    (batch, frames, symbols), length = logits.shape, max(labels.shape[1], _SHORTEST_PADDING)
    labels = jnp.pad(labels, [(0, 0), (0, length - labels.shape[1])])
    offsets = jnp.arange(length, dtype=jnp.int32)[None]
    starts = (jnp.cumsum(label_counts) - label_counts)[:, None]
    places = jnp.where(offsets < label_counts[:, None], starts + offsets, labels.size)
    joined = jnp.ones(labels.size, jnp.int32).at[places].set(labels, mode="drop")

    dims, strides = (frames, batch, symbols), (symbols, frames * symbols, 1)
    vectors = [View.packed(i, [n]) for i, n in enumerate([labels.size, batch, batch, batch], 1)]
    step = Step(
        "ctc",
        [View(0, dims, strides), *vectors, View(5, dims, strides)],
        dict(longest_label=length, deterministic=length <= _LONGEST_DETERMINISTIC_LABEL),
    )
    return custom_call.run(
        [step],
        [logits, joined, label_counts, frame_counts],
        [ShapeDtypeStruct(shape, FLOAT32) for shape in [(batch,), logits.shape]],
        workspace_bytes=custom_call.aligned(4 * batch * _workspace_floats(frames, symbols, length)),
        is_estimate=True,
    )


def _redo(inputs: list[Array], results: list[Array]) -> list[Array]:
    """Overwrites the results of the marked rows. A `lax.cond` would wait for the device."""
    batch, frames, symbols = results[1].shape
    length = inputs[2].shape[1]
    scratch = ShapeDtypeStruct((8 * batch * (frames + 2) * (2 * length + 1),), jnp.uint8)
    constants: Any = dict(kFrames=frames, kSymbols=symbols, kLabels=length)
    outputs: Any = [*results, scratch]
    return kernels.launch("ops/ctc/ctc_redo", inputs, outputs, blocks=batch, **constants)[:2]

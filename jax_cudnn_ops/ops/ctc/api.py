"""The public speech ops: the CTC's loss, alignment and decoding, and the transducer's loss."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Implementation, Shape, arguments, choose, sharding
from jax_cudnn_ops.ops.common import limits
from jax_cudnn_ops.ops.ctc import primitives

_IMPOSSIBLE_LOSS = 1e5


def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    impossible_loss: ArrayLike = _IMPOSSIBLE_LOSS,
    implementation: Implementation | None = None,
) -> Array:
    """Returns each row's CTC loss, `(B,)` in float32 or wider, as `optax.ctc_loss` does.

    Args:
        logits: `(B, T, classes)`, before the softmax.
        logit_paddings: `(B, T)`, non-zero at frames to skip. They may lie anywhere, hold anything,
            and get zero gradient.
        labels: `(B, L)` whole numbers of any type. A row with one that is not a class, or that
            equals `blank_id`, gets NaN and zero gradient.
        label_paddings: `(B, L)`, non-zero at labels to skip. They too may hold anything.
        blank_id: the class of the blank.
        impossible_loss: for a row that no alignment fits. Its gradient is zero.

    Examples:
        >>> frames = jco.lengths_to_paddings([2], 4)
        >>> print(f"{jco.ctc_loss(jnp.zeros((1, 4, 3)), frames, [[1]], [[0]])[0]:.3f}")
        1.099
    """
    op = "ctc_loss"
    logits, is_frame, blank = _check_frames(op, logits, logit_paddings, blank_id)
    labels, is_label = _check_labels(op, labels, label_paddings, logits.shape)
    impossible_loss = arguments.real(op, "impossible_loss", impossible_loss)
    impossible_loss = arguments.scalar(op, "impossible_loss", impossible_loss)
    context = choose(op, implementation, primitives.CTC_BACKENDS, [logits, labels], logits, labels)
    losses = functools.partial(primitives.loss, blank=blank, context=context)
    operands = logits, is_frame, labels, is_label, impossible_loss
    return sharding.keep_batch_sharded(losses, operands, (logits, 0), result_axes=0)


def ctc_align(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Finds the likeliest alignment of each row's labels. The arguments are those of `ctc_loss`.

    Returns:
        path: `(B, T)` in int32, a class for each frame. It is the blank in padded frames, and in
            all frames of a row whose score is not finite.
        score: `(B,)` in float32 or wider, the path's log-probability. It is `-inf` where no
            alignment fits, and NaN where a label is not valid.

    Examples:
        >>> logits = jnp.log(jnp.array([[[0.1, 0.8, 0.1], [0.5, 0.3, 0.2], [0.6, 0.1, 0.3]]]))
        >>> path, score = jco.ctc_align(logits, [[0, 0, 0]], [[1, 2]], [[0, 0]])
        >>> print(path, f"{jnp.exp(score[0]):.2f}")
        [[1 0 2]] 0.12
    """
    op = "ctc_align"
    logits, is_frame, blank = _check_frames(op, logits, logit_paddings, blank_id)
    labels, is_label = _check_labels(op, labels, label_paddings, logits.shape)
    backends = primitives.ALIGN_BACKENDS
    context = choose(op, implementation, backends, [logits, labels], logits, labels)
    align = functools.partial(primitives.align, blank=blank, context=context)
    operands = logits, is_frame, labels, is_label
    return sharding.keep_batch_sharded(align, operands, (logits, 0), result_axes=(0, 0))


def ctc_greedy_decode(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Takes each frame's likeliest class, joins repeats, and drops blanks.

    The arguments are those of `ctc_loss`. A padded frame does not part two repeats.

    Returns:
        labels: `(B, T)` in int32. Each row's labels come first, and then zeros.
        label_paddings: `(B, T)` in float32, 0 at the labels and 1 after them.

    Examples:
        >>> logits = jax.nn.one_hot(jnp.array([[1, 1, 0, 1, 2, 2]]), 3)
        >>> print(*jco.ctc_greedy_decode(logits, jnp.zeros((1, 6))))
        [[1 1 2 0 0 0]] [[0. 0. 0. 1. 1. 1.]]
    """
    op = "ctc_greedy_decode"
    logits, is_frame, blank = _check_frames(op, logits, logit_paddings, blank_id)
    context = choose(op, implementation, primitives.DECODE_BACKENDS, [logits])
    decode = functools.partial(primitives.greedy_decode, blank=blank, context=context)
    return sharding.keep_batch_sharded(decode, (logits, is_frame), (logits, 0), result_axes=(0, 0))


def transducer_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    implementation: Implementation | None = None,
) -> Array:
    """Returns each row's RNN-T loss, `(B,)` in float32 or wider, as torchaudio's `rnnt_loss` does.

    A row that no alignment fits gets 1e5 and zero gradient.

    Args:
        logits: `(B, T, U + 1, classes)`, before the softmax. `logits[b, t, u]` predicts what frame
            `t` emits after `u` labels. Those past a row's count of labels may hold anything.
        logit_paddings: `(B, T)`, as for `ctc_loss`.
        labels: `(B, U)`, as for `ctc_loss`.
        label_paddings: `(B, U)`, as for `ctc_loss`.
        blank_id: the class of the blank, which ends a frame.

    Examples:
        >>> print(f"{jco.transducer_loss(jnp.zeros((1, 2, 2, 3)), [[0, 0]], [[1]], [[0]])[0]:.4f}")
        2.6027
    """
    op, axes = "transducer_loss", ("batch", "frames", "labels + 1", "classes")
    logits, is_frame, blank = _check_frames(op, logits, logit_paddings, blank_id, axes)
    labels, is_label = _check_labels(op, labels, label_paddings, logits.shape)
    if logits.shape[2] != labels.shape[1] + 1:
        raise ValueError(
            f"{op}: logits must have {labels.shape[1] + 1} places on axis 2 to match labels "
            f"{labels.shape}, got {logits.shape}. Predict once before the first label and once "
            "after each, and leave the start symbol out of labels."
        )
    backends = primitives.TRANSDUCER_BACKENDS
    context = choose(op, implementation, backends, [logits, labels], logits, labels)
    losses = functools.partial(primitives.loss, blank=blank, context=context)
    operands = logits, is_frame, labels, is_label, jnp.float32(_IMPOSSIBLE_LOSS)
    return sharding.keep_batch_sharded(losses, operands, (logits, 0), result_axes=0)


def lengths_to_paddings(lengths: ArrayLike, size: int) -> Array:
    """Returns `(*lengths.shape, size)` in float32: 0 within each length, and 1 after it.

    Examples:
        >>> print(jco.lengths_to_paddings([1, 3], 3))
        [[0. 1. 1.]
         [0. 0. 0.]]
    """
    op = "lengths_to_paddings"
    size = arguments.size(op, "size", size)
    lengths = arguments.integers(op, "lengths", lengths, most=size)
    limits.check_growth(op, lengths, (*lengths.shape, size), "size")
    positions = lax.broadcasted_iota(jnp.int32, (*(1,) * lengths.ndim, size), lengths.ndim)
    return (positions >= lengths[..., None]).astype(jnp.float32)


def _check_frames(
    op: str,
    value: Any,
    paddings: Any,
    blank_id: Any,
    axes: tuple[str, ...] = ("batch", "frames", "classes"),
) -> tuple[Array, Array, int]:
    """Returns the logits, the frames that count, and the blank's class counted from 0."""
    logits = arguments.inexact(arguments.real(op, "logits", value))
    if logits.ndim != len(axes) or logits.shape[-1] == 0:
        raise ValueError(
            f"{op}: logits must have shape ({', '.join(axes)}), got {logits.shape}. "
            "For one sequence add a batch axis with logits[None]."
        )
    is_frame = ~_check_paddings(op, "logit_paddings", paddings, logits.shape[:2])
    blank, classes = arguments.integer(op, "blank_id", blank_id), logits.shape[-1]
    if not -classes <= blank < classes:
        raise ValueError(
            f"{op}: blank_id must be one of the {classes} classes of logits {logits.shape}, "
            f"got {blank}. Pass one from 0 to {classes - 1}."
        )
    return logits, is_frame, blank % classes


def _check_labels(op: str, value: Any, paddings: Any, logits: Shape) -> tuple[Array, Array]:
    """Returns the labels, with -1 for a traced one that is not whole, and where they count."""
    given = arguments.numbers(op, "labels", value)
    if given.ndim != 2 or given.shape[0] != logits[0]:
        raise ValueError(
            f"{op}: labels must have shape ({logits[0]}, length) to match logits {logits}, "
            f"got {given.shape}. Put the batch first, and pad to one length."
        )
    is_label = ~_check_paddings(op, "label_paddings", paddings, given.shape)
    labels = arguments.integers(op, "labels", given, most=logits[-1], paddings=paddings)
    if jnp.issubdtype(given.dtype, jnp.floating):
        labels = jnp.where(given == given.round(), labels, -1)
    return labels, is_label


def _check_paddings(op: str, name: str, value: Any, shape: Shape) -> Array:
    paddings = arguments.mask(op, name, value)
    if paddings.shape != shape:
        raise ValueError(
            f"{op}: {name} must have shape {shape}, got {paddings.shape}. "
            f"To make it from lengths, use lengths_to_paddings(lengths, {shape[1]})."
        )
    return paddings

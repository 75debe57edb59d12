"""The rows of the speech ops. Paddings and labels come from the signs of a float input."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from support import alignments, oracles
from support.harness import Row


def ctc_arguments(logits, signs, blank):
    """One padded frame at most, and up to two labels, which may repeat."""
    is_set = (signs > 0).astype("int32")
    frame_paddings = np.int32([[0, 1, 0, 0]]) * is_set[:, :1] > 0
    labels = (blank + 1 + 2 * is_set[:, 1:3]) % logits.shape[-1]
    counts = is_set[:, 3:4] + is_set[:, 4:]
    return frame_paddings, labels, np.int32([[0, 1]]) >= counts


def ctc(logits, signs, *, blank):
    losses = jco.ctc_loss(logits, *ctc_arguments(logits, signs, blank), blank_id=blank)
    return losses.astype(logits.dtype)


def ctc_oracle(logits, signs, *, blank):
    rows = zip(logits, *ctc_arguments(logits, signs, blank), strict=True)
    return np.array([oracles.ctc(x[~gaps], label[~ends], blank) for x, gaps, label, ends in rows])


def transducer(logits, signs):
    losses = jco.transducer_loss(logits, *ctc_arguments(logits, signs, 1), blank_id=1)
    return losses.astype(logits.dtype)


def transducer_oracle(logits, signs):
    rows = zip(logits, *ctc_arguments(logits, signs, 1), strict=True)
    f = alignments.transducer_over_all_paths
    return np.array([f(x[~gaps], label[~ends], 1) for x, gaps, label, ends in rows])


def align(logits, signs):
    """The path, and the score after it."""
    path, score = jco.ctc_align(logits, *ctc_arguments(logits, signs, 0))
    return jnp.concatenate([x.astype(logits.dtype) for x in (path, score[:, None])], 1)


def align_oracle(logits, signs):
    results = np.zeros((len(logits), 5))
    for y, x, gaps, label, ends in zip(
        results, logits, *ctc_arguments(logits, signs, 0), strict=True
    ):
        y[:4][~gaps], y[4] = alignments.best_of_all_paths(x[~gaps], label[~ends], 0)
    return results


def decode(logits, signs):
    """The labels, and -1 in padding. They scale a logit, so that there is a gradient."""
    labels, ends = jco.ctc_greedy_decode(logits, ctc_arguments(logits, signs, 0)[0])
    return (labels.astype(logits.dtype) - ends.astype(logits.dtype)) * logits[..., 0]


def decode_oracle(logits, signs):
    results = np.full(logits.shape[:2], -1)
    for y, x, gaps in zip(results, logits, ctc_arguments(logits, signs, 0)[0], strict=True):
        labels = alignments.spelling(x[~gaps].argmax(1), 0)
        y[: len(labels)] = labels
    return results * logits[..., 0]


SHAPES, NATIVE = ((4, 4, 5), (4, 5)), dict(backend="native", transformed=True)
ROWS = [
    Row(
        f"ctc_loss-blank_{blank}",
        partial(ctc, blank=blank),
        partial(ctc_oracle, blank=blank),
        SHAPES,
        (2, 2),
        float64=False,
        second_order=blank == 2,
        transformed=blank == 2,
        native_calls=(2, 3) if blank == 2 else None,
    )
    for blank in (0, 2)
]
ROWS += [
    Row("transducer_loss", transducer, transducer_oracle, ((4, 4, 3, 4), (4, 5)), (2, 3), **NATIVE),
    Row("ctc_align", align, align_oracle, SHAPES, (2, 2), **NATIVE),
    Row("ctc_greedy_decode", decode, decode_oracle, SHAPES, (1, 1), second_order=False, **NATIVE),
]

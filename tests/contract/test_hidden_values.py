"""What is padded, dropped or cut off never changes a live result or its gradient.

Each test has fixed shapes, so that all its examples share one program.
"""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.harness import REFERENCE, assert_close, normal, skip_auto, value_and_pullback
from support.rows.band import join

import jax_cudnn_ops as jco

JUNK = st.sampled_from(np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 2.5, 1]).tolist())


def spoil(data, x, is_hidden):
    junk = data.draw(arrays("float32", x.shape, elements=JUNK))
    return np.where(is_hidden, junk, x)


@functools.cache
def step(f):
    return jax.jit(functools.partial(value_and_pullback, f))


@jax.jit
def ctc(logits, *rest):
    return value_and_pullback(lambda x: jco.ctc_loss(x, *rest), [logits], np.ones(len(logits)))


@skip_auto
@pytest.mark.usefixtures("implementation")
@given(arrays(bool, (3, 7)), arrays(bool, (3, 3)), st.data())
def test_padded_frames_and_labels(gaps, label_gaps, data):
    """The loss is that of the live frames and labels alone, moved to the front of their rows."""
    logits, labels = normal((3, 7, 4)), np.float32([[1, 2, 1], [3, 3, 2], [2, 1, 1]])
    spoilt = spoil(data, logits, gaps[..., None]), gaps, spoil(data, labels, label_gaps), label_gaps
    losses, (gradient,) = ctc(*spoilt)

    rows = np.arange(3)[:, None]
    frames, places = ((rows, np.argsort(x, 1, kind="stable")) for x in (gaps, label_gaps))
    expected, (slopes,) = ctc(logits[frames], gaps[frames], labels[places], label_gaps[places])
    assert np.isfinite(losses).all()
    assert_close([losses, gradient[frames]], [expected, slopes])
    assert not gradient[gaps].any()


def pooled(op, **options):
    return lambda x: op(x, (2,), 3, [(1, 0)], **options)


KEY = np.zeros(2, np.uint32)
GRID = np.float32([[[[-0.9, 0.5], [-0.45, -0.5], [7, 0]]]] * 2)
# Each op of an `(2, 10, 8)` array, and the places along its middle axis that no result reads.
HIDING = {
    "max_pool": (pooled(jco.max_pool), [1, 4, 7]),
    "avg_pool": (pooled(jco.avg_pool, count_include_pad=False), [1, 4, 7]),
    "im2col": (lambda x: jco.im2col(x, (2,), strides=3, padding=[(-1, 0)]), [0, 3, 6, 9]),
    "conv": (lambda x: jco.conv(x, normal((2, 8, 8)), padding=[(-2, -1)]), [0, 1, 9]),
    "band_select": (lambda x: jco.band_select(x, 2, 7, axis=1), [0, 1, 7, 8, 9]),
    "band_concat": (lambda x: join(x[:, :3], x, x, axis=1, max_bands=9), [6, 7, 8, 9]),
    "grid_sample": (lambda x: jco.grid_sample(x[:, None], GRID), [4, 5, 6, 7, 8, 9]),
}


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *(pytest.param(name, "xla", marks=REFERENCE.marks) for name in HIDING),
        *((name, "cudnn") for name in HIDING),
        *((name, "native") for name in ("max_pool", "avg_pool", "grid_sample")),
    ],
    indirect=["implementation"],
)
@pytest.mark.usefixtures("implementation")
@given(st.data())
def test_places_that_are_cut_off(name, data):
    (f, places), x = HIDING[name], normal((2, 10, 8))
    dy, is_hidden = normal(jax.eval_shape(f, x).shape, seed=1), np.isin(range(10), places)[:, None]
    y, (dx,) = step(f)([spoil(data, x, is_hidden)], dy)
    assert_close((y, [dx]), step(f)([x], dy))
    assert not np.asarray(dx)[:, places].any()


def padded(x):
    return jco.transform(x, padding=[(1, 2), (0, 3)], scale=2.0)


@skip_auto
@pytest.mark.usefixtures("implementation")
@given(st.data())
def test_the_cotangent_of_padding(data):
    x, dy = normal((3, 5)), normal((6, 8), seed=1)
    _, (dx,) = step(padded)([x], spoil(data, dy, padded(x) == 0))
    assert_close(dx, 2 * dy[1:4, :5])


def dropped(x, rate=0.5):
    return jco.dropout(KEY, x, rate)


@pytest.mark.parametrize(
    ("implementation", "rates"), [("cudnn", []), ("auto", [0.5])], indirect=["implementation"]
)
@pytest.mark.usefixtures("implementation")
@given(st.data())
def test_dropped_elements(rates, data):
    """A traced rate has a gradient, which sums over all elements."""
    x, dy = normal((4, 8)), normal((4, 8), seed=1)
    expected = step(dropped)([x, *rates], dy)
    is_dropped = expected[0] == 0
    x, dy = (spoil(data, a, is_dropped) for a in (x, dy))
    assert_close(step(dropped)([x, *rates], dy), expected)

"""A size given as a number has a limit, and within it the program does not grow with the size."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import lower_for_cuda

import jax_cudnn_ops as jco

pytestmark = pytest.mark.every_case

x, kernel = np.ones((2, 4, 6, 8), np.float32), np.ones((3, 3, 8, 8), np.float32)
theta = np.ones((1, 2, 3), np.float32)
LONG = np.ones((1, 2**17, 1), np.int8)
MILLION, BILLION = 10**6, 10**9

TOO_LARGE = [
    ("under 10^9 points", lambda: jco.affine_grid(theta, (1, BILLION))),
    ("under 10^9 points", lambda: jco.affine_grid(theta, (40_000, 25_000))),
    ("2^38 elements", lambda: jco.affine_grid(theta.repeat(2000, 0), (10_000, 10_000))),
    ("under 2^31 places", lambda: jco.max_pool(x, (MILLION, MILLION), padding="SAME")),
    ("under 2^31 places", lambda: jco.avg_pool(x, (MILLION, MILLION))),
    ("under 2^31 places", lambda: jco.im2col(x, (MILLION, MILLION), padding="SAME")),
    ("under 2^31 places", lambda: jco.divisive_norm(x, MILLION, means=x)),
    ("under 2^31 places", lambda: jco.local_response_norm(x, 10**12)),
    ("2^38 elements", lambda: jco.avg_pool(x, (2, 2), padding=MILLION)),
    ("2^38 elements", lambda: jco.conv(x, kernel, padding=MILLION)),
    ("2^38 elements", lambda: jco.conv_transpose(x, kernel, strides=MILLION)),
    ("2^38 elements", lambda: jco.conv_transpose(x, kernel, dilation=MILLION, padding=0)),
    ("2^38 elements", lambda: jco.im2col(x, (2, 2), dilation=MILLION, padding="SAME")),
    ("2^38 elements", lambda: jco.im2col(x, (1000, 1000), padding=1000)),
    ("2^38 elements", lambda: jco.transform(x, padding=[(0, 1000)] * 4)),
    ("2^38 elements", lambda: jco.lengths_to_paddings(x, BILLION)),
    ("at most 131,071 int8 products", lambda: jco.quantized_conv(LONG[..., 0], LONG)),
    ("must span under 2^31", lambda: jco.conv(x, kernel, dilation=2 * BILLION)),
    ("must span under 2^31", lambda: jco.max_pool(x, (2, 2), BILLION, 2 * BILLION)),
    ("strides must be under 2^31", lambda: jco.conv(x, kernel, strides=2**31)),
    ("padding must be under 2^31", lambda: jco.conv(x, kernel, padding=10**30)),
    ("block must be under 2^31", lambda: jco.depth_to_space(x[..., :0], 10**10)),
    ("size must be under 2^31", lambda: jco.lengths_to_paddings(1, 2**31)),
    ("an axis under 2^31", lambda: jco.im2col(jnp.zeros((2**31, 1)), (64,), strides=64)),
]


@pytest.mark.parametrize(("limit", "call"), TOO_LARGE)
def test_a_size_beyond_a_limit(limit, call):
    with pytest.raises(ValueError, match=re.escape(limit)) as caught:
        jax.eval_shape(call)
    assert re.match(r"\w+: .+, got .+\. [A-Z].+\.$", str(caught.value))


def test_sizes_at_the_limits():
    assert jax.eval_shape(lambda: jco.affine_grid(theta, (1, BILLION - 1))).shape[2] == BILLION - 1
    assert jax.eval_shape(lambda: jco.lengths_to_paddings(1, 2**31 - 1)).shape == (2**31 - 1,)
    huge = jax.ShapeDtypeStruct((MILLION, MILLION, 1), "float32")  # No number made it so.
    for pool in (jco.max_pool, jco.avg_pool):
        assert jax.eval_shape(partial(pool, window_shape=huge.shape[:2]), huge).shape == (1, 1, 1)
    assert jax.eval_shape(partial(jco.transform, padding=[(0, 0)] * 3), huge).shape == huge.shape
    signal = jax.ShapeDtypeStruct((2**32, 8), "float32")
    assert jax.eval_shape(jco.conv, signal, kernel[0]).shape == signal.shape


OF_SIZE = {
    "im2col": lambda x, n: jco.im2col(x, (n,), strides=4),
    "max_pool": lambda x, n: jco.max_pool(x, (n,), padding="SAME"),
    "avg_pool": lambda x, n: jco.avg_pool(x, (n,), padding="SAME", count_include_pad=False),
    "local_response_norm": lambda x, n: jco.local_response_norm(x, n, axis=1),
    "divisive_norm": lambda x, n: jco.divisive_norm(x, n, means=x / 2),
    "quantized_conv": lambda x, n: jco.quantized_conv(
        x.astype("i1"), jnp.ones((n, 3, 2), "i1"), x.max()
    ),
    "affine_grid": lambda x, n: jco.affine_grid(x[:, :2], (2, 20 * n)),
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "xla") for name in OF_SIZE), ("im2col", "cudnn")]
)
def test_the_program_does_not_grow_with_a_size(name, backend):
    def text(n):
        step = jax.value_and_grad(lambda x: OF_SIZE[name](x, n).sum())
        with jco.options(implementation=backend):
            return lower_for_cuda(step, jax.ShapeDtypeStruct((1, 2 * n, 3), "float32"))

    small, large = text(261), text(261 + 9 * 200)  # A loop is unrolled in nines.
    assert len(large) < 1.1 * len(small)
    assert "2061x2061" not in large

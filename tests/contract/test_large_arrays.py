"""Arrays of more than 2^31 elements, on both backends."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import ROOT, assert_close, normal, run_python, targets
from support.rows.band import join

import jax_cudnn_ops as jco


def check_cudnn():
    pixels, per_band = 1024, np.arange(256) % 5.0

    @jax.jit
    def f(per_row, bias):
        x = jnp.broadcast_to(per_row[:, None, None], (len(per_row), pixels, len(bias)))
        y, pullback = jax.vjp(partial(jco.band_bias, x), bias)
        joined = join(y, jco.band_select(y, 8, 16))
        return jco.band_mean(joined), jco.item_mean(y), pullback(y)[0]

    @jax.jit
    def pooled(per_row):
        x = jnp.broadcast_to(per_row[:, None, None], (len(per_row), pixels, 256))
        y, pullback = jax.vjp(lambda x: jco.avg_pool(jco.max_pool(x, (32,), 32), (32,)), x)
        return y.max((1, 2)), pullback(y)[0].sum((1, 2), "float32") / 256

    per_row = np.arange(8_400) % 7.0
    assert_close(pooled(per_row.astype("bfloat16")), [per_row, per_row])

    # Groups come close to the limit.
    for rows, dtype in [(16_000, "bfloat16"), (8_000, "float32")]:
        per_row = np.arange(rows) % 7.0
        inputs = per_row.astype(dtype), per_band.astype(dtype)
        assert len(targets(f.lower(*inputs).as_text())) == 6
        y = per_row[:, None] + per_band
        assert_close(f(*inputs), [np.concatenate([y, y[:, 8:16]], 1), y.mean(1), pixels * y.sum(0)])


def check_native():
    """Items repeat, so the last, which lie past 2^31, must equal the first."""
    weights = jco.init_rnn(jax.random.key(0), "lstm", 8, 128, dtype=jnp.bfloat16)
    grid = normal((1, 32, 32, 2), "bfloat16") / 2

    def sample(x):
        return jco.grid_sample(x, jnp.broadcast_to(grid, (len(x), *grid.shape[1:])))

    def batch_norm(x):
        """Sums of another length round otherwise. That must flip no relu."""
        return jco.batch_norm(x + jnp.sign(x), activation="relu")[0]

    for f, shape in [
        (partial(jco.max_pool, window_shape=(3, 3), strides=2), (8_200, 32, 32, 256)),
        (partial(jco.group_norm, num_groups=32), (8_200, 32, 32, 256)),
        (batch_norm, (8_200, 32, 32, 256)),
        (sample, (8_200, 32, 32, 256)),
        (lambda x: jco.lstm(x, weights)[0], (4_200, 1_024, 8)),
    ]:

        @partial(jax.jit, static_argnums=1)
        def ends(pair, batch, f=f):
            repeats = batch // 2, *[1] * (pair.ndim - 1)
            y, pullback = jax.vjp(f, jnp.tile(pair, repeats))
            dy = jnp.tile(normal((2, *y.shape[1:]), y.dtype, seed=1) ** 2, repeats)
            return [a[-2:].astype("f") for a in (y, *pullback(dy))]

        pair = normal((2, *shape[1:]), "bfloat16")
        assert_close(ends(pair, shape[0]), ends(pair, 2), 1.6e-2)


@pytest.mark.gpu
@pytest.mark.long
def test_over_2_to_the_31_elements():
    """Each case takes up to 20 GB, which a worker's pool would keep from the other workers."""
    code = """
        import jax_cudnn_ops as jco
        from contract.test_large_arrays import check_cudnn, check_native

        with jco.options(implementation="cudnn"):
            check_cudnn()
        with jco.options(implementation="native"):
            check_native()
    """
    run_python(code, ROOT / "tests", XLA_PYTHON_CLIENT_ALLOCATOR="platform")

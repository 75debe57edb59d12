"""What is hidden from a query never reaches it, whatever it holds."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import assert_close, lower_for_cuda, normal, skip_auto, value_and_pullback

import jax_cudnn_ops as jco
from ops.test_attention import assert_close_to_largest, check, lengths, problem

attend = jco.dot_product_attention
B, T = 3, 12
POSITIONS = np.arange(T)
JUNK = [np.nan, np.inf, -np.inf, 3e38, -1e20, 1e9]


def step(inputs, dy, way, ends):
    """Hides the positions from `ends` on, as keys and as queries."""
    is_live = jnp.arange(inputs[0].shape[1]) < ends[:, None, None, None]
    options = {
        "lengths": dict(query_seq_lengths=ends, key_value_seq_lengths=ends),
        "mask": dict(mask=is_live & is_live.mT),
        "causal mask": dict(mask=is_live & is_live.mT, is_causal=True),
        "window": dict(
            query_seq_lengths=ends, key_value_seq_lengths=ends, local_window_size=(2, 3)
        ),
        "mask of keys": dict(mask=is_live, query_seq_lengths=ends),
        "future of padded queries": dict(mask=jnp.tri(is_live.shape[3]), query_seq_lengths=ends),
        "bias": dict(bias=jnp.where(is_live, 0, -1e9), query_seq_lengths=ends),
        "infinite bias": dict(bias=jnp.where(is_live & is_live.mT, 0, -jnp.inf)),
    }[way]
    is_live = is_live.transpose(0, 3, 1, 2)
    return value_and_pullback(lambda *x: jnp.where(is_live, attend(*x, **options), 0), inputs, dy)


WAYS = ["lengths", "mask", "causal mask", "window", "mask of keys", "bias", "infinite bias"]
WAYS += ["future of padded queries"]
jitted_step = jax.jit(step, static_argnums=2)


def check_junk(way, ends, junk, **sizes):
    inputs = problem(batch=B, shared=2, **sizes)
    is_live = np.arange(inputs[0].shape[1])[:, None, None] < ends[:, None, None, None]
    clean, dirty = (
        [np.where(is_live, x, x.dtype.type(fill)) for x, fill in zip(inputs, fills, strict=True)]
        for fills in ([0] * 3, junk)
    )
    dy = normal(inputs[0].shape, "bfloat16", seed=9)
    found, expected = (jitted_step(x, dy, way, ends) for x in (dirty, clean))
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(expected))
    assert_close_to_largest(found, expected)


@pytest.mark.costly
@skip_auto
@pytest.mark.parametrize("way", WAYS)
@given(st.tuples(*[st.integers(0, T)] * B), st.tuples(*[st.sampled_from(JUNK)] * 3))
def test_padding_changes_no_result_or_gradient(way, implementation, ends, junk):
    check_junk(way, lengths(*ends), junk, queries=T, keys=T)


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [64, 128])
def test_padding_across_tiles(way, size, cudnn):
    for junk in JUNK:
        check_junk(way, lengths(300, 128, 517), [junk] * 3, queries=520, keys=520, size=size)


@skip_auto
@pytest.mark.parametrize(
    "options",
    [dict(is_causal=True), dict(local_window_size=(1, 0)), dict(mask=np.tri(T))],
    ids=["causal", "window", "mask"],
)
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_a_nan_spoils_only_the_queries_that_see_it(options, operand, implementation):
    inputs = problem(queries=T, keys=T, shared=2)
    expected = np.array(attend(*inputs, **options))
    inputs[operand][1, 7, 1, 3] = np.nan
    expected[1, 7 : 9 if "local_window_size" in options else T, 2:] = np.nan
    assert_close(attend(*inputs, **options), expected, 3e-2)


@skip_auto
def test_an_unwritten_cache_is_ignored(implementation):
    q, k, v = problem(queries=1, keys=T)
    ends = lengths(T, 5, 1, 9)
    is_written = ends[:, None] > POSITIONS
    cache = [np.where(is_written[..., None, None], x, x.dtype.type(np.nan)) for x in (k, v)]
    for options in (dict(key_value_seq_lengths=ends), dict(mask=is_written[:, None, None])):
        assert_close(attend(q, *cache, **options), attend(q, k, v, **options), 3e-2)


@pytest.mark.parametrize(
    ("way", "tested"), [("key_value_seq_lengths", 0), ("mask", 1), ("bias", 3)]
)
def test_only_hidden_data_that_may_be_read_is_tested_for_nan(way, tested):
    ends = lengths(5, 0, T)
    is_live = ends[:, None, None, None] > POSITIONS
    hiding = dict(key_value_seq_lengths=ends, mask=is_live, bias=np.where(is_live, 0, -1e9))[way]
    step = partial(value_and_pullback, partial(attend, implementation="xla", **{way: hiding}))
    q, k, v = problem("float32", batch=B, queries=T, keys=T)
    clean, dirty = (
        [np.where(is_live.transpose(0, 3, 1, 2), x, np.float32(fill)) for x in (k, v)]
        for fill in (0, np.nan)
    )
    found, expected = (jax.jit(step)([q, *cache], q) for cache in (dirty, clean))
    assert_close([found[0], found[1][0]], [expected[0], expected[1][0]])
    assert all(np.isfinite(x).all() for x in found[1])
    assert lower_for_cuda(step, [q, k, v], q).count("is_finite") == tested


@skip_auto
@pytest.mark.parametrize("low", [-1e9, np.finfo("f").min, -np.inf, "mask"])
def test_left_padding_does_not_show_the_future(low, implementation):
    q, k, v = problem(batch=1, queries=T, keys=T)
    is_live = POSITIONS >= 5
    hidden = dict(mask=is_live) if low == "mask" else dict(bias=np.where(is_live, 0, low))
    y = attend(q, k, v, is_causal=True, key_value_seq_lengths=[4], **hidden)
    sums = np.float32(v[:, :4]).cumsum(1) / np.arange(1, 5)[:, None, None]
    assert_close(y, sums[:, np.minimum(POSITIONS, 3)], 3e-2)


@skip_auto
@pytest.mark.parametrize("size", [16, 72])
def test_left_padding_has_the_gradients_of_jax_nn(size, implementation):
    bias = np.where(lengths(5, 0, T, 1)[:, None, None, None] > POSITIONS, -1e9, 0).astype("f")
    check([*problem(queries=T, keys=T, size=size), bias], is_causal=True)


@skip_auto
def test_a_mask_outranks_a_bias(implementation):
    """With causality as the mask, a row of padding must still not average its future."""
    bias = np.where(POSITIONS < 5, np.finfo("f").min, 0).astype("f")
    q, k, v = problem(queries=T, keys=T)
    found = partial(attend, q, k, v, bias)
    assert_close(found(mask=np.tri(T)), found(is_causal=True), 3e-2)


@pytest.mark.gpu
def test_left_padding_across_tiles(cudnn):
    bias = np.where(np.arange(520) < lengths(300, 0, 520, 128)[:, None, None, None], -1e9, 0)
    check([*problem(queries=520, keys=520, size=64), bias.astype("f")], is_causal=True)


@skip_auto
@pytest.mark.parametrize(("padding", "future"), [(-1e30, np.finfo("f").min), (-1e9, -1.2e9)])
def test_a_lower_bias_hides_the_future_from_padding(padding, future, implementation):
    q, k, v = problem(queries=T, keys=T)
    bias = np.where(POSITIONS < 5, padding, 0).astype("f")
    found = attend(q, k, v, np.where(np.tri(T), bias, np.float32(future)))
    assert_close(found, attend(q, k, v, bias, is_causal=True), 3e-2)


@skip_auto
@pytest.mark.parametrize("junk", [np.nan, 3e38])
def test_padding_spoils_no_gradient_of_a_scale_or_a_projection(junk, implementation):
    ends, shape = lengths(T, 5, 0), (8, 2, 8)
    weights = [normal(shape, "bfloat16", seed) / 4 for seed in range(4)]
    weights = jco.AttentionWeights(*weights[:3], weights[3].transpose(1, 2, 0))
    options = dict(query_seq_lengths=ends, key_value_seq_lengths=ends)

    @jax.jit
    @jax.grad
    def gradient(parameters, fill):
        is_live = ends[:, None, None] > POSITIONS[:, None]
        x = jnp.where(is_live, normal((B, T, 8), "bfloat16"), fill)
        y = jco.multi_head_attention(x, x, x, parameters[0], scale=parameters[1], **options)
        return jnp.sin(y.astype("f")).sum()

    assert_close_to_largest(gradient((weights, 0.3), junk), gradient((weights, 0.3), 0.0))


def test_a_large_traced_scale_does_not_overflow_float16(emulated):
    q, k, v = problem("float16")
    found = jax.jit(attend)(q * 1000, k / 10_000, v, scale=100.0)
    assert_close(found, attend(np.float32(q * 1000), np.float32(k / 10_000), v, scale=100.0), 1e-2)

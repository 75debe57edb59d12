"""`dot_product_attention` as the `attention_fn` of Flax's layers, and beside `jax.nn`'s extras."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support.harness import assert_close, lower_for_cuda, normal, skip_auto, steps

import jax_cudnn_ops as jco

attend = jco.dot_product_attention
X = normal((2, 3, 5, 8))
IS_LIVE = np.arange(5) < np.array([[5, 3, 1], [2, 5, 4]])[..., None]
MASK = linen.make_attention_mask(IS_LIVE, IS_LIVE)
DROPOUT = [{}, dict(dropout_rate=0.5), dict(dropout_rate=0.25, broadcast_dropout=False)]
pytestmark = pytest.mark.usefixtures("without_tf32")


@pytest.mark.every_case
@pytest.mark.parametrize("options", DROPOUT, ids=str)
def test_linen(options):
    def run(**function):
        layer = linen.MultiHeadAttention(2, deterministic=False, **options, **function)
        rngs = dict(params=jax.random.key(0), dropout=jax.random.key(1))
        return layer.init_with_output(rngs, X, mask=MASK, sow_weights=True, mutable=True)

    ours, theirs = jax.jit(partial(run, attention_fn=attend))(), jax.jit(run)()
    assert "attention_weights" in ours[1]["intermediates"]
    assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs))


@pytest.mark.every_case
@pytest.mark.parametrize("options", DROPOUT, ids=str)
@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_nnx(options):
    def run(**function):
        rngs = nnx.Rngs(0)
        layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs, **options, **function)
        y = layer(X, mask=MASK, deterministic=False, sow_weights=True)
        return y, layer.attention_weights.get_value()

    assert_close(jax.jit(partial(run, attention_fn=attend))(), jax.jit(run)())


def test_a_layer_in_16_bits_runs_on_cudnn(cudnn):
    options = dict(dtype=jnp.bfloat16, dropout_rate=0.5, deterministic=True)
    ours, theirs = (
        partial(linen.MultiHeadAttention(2, attention_fn=f, **options).apply, mask=MASK)
        for f in (attend, linen.dot_product_attention)
    )
    variables = linen.MultiHeadAttention(2).init(jax.random.key(0), X)
    assert "attention" in steps(lower_for_cuda(ours, variables, X))
    assert_close(jax.jit(ours)(variables, X), jax.jit(theirs)(variables, X), 5e-2)


def test_cudnn_never_ignores_dropout(cudnn):
    with pytest.raises(jco.UnsupportedError, match="dropout"):
        attend(X, X, X, dtype=jnp.bfloat16, dropout_rate=0.5, dropout_rng=jax.random.key(0))


def test_einsums_of_the_users_own():
    def scaled(factor):
        return lambda *operands: factor * jnp.einsum(*operands)

    einsums = dict(qk_attn_weights_einsum=scaled(2), attn_weights_value_einsum=scaled(3))
    assert_close(attend(X, X, X, **einsums), linen.dot_product_attention(X, X, X, **einsums))


@skip_auto
@pytest.mark.parametrize("size", [4, 24])
def test_two_batch_axes_and_another_size_of_value(size, implementation):
    q, k, v = (normal((2, 3, 5, 2, n), "float16", i) for i, n in enumerate([16, 16, size]))
    bias = normal((3, 2, 5, 5))
    expected = linen.dot_product_attention(*map(np.float32, (q, k, v)), bias, MASK)
    assert_close(jax.jit(attend)(q, k, v, bias, MASK), expected, 6e-3)


@skip_auto
@pytest.mark.parametrize("options", [{}, dict(is_causal=True, mask=np.arange(5) > 0)], ids=str)
def test_the_residual(options, implementation):
    def both(f, x):
        return f(x, x, x, return_residual=True, **options)

    x = normal((2, 5, 2, 16), "bfloat16")
    y, residual = jax.jit(partial(both, attend))(x)
    right = both(jax.nn.dot_product_attention, np.float32(x))
    assert_close([y[:, 1:], residual[:, 1:]], [a[:, 1:] for a in right], 3e-2)
    np.testing.assert_allclose(np.float32(residual[:, 0]), right[1][:, 0], 2e-2)
    assert not jax.grad(lambda x: both(attend, x)[1].sum())(x).any()


def test_weights_are_stored_under_their_public_name():
    weights = jco.AttentionWeights(*np.ones((3, 8, 2, 4), "f"), np.ones((2, 4, 8), "f"))
    f = jax.jit(partial(jco.multi_head_attention, X, X, X))
    stored = jax.export.deserialize(jax.export.export(f)(weights).serialize())
    assert_close(stored.call(weights), f(weights))
    assert b"ops.attention" not in pickle.dumps(weights)


@pytest.mark.cpu
def test_sown_weights_serve_on_an_explicit_mesh():
    def squares(function, x):
        layer = linen.MultiHeadAttention(2, attention_fn=function)
        _, variables = layer.apply(weights, x, sow_weights=True, mutable="intermediates")
        return variables["intermediates"]["attention_weights"][0] ** 2

    x = normal((2, 5, 8))
    weights = linen.MultiHeadAttention(2).init(jax.random.key(0), x)
    expected = squares(linen.dot_product_attention, x)
    with jax.set_mesh(jax.make_mesh((2,), ("b",), (jax.sharding.AxisType.Explicit,))):
        found = jax.jit(partial(squares, attend))(jax.device_put(x, jax.P("b")))
    assert_close(found, expected)

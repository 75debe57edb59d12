"""`accelerate` on attention as the frameworks and their users write it, and on near misses."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from support.harness import lower_for_cuda, normal, replaced
from support.patterns import check_left_alone, check_taken

import jax_cudnn_ops as jco

pytestmark = pytest.mark.real_rules
OPS, KEY, HALF = ["dot_product_attention"], jax.random.key(0), "bfloat16"
Q, K, V = (normal((2, 6, 4, 8), HALF, seed) for seed in range(3))
BIAS = normal((1, 4, 6, 6), HALF, 3)
MASK = (np.arange(6) < np.array([[6], [4]]))[:, None, None]
ROWS = MASK & MASK.swapaxes(2, 3)  # Some queries see no key.
LOWEST = jnp.finfo(HALF).min


def attend(q, k, v, change=lambda s: s, softmax=jax.nn.softmax):
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(change(jnp.einsum("bqhd,bkhd->bhqk", q, k))), v)


def folded(q, k, v, bias):
    q, k, v = (x.swapaxes(1, 2).reshape(8, 6, 8) for x in (q * 0.5, k * 0.5, v))
    logits = ((q @ k.mT).reshape(2, 4, 6, 6) + bias).reshape(8, 6, 6)
    return (jax.nn.softmax(logits) @ v).reshape(2, 4, 6, 8)


def repeated(q, k, v, _):
    return attend(q, *(jnp.repeat(x[:, :, :2], 2, 2) for x in (k, v)), lambda s: s / 3)


def widened(q, k, v, _):
    logits = jnp.einsum("bqhd,bkhd->bhqk", q.astype("f") / 3, k.astype("f"))
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits).astype(HALF), v)


def keys_first(q, k, v, _):
    weights = jnp.exp(jnp.einsum("bkhd,bqhd->bhkq", k, q) / 4)
    return jnp.einsum("bhkq,bkhd->bqhd", weights / weights.sum(2, keepdims=True), v)


def of_equinox(q, k, v, _):
    layer = eqx.nn.MultiheadAttention(4, 32, dtype=HALF, key=KEY)
    return jax.vmap(partial(layer, mask=np.tri(6, dtype=bool)))(
        *(x.reshape(2, 6, 32) for x in (q, k, v))
    )


def of_haiku(q, k, v, _):
    hk = pytest.importorskip("haiku")
    start = hk.initializers.VarianceScaling()
    model = hk.transform(lambda *xs: hk.MultiHeadAttention(4, 8, w_init=start)(*xs, MASK))
    xs = [x.reshape(2, 6, 32) for x in (q, k, v)]
    return model.apply(model.init(KEY, *map(jnp.zeros_like, xs)), None, *xs)


FORMS = {
    "flax": lambda q, k, v, bias: linen.dot_product_attention(q, k, v, bias, ROWS.astype("f")),
    "flax causal": lambda q, k, v, _: linen.dot_product_attention(
        q, k, v, mask=linen.make_causal_mask(q[..., 0, 0])
    ),
    "jax": lambda q, k, v, bias: jax.nn.dot_product_attention(q, k, v, bias, ROWS, is_causal=True),
    "jax causal": lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, is_causal=True),
    "jax grouped": lambda q, k, v, bias: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], bias, key_value_seq_lengths=np.int32([6, 3])
    ),
    "hidden causal": lambda q, k, v, _: attend(
        q, k, v, lambda s: jnp.where(jnp.triu(jnp.ones((6, 6), bool), 1), -jnp.inf, s / 3)
    ),
    "mask as bias": lambda q, k, v, _: attend(
        q, k, v, lambda s: s / 3 + jnp.where(MASK, 0, LOWEST)
    ),
    "scaled bias": lambda q, k, v, bias: attend(q, k, v, lambda s: (s - bias + bias[0, 0]) / 3),
    "shared keys": lambda q, k, v, _: jax.vmap(linen.dot_product_attention, (0, None, None))(
        q, k[0], v[0]
    ),
    "other sizes": lambda q, k, v, _: attend(q[:, :3] / 3, k, jnp.tile(v, 2)),
    **{f.__name__: f for f in (folded, repeated, widened, keys_first, of_equinox, of_haiku)},
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_recognised(name, cudnn):
    assert replaced(FORMS[name], Q, K, V, BIAS) == OPS


@pytest.mark.costly
@pytest.mark.parametrize("name", FORMS)
def test_each_form_keeps_its_results_and_gradients(name, cudnn):
    check_taken(FORMS[name], [Q, K, V, BIAS], OPS)


def test_keras(keras, cudnn):
    layer = keras.layers.MultiHeadAttention(4, 8, dtype=HALF)
    layer.build((2, 6, 32), (2, 6, 32))
    check_taken(lambda x: layer(x, x, use_causal_mask=True), [Q.reshape(2, 6, 32)], OPS)


@pytest.mark.parametrize("name", ["flax causal", "jax causal", "hidden causal"])
def test_causality_needs_no_mask(name, cudnn):
    def by_hand(q, k, v, _):
        return jco.dot_product_attention(q, k, v, is_causal=True)

    found, expected = (
        lower_for_cuda(f, Q, K, V, BIAS).count("stablehlo.compare")
        for f in (jco.accelerate(FORMS[name]), by_hand)
    )
    assert found == expected


def test_repeated_keys_are_not_written_out(cudnn):
    assert "2x6x2x2x8" in lower_for_cuda(repeated, Q, K, V, BIAS)
    assert "2x6x2x2x8" not in lower_for_cuda(jco.accelerate(repeated), Q, K, V, BIAS)


def test_layers_share_a_mask_and_scaled_keys(cudnn):
    def f(q, k, v, mask):
        mask, k = (mask[:, 0] & mask[:, 0].mT)[:, None], (k / 3).swapaxes(0, 1)
        for _ in range(2):
            q = attend(q, k.swapaxes(0, 1), v, lambda s: jnp.where(mask, s, LOWEST))
        return q

    assert replaced(f, Q, K, V, MASK) == 2 * OPS


def test_a_narrower_result_is_cast_afterwards(cudnn):
    def f(q, k, v):
        y = jnp.matmul(jax.nn.softmax(q @ k.mT), v, preferred_element_type="f")
        return y.astype("float8_e4m3fn")

    assert jax.eval_shape(jco.accelerate(f), Q, K, V).dtype == "float8_e4m3fn"


def in_8_bits(q, k, v):
    q, k = (x.astype("float8_e4m3fn") for x in (q, k))
    return jax.nn.softmax(jnp.matmul(q, k.mT, preferred_element_type=HALF)) @ v


def hide(logits, mask=MASK, fill=-1e9):
    return jnp.where(mask, logits, fill)


def with_weights(q, k, v):
    kept = []
    return attend(q, k, v, softmax=lambda s: kept.append(jax.nn.softmax(s)) or kept[0]), kept


straight = jax.custom_jvp(lambda s: jax.nn.softmax(s))
straight.defjvps(lambda dx, *_: dx)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (partial(attend, softmax=lambda s: jax.nn.softmax(s, 2)), None),
        (partial(attend, softmax=lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1)[..., None])), None),
        (partial(attend, softmax=lambda s: (e := jnp.exp(s)) / e.sum(-1)[:, :, None]), None),
        (partial(attend, softmax=straight), None),
        (partial(attend, change=lambda s: 5 * jnp.tanh(s / 5)), "through this tanh"),
        (partial(attend, change=lambda s: jnp.where(MASK, s, -10)), "some weight"),
        (partial(attend, change=lambda s: hide(hide(s, ROWS), MASK, -jnp.inf)), "one mask"),
        (partial(attend, change=lambda s: hide(s, ROWS) + hide(0.0)), "one mask"),
        (in_8_bits, None),
        (partial(linen.dot_product_attention, dropout_rate=0.1, dropout_rng=KEY), "dropout"),
        (lambda q, k, v: attend(q.astype("f"), k.astype("f"), v).astype(HALF), "no float32"),
        (lambda *xs: attend(*(x.astype("f") for x in xs)), "no float32"),
        (with_weights, "something else reads"),
        (jax.grad(lambda *xs: (attend(*xs).astype("f") ** 2).sum()), "grad(accelerate(f))"),
    ],
    ids=[
        "axis",
        "plus",
        "transposed",
        "custom",
        "capped",
        "weak",
        "two fills",
        "bias last",
        "float8",
        "dropout",
        "weights",
        "float32",
        "read",
        "late",
    ],
)
def test_near_misses(f, words, cudnn):
    check_left_alone(f, [Q, K, V], words)


def test_the_default_takes_large_calls_alone():
    assert replaced(attend, *[jax.ShapeDtypeStruct((8, 512, 4, 64), HALF)] * 3) == OPS
    check_left_alone(attend, [Q, K, V], "logits")

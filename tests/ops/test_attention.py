"""Attention against `jax.nn` and Flax, in float32, and under each transformation."""

import itertools
import json
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from support import emulator
from support.harness import (
    assert_close,
    lower_for_cuda,
    normal,
    programs,
    skip_auto,
    steps,
    targets,
    value_and_pullback,
)

import jax_cudnn_ops as jco

attend = jco.dot_product_attention
# The weights are rounded to 16 bits between the two products, as in `jax.nn`.
TOLERANCES = {"bfloat16": 5e-2, "float16": 6e-3, "float32": 2e-5, "float64": 2e-5}
B, T, S, N, H = 4, 6, 10, 4, 16


def problem(dtype="bfloat16", batch=B, queries=T, keys=S, shared=N, size=H, bias=None):
    shapes = [(batch, queries, N, size), *[(batch, keys, shared, size)] * 2, *[bias] * bool(bias)]
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def oracle(q, k, v, bias=None, mask=True, *, scale=None, **options):
    """`jax.nn`'s, except that a query that sees no key averages only those that it reaches."""
    q, k, v = (x.astype("f") for x in (q, k, v))
    attention = partial(jax.nn.dot_product_attention, scale=scale)
    # With equal logits and one-hot values, the result shows the weights.
    identity = jnp.broadcast_to(jnp.eye(k.shape[-3])[:, None], (*k.shape[:-1], k.shape[-3]))
    zeros = jnp.zeros((*q.shape[:-1], k.shape[-3]))
    weights, residual = jax.nn.dot_product_attention(
        zeros, identity, identity, return_residual=True, **options
    )
    reached = ((weights > 0) & (residual > -1e30)[..., None]).swapaxes(-2, -3)
    sees_any = (reached & mask).any(-1, keepdims=True)
    bias = jnp.where(sees_any, 0.0 if bias is None else bias.astype("f"), 0)
    q = jnp.where(sees_any.swapaxes(-2, -3), q, 0)
    with jax.default_matmul_precision("highest"):
        y = attention(q, k, v, bias, reached & (mask | ~sees_any))
    return jnp.where(reached.any(-1, keepdims=True).swapaxes(-2, -3), y, 0)


def compare(f, expected, inputs):
    """Results and gradients. A gradient that sums many terms is held to its largest element."""
    y = jax.eval_shape(f, *inputs)
    dy = normal(y.shape, y.dtype, seed=9)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(partial(value_and_pullback, f))(inputs, dy)
    wanted = jax.jit(partial(value_and_pullback, expected))([x.astype("f") for x in inputs], dy)
    assert [d.dtype for d in found[1]] == [x.dtype for x in inputs]
    tolerance = TOLERANCES[
        min((x.dtype for x in (y, *inputs)), key=lambda d: jnp.finfo(d).nmant).name
    ]
    assert_close_to_largest(found, wanted, tolerance)


def assert_close_to_largest(found, wanted, tolerance=TOLERANCES["bfloat16"]):
    for actual, right in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        right = np.asarray(right, "f")
        bound = tolerance / 2 * (largest if (largest := abs(right).max()) > 1e-4 else 1)
        np.testing.assert_allclose(np.asarray(actual, "f"), right, 0, bound, strict=True)


def check(inputs, **options):
    compare(partial(attend, **options), partial(oracle, **options), inputs)


def lengths(*values):
    return np.array(values, np.int32)


def mask(*shape, density=0.7):
    return np.random.default_rng(0).random(shape) < density


RAGGED = dict(query_seq_lengths=lengths(6, 3, 0, 5), key_value_seq_lengths=lengths(10, 1, 4, 0))
OPTIONS = {
    "plain": {},
    "scale": dict(scale=0.4),
    "negative scale": dict(scale=-0.5),
    "causal": dict(is_causal=True),
    "window": dict(local_window_size=(2, 1)),
    "even window": dict(local_window_size=1),
    "causal window": dict(local_window_size=(2, 5), is_causal=True),
    "window ahead": dict(local_window_size=(-5, 7)),
    "mask": dict(mask=mask(B, 1, T, S)),
    "mask of keys": dict(mask=mask(B, 1, 1, S)),
    "mask of queries": dict(mask=mask(T, 1)),
    "fully masked queries": dict(mask=mask(B, N, T, S, density=0.1), is_causal=True),
    "ragged": RAGGED,
    "ragged queries": dict(query_seq_lengths=lengths(99, 3, -1, 5)),
    "ragged window": dict(key_value_seq_lengths=lengths(99, 2, -1, 5), local_window_size=(1, 0)),
    "everything": dict(RAGGED, mask=mask(1, N, T, S), local_window_size=(3, 2), is_causal=True),
}


@pytest.mark.costly
@skip_auto
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(options, implementation):
    check(problem(shared=2), **options)


@pytest.mark.costly
@pytest.mark.parametrize("name", ["plain", "everything"])
def test_dtypes(name, dtype, implementation):
    inputs = problem(dtype, bias=(1, N, T, S))
    if implementation == "cudnn" and dtype.itemsize > 2:
        with pytest.raises(
            jco.UnsupportedError, match=f"takes bfloat16 and float16, and no {dtype}"
        ):
            attend(*inputs)
    else:
        assert attend(*inputs).dtype == dtype
        check(inputs, **OPTIONS[name])


@pytest.mark.costly
@pytest.mark.parametrize(
    "shape", [*itertools.product((1, B), (1, N), (1, T), [S]), (N, T, 1)], ids=str
)
def test_every_shape_of_bias(shape, cudnn):
    check(problem(bias=shape))


@skip_auto
@pytest.mark.parametrize(
    "name", ["causal window", "ragged", "mask of keys", "fully masked queries"]
)
def test_a_bias_beside_masks(name, implementation):
    check([*problem(shared=1), normal((N, T, S))], **OPTIONS[name])


@skip_auto
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("low", [-np.inf, -1e30, -1e9, -1e4])
def test_a_bias_as_a_mask(low, dtype, implementation):
    """The first keys are hidden, so a running maximum starts very low."""
    bias = np.where(np.arange(300) < lengths(200, 0)[:, None, None, None], low, 0).astype("f")
    compare(partial(attend, bias=bias), partial(oracle, bias=bias), problem(dtype, 2, keys=300))


@pytest.mark.costly
@skip_auto
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (dict(queries=1, keys=33, shared=1), {}),
        (dict(queries=7, keys=1), dict(is_causal=True)),
        (dict(queries=9, keys=5), dict(is_causal=True)),
        (dict(queries=9, keys=5), dict(local_window_size=(1, 1))),
        (dict(queries=7, keys=13, bias=(1, N, 7, 13)), {}),
        (dict(queries=1, keys=13, bias=(B, 1, 1, 13)), {}),
        (dict(batch=1, size=5, bias=(1, 1, T, S)), {}),
        (dict(size=72), {}),
        (dict(size=256), dict(is_causal=True)),
    ],
    ids=str,
)
def test_odd_sizes(sizes, options, implementation):
    check(problem(**sizes), **options)


def test_one_query_and_one_key(cudnn):
    check(problem(queries=1, keys=1))


@pytest.mark.cpu
@pytest.mark.parametrize(("capability", "queries"), [(9.0, 1), (10.0, 2), (12.0, 2)])
def test_cudnn_gets_one_query_only_where_it_is_right(capability, queries, attach):
    attach(compute_capability=capability)
    (program,) = programs(lower_for_cuda(attend, *problem(queries=1)))
    assert json.loads(program)["steps"][0]["plan"]["tensors"][0]["dims"] == [B, N, queries, H]


@pytest.mark.costly
@skip_auto
@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (64, 192), (1, 128), (1, 256), (5, 100)])
def test_very_low_logits_have_gradients(queries, keys, implementation):
    q, k, v = problem(batch=2, queries=queries, keys=keys, size=64)
    inputs = [np.full_like(q, 4), (k / 8 - 4).astype(k.dtype), v]
    found, right = (value_and_pullback(f, inputs, q)[1] for f in (attend, oracle))
    assert all(np.isfinite(np.float32(d)).all() for d in found)
    # The query's gradient is a difference of terms that 16 bits cannot resolve.
    assert_close(found[1:], right[1:], 0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "shared", "deterministic"), [(64, 4, False), (128, 2, True)])
@pytest.mark.parametrize("bias", [None, (1, N, 515, 643), (B, 1, 1, 643)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        dict(is_causal=True),
        dict(local_window_size=(70, 130)),
        dict(
            query_seq_lengths=lengths(515, 130, 0, 300),
            key_value_seq_lengths=lengths(257, 643, 5, 0),
        ),
    ],
    ids=["causal", "window", "ragged"],
)
def test_many_tiles(size, shared, deterministic, bias, options, cudnn):
    """cuDNN skips tiles that a mask hides, and memory holds NaN from the first call."""
    inputs = problem(queries=515, keys=643, shared=shared, size=size, bias=bias)
    jax.block_until_ready(jnp.full(2**24, jnp.nan))
    with jco.options(deterministic=deterministic):
        check(inputs, **options)


@pytest.mark.gpu
def test_deterministic_gradients(cudnn):
    inputs = problem(queries=1024, keys=1024, shared=2, size=64)
    with jco.options(deterministic=True):
        step = jax.jit(partial(value_and_pullback, attend))
        runs = [jax.tree.leaves(step(inputs, inputs[0])) for _ in range(8)]
    assert len({b"".join(np.asarray(x).tobytes() for x in run) for run in runs}) == 1


@pytest.mark.gpu
def test_a_batch_past_the_launch_grid(cudnn):
    check(problem(batch=65_536, queries=2, keys=2, size=8), is_causal=True)


@pytest.mark.parametrize("axis", range(4))
def test_empty_axes(axis, implementation):
    q, k, _ = problem(**{["batch", "queries", "keys", "size"][axis]: 0})
    y, gradients = value_and_pullback(attend, [q, k, k], q)
    assert_close([y, gradients], [0 * q, [0 * q, 0 * k, 0 * k]])


def test_mixed_dtypes_promote(implementation):
    q, k, v = problem()
    compare(
        lambda q, k: attend(q, k, np.int8(4 * v)), lambda q, k: oracle(q, k, np.int8(4 * v)), [q, k]
    )
    if implementation == "cudnn":
        with pytest.raises(jco.UnsupportedError, match="no float32"):
            attend(q.astype("f"), k, v)
    else:
        check([q.astype("f"), k, v.astype("float16")])


@skip_auto
def test_unbatched_and_with_plain_python_arguments(implementation):
    inputs = [x[0] for x in problem()]
    compare(
        partial(
            attend,
            key_value_seq_lengths=np.uint8(7),
            local_window_size=[4, 1],
            query_seq_lengths=[5],
        ),
        partial(
            oracle,
            key_value_seq_lengths=lengths(7),
            local_window_size=(4, 1),
            query_seq_lengths=lengths(5),
        ),
        inputs,
    )


@skip_auto
def test_a_traced_scale_has_a_gradient(implementation):
    compare(
        *(lambda *x, f=f: f(*x[:3], scale=x[3]) for f in (attend, oracle)),
        [*problem(), np.array(0.25, "f")],
    )


@skip_auto
def test_nan_spoils_its_own_query(implementation):
    q, k, v = problem()
    q[1, 2, 3, 0] = np.nan
    np.testing.assert_array_equal(
        np.isnan(attend(q, k, v, mask=np.ones(S, bool))), np.isnan(oracle(q, k, v))
    )


def test_float64_keeps_its_digits():
    with jax.enable_x64():
        q, k, v, bias = inputs = problem("float64", 1, 3, 4, size=2, bias=(N, 3, 4))
        weights = np.exp(np.einsum("btnh,bsnh->bnts", q, k) / 2**0.5 + bias)
        expected = np.einsum("bnts,bsnh->btnh", weights / weights.sum(-1, keepdims=True), v)
        assert_close(attend(*inputs), expected)
        check_grads(jax.jit(attend), inputs, order=2)


def with_options(f):
    return lambda q, k, v, bias: f(
        q, k, v, bias, is_causal=True, key_value_seq_lengths=lengths(10, 3, 7, 1)
    )


def second_derivative(f):
    def along(*inputs):
        gradient = jax.grad(lambda q: (f(q, *inputs[1:]) ** 2).sum())
        return jax.jvp(gradient, inputs[:1], inputs[:1])[1]

    return along


@pytest.mark.parametrize(
    "transform",
    [
        jax.checkpoint,
        lambda f: lambda *x: jax.jvp(f, x, x)[1],
        lambda f: lambda q, *x: jax.lax.map(lambda q: f(q, *x), jnp.stack([q, -q])),
        lambda f: lambda *x: jax.jacrev(lambda v: f(*x[:2], v, x[3])[0, -1, :, 0])(x[2]),
        second_derivative,
    ],
    ids=["checkpoint", "jvp", "scan", "jacrev", "second"],
)
def test_transformations(transform, cudnn):
    f = transform(with_options(attend))
    inputs = problem("float16", shared=2, bias=(1, N, T, S))
    compare(f, transform(with_options(oracle)), inputs)
    assert "attention" in steps(lower_for_cuda(lambda *x: value_and_pullback(f, x, f(*x)), *inputs))


@pytest.mark.parametrize(
    "in_axes",
    [
        (0,) * 6,
        (1, *[None] * 5),
        (None, 2, None, None, 0, None),
        (None, None, 0, -1, None, None),
        (*[None] * 5, 1),
    ],
    ids=str,
)
def test_vmap_with_any_mix(in_axes, cudnn):
    def mapped(x, axis):
        return x if axis is None else np.stack([x, np.flip(x)], axis)

    given = [*problem(bias=(1, N, T, S)), mask(B, 1, 1, S), lengths(10, 3, 7, 1)]
    *inputs, masks, ends = map(mapped, given, in_axes)

    def over(f):
        one = jax.vmap(lambda *x: f(*x[:4], mask=x[4], key_value_seq_lengths=x[5]), in_axes)
        return lambda *inputs: one(*inputs, masks, ends)

    compare(over(attend), over(oracle), inputs)


def test_vmap_of_unbatched_calls_is_one_batch(cudnn):
    f = jax.vmap(lambda q, k, v, mask: attend(q, k, v, mask=mask))
    text = lower_for_cuda(f, *problem(), mask(B, T, S))
    assert (steps(text), "num_batch_dims" in text) == (["attention", "kernel"], False)


@pytest.mark.cpu
@pytest.mark.parametrize("how", ["auto", "unplaced", "explicit", "shard_map"])
def test_sharded_batch(how, cudnn):
    kind = AxisType.Auto if how in ("auto", "unplaced") else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    specs = (*[P("data")] * 3, P(), P("data"))
    *inputs, ends = given = (*problem(bias=(1, N, T, S)), lengths(10, 3, 7, 1))

    def f(*x, op=attend):
        return op(*x[:4], key_value_seq_lengths=x[4])

    g = (
        jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P("data"))
        if how == "shard_map"
        else f
    )
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    step = jax.jit(
        lambda *x: value_and_pullback(lambda *y: g(*y, x[4]), x[:4], x[0]), in_shardings=shardings
    )
    placed = given if how == "unplaced" else jax.device_put(given, shardings)
    expected = value_and_pullback(lambda *x: f(*x, ends, op=oracle), inputs, inputs[0])
    assert_close(step(*placed), expected, 0.1)
    with emulator.mode("compile"):
        text = step.lower(*placed).compile().as_text()
    assert (len(targets(text)), "all-gather" in text, "all-reduce" in text) == (3, False, True)


def test_export():
    inputs, f = problem(), jax.jit(partial(attend, is_causal=True))
    export = partial(jax.export.export, f, disabled_checks=jco.EXPORT_CHECKS)
    exported = export(platforms=["cpu", "cuda"])(*inputs)
    assert steps(exported.mlir_module()) == ["attention", "kernel"]
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 4, h"), "bfloat16")
    for call in (
        exported.call,
        export()(x, *[jax.ShapeDtypeStruct((x.shape[0], S, N, x.shape[3]), x.dtype)] * 2).call,
    ):
        assert_close(call(*inputs), oracle(*inputs, is_causal=True), 5e-2)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["plain", "causal window", "ragged", "mask of keys"])
def test_memory_under_grad_is_linear(name):
    def largest(positions):
        x = jax.ShapeDtypeStruct((B, positions, N, 64), "bfloat16")
        options = OPTIONS[name] | ({"mask": mask(B, 1, 1, positions)} if "mask" in name else {})
        text = lower_for_cuda(partial(value_and_pullback, partial(attend, **options)), [x] * 3, x)
        assert steps(text) == ["attention", *["kernel"] * bool(options), "attention_backward"]
        return max(
            np.prod(np.int64(dims.split("x"))) for dims in re.findall(r"<([\dx]+)x[a-z]", text)
        )

    assert largest(40_960) <= 10 * largest(4_096)


@skip_auto
def test_multi_head_attention_is_flaxs(implementation):
    layer = linen.MultiHeadAttention(
        N, qkv_features=N * 8, out_features=5, bias_init=jax.random.normal, precision="highest"
    )
    inputs = [normal((B, n, f), "float16", f) for n, f in [(T, 12), (S, 7), (S, 9)]]
    found = layer.init(jax.random.key(0), *inputs)["params"]
    places = list(itertools.product(["kernel", "bias"], ["query", "key", "value", "out"]))
    weights = [np.float16(found[module][name]) for name, module in places]
    seen = mask(B, 1, T, S)

    def in_flax(*x):
        for (name, module), w in zip(places, x[3:], strict=True):
            found[module][name] = w
        return layer.apply({"params": found}, *x[:3], mask=seen)

    def ours(*x):
        return jco.multi_head_attention(*x[:3], jco.AttentionWeights(*x[3:]), mask=seen)

    assert_close(ours(*inputs, *weights), in_flax(*(x.astype("f") for x in inputs + weights)), 1e-2)
    compare(lambda *x: ours(*x, *weights), lambda *x: in_flax(*x, *weights), inputs)


Q, K, _ = problem("float32")
WEIGHTS = jco.AttentionWeights(*np.ones((3, H, N, 8)), np.ones((N, 8, 3)))


def heads(weights):
    return jco.multi_head_attention(Q[:, :, 0], K[:, :, 0], K[:, :, 0], weights)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: attend(Q[0, 0], K, K), ValueError, "query must have shape"),
        (lambda: attend(Q, K[:2], K[:2]), ValueError, r"key must have shape \(4, positions"),
        (lambda: attend(Q, K, K[:, :8]), ValueError, "value must have the shape of key"),
        (lambda: attend(Q, K[:, :, :3], K[:, :, :3]), ValueError, "must divide the 4"),
        (lambda: attend(Q, K, 1j * K), TypeError, "value must be real"),
        (lambda: attend(Q, K, K, np.ones((S, T))), ValueError, "bias must broadcast"),
        (lambda: attend(Q, K, K, mask=-np.ones((T, S))), ValueError, "additive mask as bias"),
        (lambda: attend(Q, K, K, dropout_rate=0.5), ValueError, "must come with dropout_rng"),
        (lambda: attend(Q, K, K, dtype=int), TypeError, "dtype must be a float type"),
        (lambda: attend(Q, K, K, mask=mask(1, B, N, T, S)), ValueError, "mask must broadcast"),
        (lambda: attend(Q, K, K, query_seq_lengths=[1, 2]), ValueError, r"have shape \(4,\)"),
        (lambda: attend(Q, K, K, key_value_seq_lengths=1j * np.ones(B)), TypeError, "lengths must"),
        (lambda: attend(Q, K, K, local_window_size=(1, 2, 3)), ValueError, "left, right"),
        (lambda: attend(Q, K, K, local_window_size=1.5), TypeError, "static integer"),
        (lambda: attend(Q, K, K, scale=[1, 2]), TypeError, "scale must be"),
        (lambda: jax.jit(attend)(Q, K, K, is_causal=True), TypeError, "static bool"),
        (lambda: heads(tuple(WEIGHTS)), TypeError, "must be an AttentionWeights"),
        (lambda: heads(WEIGHTS._replace(wk=WEIGHTS.wk[:3])), ValueError, "weights.wk must"),
        (lambda: heads(WEIGHTS._replace(wo=WEIGHTS.wq)), ValueError, "weights.wo must"),
        (lambda: heads(WEIGHTS._replace(bv=np.ones(8))), ValueError, "weights.bv must"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()

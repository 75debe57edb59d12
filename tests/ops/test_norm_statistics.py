"""Batch norm under a mask and across a named axis, and the parameters of each item."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import emulator, oracles
from support.harness import (
    REFERENCE,
    TOLERANCES,
    assert_close,
    check_against_the_reference,
    kernels,
    launches,
    normal,
    on_gpu,
    value_and_pullback,
    wide,
    without_cudnn,
)

import jax_cudnn_ops as jco
from jax_cudnn_ops.core import Need
from jax_cudnn_ops.ops.norm import backends

cpu = partial(pytest.param, marks=pytest.mark.cpu)
SHAPE = (4, 5, 8)
LIVE = (np.arange(5) >= np.array([1, 5, 2, 3])[:, None])[..., None]  # Padded at the start.
KERNELS = [f"batch_norm_{n}" for n in ("forward_sums", "forward", "backward_sums", "backward")]


def step(f, *inputs):
    """The results of a batch norm `f`, and its gradients for a fixed cotangent."""
    results, pullback = jax.vjp(f, *inputs)
    dy = normal(results[0].shape, results[0].dtype, seed=7)
    return *results, *pullback((dy, *results[1:]))


def in_flax(x, scale, bias, mask, axis=-1):
    layer = linen.BatchNorm(False, axis, momentum=0, use_fast_variance=False)
    variables = layer.init(jax.random.key(0), x) | {"params": dict(scale=scale, bias=bias)}
    y, state = layer.apply(variables, x, mask=np.asarray(mask, bool), mutable=True)
    return y, *jax.lax.stop_gradient([state["batch_stats"][name] for name in ("mean", "var")])


@pytest.mark.parametrize(
    "implementation", [REFERENCE, on_gpu("native"), on_gpu("cudnn")], indirect=True
)
@pytest.mark.parametrize(
    ("mask", "axis"),
    [
        (LIVE.astype("f"), -1),
        on_gpu(normal((5, 8)) > -0.5, 1),
        on_gpu([[1], [0], [2], [0], [1]], -1),
        on_gpu(normal(SHAPE) > -1, -1),
        on_gpu(True, 1),
    ],
    ids=["pixels", "elements", "list", "whole", "scalar"],
)
def test_a_mask_is_flaxs(mask, axis, implementation):
    inputs = normal(SHAPE) + 3, *normal((2, SHAPE[axis]), seed=1)
    norms = jco.batch_norm, in_flax
    found = (jax.jit(partial(step, partial(f, mask=mask, axis=axis)))(*inputs) for f in norms)
    assert_close(*found, 4e-5)


@pytest.mark.parametrize("implementation", [REFERENCE, "native", on_gpu("cudnn")], indirect=True)
def test_padding_that_is_not_finite_spoils_only_itself(implementation):
    x, scale, dy = normal(SHAPE), normal(8), normal(SHAPE, seed=1) * LIVE
    junk = np.resize(np.array([np.nan, np.inf, -np.inf], "f"), SHAPE)
    norm = jax.jit(partial(value_and_pullback, lambda *a: jco.batch_norm(*a, mask=LIVE)[0]))
    (y, gradients), (clean, expected) = (norm([a, scale], dy) for a in (np.where(LIVE, x, junk), x))
    np.testing.assert_array_equal(np.isfinite(y), np.broadcast_to(LIVE, SHAPE))
    assert_close([np.where(LIVE, y, clean), gradients], [clean, expected])


@without_cudnn
def test_a_channel_with_nothing_to_count_is_nan_and_a_constant_one_zero(implementation):
    mask = (normal((5, 8)) > -0.5) & (np.arange(8) != 2)
    x = np.where(mask, np.float32(1004.7), normal(SHAPE))
    y, mean, var = jax.jit(partial(jco.batch_norm, mask=mask))(x)
    for found in (y, mean, var):
        assert (np.isnan(found) == (np.arange(8) == 2)).all()
    assert np.abs(wide(y)[:, mask]).max() < 1e-6


@pytest.mark.cpu
def test_a_masked_variance_is_stable():
    x = 1000 + normal((8, 300, 4)) / 8
    x[:, :100] = -5e4
    mask = np.arange(300)[:, None] >= 100
    y, *_ = jax.jit(partial(jco.batch_norm, mask=mask, epsilon=1e-6, implementation="xla"))(x)
    assert_close(y[:, 100:], oracles.standardise(wide(x[:, 100:]), (0, 1)), 5e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jco.batch_norm(x, mask=LIVE[..., 0]), r"mask must broadcast.*got \(4, 5\)"),
        (lambda x: jco.batch_norm(x, mask=LIVE[None]), "mask must broadcast"),
        (lambda x: jco.batch_norm(x, np.ones((4, 8))), r"scale must have shape \(8,\) to"),
        (lambda x: jco.group_norm(x, 2, None, np.ones((5, 8))), r"shape \(8,\) or \(4, 8\)"),
        (lambda x: jco.instance_norm(x, activation="rel"), "instance_norm: activation must"),
    ],
)
@pytest.mark.every_case
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, normal(SHAPE))


def spread_over(how, f):
    """`f(x, scale, mask, axis_name)` on four parts of the batch."""

    def mapped(x, scale, mask):
        named = jax.vmap(partial(f, axis_name="data"), (0, None, 0), (0, None, None), "data")
        y, *statistics = named(x[:, None], scale, mask[:, None])
        return y[:, 0], *statistics

    if how == "vmap":
        return mapped
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    if how == "jit":
        rows, whole = (jax.NamedSharding(mesh, spec) for spec in (P("data"), P()))
        return jax.jit(partial(f, axis_name=None), in_shardings=(rows, whole, rows))
    specs = dict(in_specs=(P("data"), P(), P("data")), out_specs=(P("data"), P(), P()))
    return jax.shard_map(
        partial(f, axis_name=["data"]), mesh=mesh, **specs, check_vma=how == "shard_map"
    )


def masked_relu(x, scale, mask, **keywords):
    return jco.batch_norm(x, scale, mask=mask, activation="relu", **keywords)


@pytest.mark.parametrize(
    ("how", "implementation"),
    [("vmap", "native"), cpu("shard_map", "xla"), cpu("unchecked", "native"), cpu("jit", "native")],
    indirect=["implementation"],
)
def test_the_parts_of_a_batch_weigh_as_much_as_they_count(how, implementation):
    """One part counts nothing."""
    inputs = normal(SHAPE) + np.arange(4, dtype="f")[:, None, None], normal(8)
    whole = partial(masked_relu, mask=LIVE, implementation="xla")
    f = jax.jit(partial(step, lambda *a: spread_over(how, masked_relu)(*a, LIVE)))
    assert_close(f(*inputs), jax.jit(partial(step, whole))(*inputs), 4e-5)
    if implementation == "native":
        with emulator.mode("compile"):
            lowered = f.lower(*inputs)
            assert [launch["name"] for launch in launches(lowered.as_text())] == KERNELS
            assert "all-gather" not in lowered.compile().as_text()


@pytest.mark.gpu
def test_derivatives_across_a_name(native):
    """A tangent, and a product with the Hessian."""
    x, scale = normal(SHAPE), normal(8)

    def derivatives(f):
        def loss(x):
            return (f(x, scale, LIVE)[0] ** 3).sum()

        return jax.jit(lambda x, dx: jax.jvp(jax.value_and_grad(loss), [x], [dx]))(x, x[::-1])

    expected = derivatives(partial(masked_relu, implementation="xla"))
    assert_close(derivatives(spread_over("vmap", masked_relu)), expected, 1e-4)


@pytest.mark.cpu
@pytest.mark.parametrize("is_stored", [True, False])
def test_auto_judges_a_named_norm_as_a_plain_one(is_stored, monkeypatch):
    needs = Need.GRADIENT | Need.STORED_OPERAND
    monkeypatch.setitem(vars(backends.BATCH[0]), "needs", needs)

    def loss(x):
        x = x if is_stored else 2 * x
        return jco.batch_norm(x, activation="relu", axis_name="data")[0].sum()

    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    spread = partial(jax.shard_map, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    x = normal(SHAPE)
    assert not kernels(spread(lambda x: loss(x)[None]), x)
    assert kernels(spread(jax.grad(loss)), x) == KERNELS * is_stored
    (entry,) = jco.explain(spread(jax.grad(loss)), x)
    assert entry.implementation == ("native" if is_stored else "xla")


@pytest.mark.cpu
def test_the_layer_keeps_flaxs_weights_for_a_mask_across_a_name():
    def apply(library):
        def f(x, mask):
            return library.BatchNorm(8, axis_name="i", rngs=nnx.Rngs(0))(x, mask=mask)

        return jax.jit(jax.vmap(f, axis_name="i"))(normal(SHAPE)[2:], LIVE[2:])

    assert_close(apply(jco.nnx), apply(nnx))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "mask", "dtype"),
    [
        ((33, 1500, 264), (33, 1500, 1), "bfloat16"),
        ((7, 3001, 30), (3001, 30), "float32"),
    ],
)
def test_a_mask_on_real_sizes(shape, mask, dtype, native):
    def f(x, scale, bias):
        return jco.batch_norm(x, scale, bias, mask=normal(mask) > 0, activation="silu")[0]

    inputs = [(normal(shape) + normal(shape[-1])).astype(dtype), *normal((2, shape[-1]), seed=1)]
    check_against_the_reference(f, inputs, max(2 * TOLERANCES[dtype], 2e-4))


@pytest.mark.parametrize("implementation", ["native", on_gpu("cudnn")], indirect=True)
@pytest.mark.parametrize("axis", [-1, on_gpu(1)])
def test_each_item_has_its_own_parameters(axis, implementation):
    """Under `vmap`, they may be mapped or shared."""
    x, scale, bias = normal((2, 4, 6, 6)), normal((4, 6), seed=1), normal((2, 4, 6), seed=2)
    norm = partial(jco.group_norm, axis=axis, activation="silu")

    def one_by_one(x, scale, bias):
        return jax.vmap(lambda x, *p: norm(x[None], 2, *p, implementation="xla")[0])(x, scale, bias)

    found = (
        jax.jit(partial(value_and_pullback, jax.vmap(f, (0, None, 0))))([x, scale, bias], x[::-1])
        for f in (lambda x, *p: norm(x, 2, *p), one_by_one)
    )
    assert_close(*found, 4e-5)


@pytest.mark.cpu
def test_the_parameters_of_items_stay_sharded(native):
    rows = jax.NamedSharding(jax.make_mesh((4,), ("data",), (AxisType.Explicit,)), P("data"))
    x, scale = normal(SHAPE), normal((4, 8))
    f = jax.jit(partial(value_and_pullback, jco.instance_norm))
    placed = jax.device_put(([x, scale], x[::-1]), rows)
    reference = partial(jco.instance_norm, implementation="xla")
    assert_close(
        f(*placed), jax.jit(partial(value_and_pullback, reference))([x, scale], x[::-1]), 4e-5
    )
    with emulator.mode("compile"):
        text = f.lower(*placed).compile().as_text()
    assert "jax_cudnn_ops_native" in text
    assert "all-gather" not in text
    assert "all-reduce" not in text


@pytest.mark.cpu
def test_symbolic_sizes():
    def f(x, mask, scale):
        return jco.group_norm(jco.batch_norm(x, mask=mask)[0], 2, scale)

    n, t = jax.export.symbolic_shape("n, t")
    inputs = normal(SHAPE), LIVE, normal((4, 8))
    shapes = (n, t, 8), (n, t, 1), (n, 8)
    types = map(jax.ShapeDtypeStruct, shapes, (a.dtype for a in inputs))
    assert_close(jax.export.export(jax.jit(f))(*types).call(*inputs), jax.jit(f)(*inputs))

"""Norms against Flax and PyTorch, far from zero, across devices, and on the kernels."""

import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulator, oracles
from support.harness import (
    TOLERANCES,
    assert_close,
    check_against_the_reference,
    launches,
    lower_for_cuda,
    normal,
    on_gpu,
    skip_auto,
    steps,
    targets,
    training_step,
    value_and_pullback,
    wide,
    with_native,
)
from support.rows.norm import ROWS

import jax_cudnn_ops as jco
from jax_cudnn_ops.core import BatchAxes, Context, Options
from jax_cudnn_ops.ops.common.activations import KINDS as ACTIVATIONS
from jax_cudnn_ops.ops.norm import cudnn as cudnn_norms
from jax_cudnn_ops.ops.norm import native_batch, reference
from jax_cudnn_ops.runtime import device

CENTRED = {
    "batch": (lambda x, *rest: jco.batch_norm(x, *rest, epsilon=1e-6)[0], (0, 1)),
    "layer": (jco.layer_norm, 2),
    "instance": (jco.instance_norm, 1),
    "group": (lambda x, *rest: jco.group_norm(x, 1, *rest), (1, 2)),
}
every_centred_norm = pytest.mark.parametrize(
    ("kind", "implementation"),
    [
        *(pytest.param(kind, "xla", marks=pytest.mark.cpu) for kind in CENTRED),
        *((kind, "cudnn") for kind in CENTRED),
        *((kind, "native") for kind in ("batch", "instance", "group")),
    ],
    indirect=["implementation"],
)


@pytest.mark.costly
@every_centred_norm
def test_the_variance_is_stable(kind, implementation):
    """A one-pass variance would be noise here."""
    (f, axes), x = CENTRED[kind], 1000 + normal((8, 300, 64)) / 8
    assert_close(jax.jit(f)(x), oracles.standardise(wide(x), axes), 5e-3)


@pytest.mark.parametrize("kind", CENTRED)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("implementation", ["xla", "auto"], indirect=True)
@pytest.mark.parametrize("shape", [(7, 33, 64), on_gpu((32, 3000, 768))])
def test_constant_data_gives_zero(kind, dtype, implementation, shape, emulated):
    f, _ = CENTRED[kind]
    for value in (1000.1, 1004.7, -999.3, *[3e18] * (implementation == "xla")):
        assert np.abs(wide(jax.jit(f)(np.full(shape, value, dtype)))).max() < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_mean_of_a_large_constant_group_does_not_drift(dtype, native):
    x = np.broadcast_to(np.array([1004.7, -999.3], dtype)[:, None, None], (2, 3000, 768))
    assert not wide(jco.group_norm(x, 1)).any()


@with_native
@pytest.mark.parametrize("kind", ["batch", "instance", "group"])
def test_an_empty_image_gives_its_parameters_no_gradient(kind, implementation):
    def loss(*parameters):
        return CENTRED[kind][0](jnp.zeros((4, 0, 8)), *parameters).sum()

    np.testing.assert_array_equal(jax.grad(loss, (0, 1))(*normal((2, 8))), np.zeros((2, 8)))


@skip_auto
def test_known_values(implementation):
    y = jax.jit(lambda: jco.layer_norm([1000.0, 1000.1, 1000.2, 1000.3]))()
    assert_close(y, [-1.3416, -0.4472, 0.4472, 1.3416], 2e-3)
    y = jax.jit(lambda: jco.local_response_norm([1, 2, 3, 4], 2, alpha=1, beta=1, k=1))()
    assert_close(y, [2 / 3, 4 / 7, 0.4, 8 / 27])


@pytest.mark.costly
@with_native
def test_batch_statistics(implementation, dtype):
    x = (normal((6, 5, 3)) * [1e-4, 1, 50]).astype(dtype)
    f = jax.jit(lambda x: jco.batch_norm(x, np.ones(3, "f"), np.zeros(3, "f")))
    y, mean, var = f(x)
    assert (y.dtype, var.dtype) == (dtype, jnp.promote_types(dtype, "f"))
    np.testing.assert_allclose([mean, var], [wide(x).mean((0, 1)), wide(x).var((0, 1))], 1e-4)
    assert not jax.jit(jax.grad(lambda x: sum(f(x)[1:]).sum()))(x).any()
    assert_close(jax.jit(jco.batch_norm_inference)(x, mean, var), y)


@pytest.mark.costly
@with_native
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_spoils_its_own_channel(activation, dtype, implementation):
    x = normal((4, 6, 8), dtype)
    x[1, 2, 3] = np.nan
    y, _, var = jax.jit(partial(jco.batch_norm, activation=activation))(x)
    np.testing.assert_array_equal(np.isnan(wide(y)), np.broadcast_to(np.arange(8) == 3, x.shape))
    np.testing.assert_array_equal(np.isnan(var), np.arange(8) == 3)


@pytest.mark.costly
@every_centred_norm
def test_one_element_and_none(kind, implementation):
    f, parameters = CENTRED[kind][0], [np.full(1, 3.0), np.full(1, 2.0)]
    step = jax.jit(lambda inputs: value_and_pullback(f, inputs, [[[1]]]))
    y, gradients = step([np.full((1, 1, 1), 5.0), *parameters])
    assert [a.item() for a in (y, *gradients)] == [2, 0, 0, 1]
    assert jax.jit(f)(np.ones((0, 2, 1)), *parameters).shape == (0, 2, 1)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("module", "f"),
    [
        (linen.BatchNorm(False), lambda *a, **p: jco.batch_norm(*a, **p)[0]),
        (linen.LayerNorm(), jco.layer_norm),
        (linen.RMSNorm(), jco.rms_norm),
        (linen.InstanceNorm(), jco.instance_norm),
        (linen.GroupNorm(3), partial(jco.group_norm, num_groups=3)),
    ],
)
def test_defaults_are_flaxs(module, f):
    x = normal((2, 9, 4, 6)) / 300  # Small enough for epsilon to show.
    names = jax.eval_shape(lambda: module.init(jax.random.key(0), x))["params"]
    variables = {"params": {name: normal(6, seed=len(name)) for name in names}}
    expected, _ = jax.jit(partial(module.apply, mutable=True))(variables, x)
    assert_close(jax.jit(partial(f, **variables["params"]))(x), expected)


@pytest.mark.costly
@every_centred_norm
def test_an_outlier_in_the_first_place(kind, implementation):
    """The reference measures from the mean of the first few elements."""
    (f, axes), x = CENTRED[kind], normal((2, 1000, 1000))
    x[:, 0], x[:, :, 0] = 1e3, 1e3
    x[:, 0, 0] = 1e5
    assert_close(jax.jit(f)(x), oracles.standardise(wide(x), axes), 4e-5)


def test_traced_factors_are_differentiable():
    x = normal((2, 5, 8))
    for f in [
        lambda c: jco.layer_norm(x, epsilon=c),
        lambda c: jco.local_response_norm(x, 3, alpha=c, beta=c, k=c),
        lambda c: jco.divisive_norm(x, 2, alpha=c),
    ]:
        value, slope = jax.jit(jax.value_and_grad(lambda c, f=f: (f(c) * x).sum()))(0.5)
        with jco.options(implementation="xla"):
            low, middle, high = ((f(c) * x).sum() for c in (0.49, 0.5, 0.51))
        assert_close([value, slope], [middle, (high - low) / 0.02], 2e-3)


@with_native
def test_vmap_keeps_batches_apart_unless_named(implementation):
    x = normal((3, 4, 8)) + np.arange(3)[:, None, None].astype("f")
    apart = jax.vmap(lambda x: jco.batch_norm(x, epsilon=1e-6)[0])
    together = jax.vmap(lambda x: jco.batch_norm(x, epsilon=1e-6, axis_name="i")[0], axis_name="i")
    assert_close(jax.jit(apart)(x), oracles.standardise(wide(x), 1))
    dy = normal(x.shape)
    with jco.options(implementation="xla"):
        expected = jax.jit(partial(value_and_pullback, CENTRED["batch"][0]))([x], dy)
    assert_close(jax.jit(partial(value_and_pullback, together))([x], dy), expected)


@pytest.mark.costly
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("how", "implementation"),
    list(itertools.product([AxisType.Auto, AxisType.Explicit, "axis_name"], ["cudnn", "native"])),
    indirect=["implementation"],
    ids=str,
)
def test_a_sharded_batch_has_the_statistics_of_the_whole(how, implementation):
    x, scale, dy = (
        normal((8, 3, 8)) + np.arange(8, dtype="f")[:, None, None],
        normal(8),
        normal((8, 3, 8)),
    )
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit if how == "axis_name" else how,))
    norm = f = partial(jco.batch_norm, activation="relu")
    if how == "axis_name":
        specs = dict(in_specs=(P("data"), P()), out_specs=(P("data"), P(), P()))
        f = jax.shard_map(partial(norm, axis_name="data"), mesh=mesh, **specs)

    def step(f, x, scale, dy):
        results, pullback = jax.vjp(f, x, scale)
        return *results, *pullback((dy, *results[1:]))

    placed = jax.device_put(
        (x, scale, dy), tuple(NamedSharding(mesh, s) for s in (P("data"), P(), P("data")))
    )
    expected = jax.jit(partial(step, partial(norm, implementation="xla")))(x, scale, dy)
    assert_close(jax.jit(partial(step, f))(*placed), expected)
    with emulator.mode("compile"):
        text = jax.jit(partial(step, f)).lower(*placed).compile().as_text()
    assert targets(text)
    assert "all-gather" not in text


@pytest.mark.costly
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "row",
    [row for row in ROWS if "inference" not in row.name and "mask" not in row.name],
    ids=str,
)
def test_cudnns_own_routines_run(row, dtype, cudnn):
    """Where cuDNN refuses one, sums and elementwise graphs would stand in."""
    inputs = row.inputs(dtype)
    text = lower_for_cuda(partial(value_and_pullback, row.call), inputs, inputs[0])
    assert [name for name in steps(text) if "norm" in name] == ["norm", "norm_backward"]


@pytest.mark.parametrize(
    ("passes", "routines"),
    [(cudnn_norms.batch_norm, ["norm"]), (native_batch.batch_norm, ["kernel"] * 2)],
)
def test_the_relus_mask_is_the_references(passes, routines, cudnn):
    """A forward pass on one may meet a backward pass on the other."""
    norm = reference.Norm("batch", 1e-5, relu=True)
    operands = [normal((300, 24), "bfloat16"), *normal((2, 1, 24)), None]
    context = Context("batch_norm", Options(), (passes.backend,))
    params = dict(context=context, axes=BatchAxes(None, None), groups=0, training=True, norm=norm)
    forward = partial(passes._forward, **params)
    assert steps(lower_for_cuda(forward, *operands)) == routines
    results, mask = jax.jit(forward)(*operands)
    np.testing.assert_array_equal(mask, reference.relu_mask(operands, results, norm=norm))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("f", "shape", "dtype"),
    [
        (CENTRED["batch"][0], (32, 784, 64), "bfloat16"),
        (lambda *a: jco.batch_norm(*a)[0], (3, 300, 301, 16), "float32"),
        (CENTRED["batch"][0], (65_536, 1, 8), "float32"),
        (
            lambda x, *rest: jco.batch_norm(x, *rest, residual=x, activation="relu")[0],
            (32, 196, 72),
            "float32",
        ),
        (jco.layer_norm, (512, 4096), "bfloat16"),
        (jco.layer_norm, (65_536, 24), "float32"),
        (jco.layer_norm, (3, 100_003), "float32"),
        (lambda x, scale, _: jco.rms_norm(x, scale), (1000, 1000), "float16"),
        (jco.instance_norm, (65_536, 4, 3), "float32"),
        (lambda x, *rest: jco.group_norm(x, 8, *rest), (4, 1024, 64), "float32"),
        (lambda x, *_: jco.local_response_norm(x, 5), (65_536, 7), "bfloat16"),
        (lambda x, *_: jco.divisive_norm(x, 3, alpha=1), (65_536, 3, 2), "float32"),
    ],
)
def test_real_sizes(f, shape, dtype, cudnn):
    inputs = [normal(shape, dtype), *normal((2, shape[-1]), seed=1)]
    check_against_the_reference(f, inputs, max(TOLERANCES[dtype], 2e-4))


def check_twice(f, inputs, tolerance):
    """`f` and its gradients are the reference's, and their bits repeat."""
    arguments = inputs, normal(inputs[0].shape, inputs[0].dtype, seed=7)
    step = jax.jit(partial(value_and_pullback, f))
    first, second = (jax.tree.leaves(step(*arguments)) for _ in range(2))
    assert all(map(np.array_equal, first, second))
    with jco.options(implementation="xla"):
        widened = jax.tree.map(lambda x: x.astype("f"), arguments)
        expected = jax.jit(partial(value_and_pullback, f))(*widened)
    assert_close(first, jax.tree.leaves(expected), tolerance)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((2, 700, 128), 16, "bfloat16"),  # Several parts, of several tiles.
        ((3, 13, 11, 30), 6, "float16"),
        ((2, 333, 7), 7, "float32"),
        ((5, 320), 32, "bfloat16"),
        ((1, 3, 1024), 1, "float32"),
        on_gpu((5, 127, 129, 256), 32, "bfloat16"),
        on_gpu((2, 64, 64, 320), 32, "float32"),
        on_gpu((1, 1_000_003, 6), 2, "float32"),
        on_gpu((70_001, 5, 8), 2, "float16"),
    ],
)
def test_our_group_norm_on_odd_sizes(shape, groups, dtype, native):
    def f(x, scale, bias):
        return jco.group_norm(x, groups, scale, bias, activation="silu")

    inputs = [(normal(shape) + normal(shape[-1])).astype(dtype), *normal((2, shape[-1]), seed=1)]
    check_twice(f, inputs, max(TOLERANCES[dtype], 2e-4))


@pytest.mark.parametrize(("multiprocessors", "pixels"), [(1, 1801), on_gpu(1000, 500_001)])
def test_our_group_norm_on_another_gpu(multiprocessors, pixels, native, monkeypatch):
    """On a small one a slice outgrows the registers. The blocks of a large one cannot all run."""
    gpu = dataclasses.replace(device.attached(), multiprocessors=multiprocessors)
    monkeypatch.setattr(device, "attached", lambda: gpu)
    x = (normal((1, pixels, 48)) + np.linspace(0, 4, pixels)[:, None]).astype("float32")
    f = partial(jco.group_norm, num_groups=1)
    assert launches(lower_for_cuda(f, x))[0]["blocks"] > 2 * multiprocessors
    check_twice(f, [x], 2e-4)


@pytest.mark.gpu
def test_our_group_norm_keeps_the_slices_of_mapped_calls_apart(native):
    """With a scale of its own, each call is a group of the launch, and needs its own counters."""
    f = jax.vmap(lambda x, scale: jco.group_norm(x, 2, scale, activation="silu"))
    x = normal((3, 2, 901, 24)) + np.linspace(0, 4, 901, dtype="f")[:, None]
    check_twice(f, [x, normal((3, 24))], 2e-4)


@pytest.mark.parametrize(
    ("shape", "activation", "dtype"),
    [
        ((3, 211, 264), "relu", "bfloat16"),  # The last tile is short along both axes.
        ((700, 3), "silu", "float16"),
        on_gpu((600, 2, 2200), None, "float32"),  # A block takes several tiles.
        on_gpu((33, 57, 55, 256), "relu", "bfloat16"),
        on_gpu((1_000_003, 8), None, "float32"),
        on_gpu((16, 140_008), None, "float32"),
    ],
)
def test_our_batch_norm_on_odd_sizes(shape, activation, dtype, native):
    def f(x, scale, bias, residual):
        return jco.batch_norm(x, scale, bias, residual=residual, activation=activation)[0]

    x, scale = (normal(shape) + normal(shape[-1])).astype(dtype), normal(shape[-1], seed=1)
    # Far from the relu's corner, where rounding would decide the gradient.
    residual = (8 * np.sign(normal(shape, seed=2))).astype(dtype)
    inputs = [x, np.tanh(scale), scale / 8, residual]
    check_twice(f, inputs, max(TOLERANCES[dtype], 2e-4))


@pytest.mark.parametrize("mask", [None, np.arange(37)[:, None] % 3 > 0], ids=["all", "masked"])
def test_our_batch_norm_fuses_a_relu6(mask, native):
    def f(x, scale, residual):
        return jco.batch_norm(x, scale, residual=residual, activation="relu6", mask=mask)[0]

    x, scale, residual = normal((2, 37, 16)), 4 + normal(16), 3 + normal((2, 37, 16), seed=1)
    scale[0], residual[..., 0] = 0, np.arange(37) % 7  # Neither corner passes a gradient.
    check_against_the_reference(f, [x, scale, residual], 1e-4)
    assert "kCeiling = 6.0" in launches(lower_for_cuda(f, x, scale, residual))[-1]["source"]


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("is_refused", [False, True])
def test_our_batch_norm_adds_the_cotangents_of_two_users(mapped, is_refused, emulated, monkeypatch):
    def block(x, scale, residual):
        y = jco.batch_norm(x, scale, residual=residual, activation="relu")[0]
        return jnp.concatenate([y, 2 * y])

    f = jax.vmap(block) if mapped else block
    shape = (2, 37, 16)
    inputs = [normal(shape, "float16"), normal((2, 16)[not mapped :]), normal(shape, "float16", 1)]
    if is_refused:
        monkeypatch.setattr("jax_cudnn_ops.runtime.library.refusal", lambda text: "no room")
    text = training_step(f, *inputs)
    assert ("kHasAddend = true" in text) != is_refused
    check_against_the_reference(f, inputs, 2 * TOLERANCES["float16"])


@pytest.mark.costly
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_our_group_norm_fuses_every_activation(activation, native):
    f = partial(jco.group_norm, num_groups=2, axis=1, activation=activation)
    scale, bias = np.array([1, -4, 6, 0.5], "f"), np.full(4, 20.0 * (activation == "sqrt"), "f")
    x = normal((2, 4, 9))
    assert len(targets(lower_for_cuda(lambda x: f(x, scale=scale, bias=bias), x))) == 1
    # In float32 the gradient of the reference's gelu is ten times as far off as the kernel's.
    check_against_the_reference(
        lambda x, s, b: f(x, scale=s, bias=b), [x, scale, bias], 4e-5, "float64"
    )


def test_nan_spoils_its_own_group(native):
    x = normal((2, 5, 8))
    x[1, 2, 3] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[1, :, 2:4] = True
    np.testing.assert_array_equal(np.isnan(jco.group_norm(x, 4, activation="relu")), expected)

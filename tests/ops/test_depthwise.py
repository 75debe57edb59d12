"""Depthwise convolutions on our kernels."""

import math
import re
from functools import partial

import jax
import numpy as np
import pytest
from flax import linen
from support import oracles
from support.harness import (
    TOLERANCES,
    assert_close,
    check_against_the_reference,
    launches,
    lower_for_cuda,
    normal,
    on_gpu,
    run_python,
    value_and_pullback,
    wide,
)

import jax_cudnn_ops as jco


def depthwise(x, kernel, *bias, **options):
    return jco.conv(x, kernel, *bias, groups=x.shape[-1], **options)


def draw_geometry(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    window, strides, dilation = (tuple(rng.integers(1, n, rank).tolist()) for n in (6, 5, 5))
    padding = rng.integers(-2, 7, (rank, 2)).tolist()
    sizes = (np.array(window) - 1) * dilation + rng.integers(5, 48 // rank, rank)
    x = (int(rng.integers(1, 4)), *sizes.tolist(), int(rng.choice([1, 3, 6, 8, 20])))
    return x, window, dict(strides=strides, dilation=dilation, padding=padding)


@pytest.mark.parametrize("seed", [0, 1, 2, *map(on_gpu, range(3, 45))])
def test_any_geometry(seed, native):
    x, window, options = draw_geometry(seed)
    inputs = normal(x), normal((*window, 1, x[-1]), seed=1)
    f = partial(depthwise, precision="highest", **options)  # XLA takes one channel in TF32.
    check_against_the_reference(f, inputs, 2e-5)


@pytest.mark.parametrize(
    ("x", "kernel", "options", "dtype"),
    [
        ((2, 50, 6), (37, 1, 6), dict(padding="CAUSAL"), "bfloat16"),
        ((1, 9, 10, 2), (9, 9, 1, 6), dict(strides=2), "float16"),
        on_gpu((2, 4000, 2), (400, 1, 64), dict(strides=160), "float32"),
        on_gpu((2, 20, 21, 6), (3, 3, 1, 12), {}, "bfloat16"),
        on_gpu((2, 300, 136), (127, 1, 136), dict(strides=3, dilation=2), "float64"),
        on_gpu((2, 40, 40, 24), (31, 31, 1, 24), {}, "float32"),
        on_gpu((2, 9, 9, 9, 16), (7, 7, 7, 1, 16), {}, "float32"),
        on_gpu((2, 64, 64, 16), (16, 16, 1, 16), dict(strides=16), "float32"),
        on_gpu((2, 33, 33, 64), (3, 3, 1, 64), dict(dilation=36), "float32"),
        on_gpu(
            (2, 50, 8), (2, 1, 8), dict(strides=2**30, dilation=2**20 + 1, padding=2**20), "float32"
        ),
        on_gpu((70_000, 1, 8), (1, 1, 8), {}, "float32"),
        on_gpu((4, 1024, 2048), (4, 1, 2048), dict(padding="CAUSAL"), "bfloat16"),
        on_gpu((32, 500, 513), (31, 1, 513), {}, "bfloat16"),
        on_gpu((16, 56, 56, 144), (3, 3, 1, 144), {}, "bfloat16"),
        on_gpu((16, 57, 55, 144), (5, 5, 1, 144), dict(strides=2), "float16"),
        on_gpu((32, 28, 28, 192), (7, 7, 1, 192), {}, "float32"),
        on_gpu((2, 16, 56, 56, 54), (3, 3, 3, 1, 54), dict(strides=(1, 2, 2)), "bfloat16"),
    ],
    indirect=["dtype"],
)
def test_large_windows_and_arrays(x, kernel, options, dtype, native):
    taps = math.prod(kernel[:-2])
    inputs = normal(x, dtype), (normal(kernel, seed=1) / taps**0.5).astype(dtype)
    tolerance, widest = 4 * TOLERANCES[dtype.name], np.promote_types(dtype, "float32").name
    check_against_the_reference(partial(depthwise, **options), inputs, tolerance, widest)


@pytest.mark.parametrize("activation", ["identity", "relu", "silu"])
def test_a_training_step_is_three_kernels_with_the_activation_in_the_first(activation, native):
    def f(x, kernel, bias):
        return depthwise(x, kernel, bias, residual=x, activation=activation)

    x = normal((2, 8, 16))
    text = lower_for_cuda(partial(value_and_pullback, f), [x, normal((4, 1, 16)), normal(16)], x)
    first, *rest = launches(text)
    assert sorted(launch["name"] for launch in rest) == ["depthwise_data", "depthwise_filter"]
    fused = re.findall(r"auto k\w+ = (?:Addend|Activation)::k(\w+)", first["source"])
    assert fused == ["Residual", "Bias", activation.title()]


@pytest.mark.parametrize(
    "axes", [(0, None, None), (0, 0, 0), on_gpu((0, 0, None)), on_gpu((0, None, 0))]
)
def test_mapped_addends_of_a_result_with_one_pixel(axes, native):
    def f(x, bias, residual):
        return depthwise(x, np.ones((3, 1, 4), "f"), bias, residual=residual, padding="VALID")

    mapped = normal((3, 3, 4)), normal((3, 4), seed=1), normal((3, 1, 4), seed=2)
    x, bias, residual = (a if axis == 0 else a[0] for a, axis in zip(mapped, axes, strict=True))
    expected = x.sum(1, keepdims=True) + bias[..., None, :] + residual
    assert_close(jax.vmap(f, axes)(x, bias, residual), expected)


def test_a_depth_multiplier_copies_no_input(native):
    f, x, kernel = partial(depthwise, strides=160), normal((1, 16_000, 2)), normal((400, 1, 64))
    text = lower_for_cuda(partial(value_and_pullback, f), [x, kernel], normal((1, 100, 64)))
    assert len(launches(text)) == 3
    assert "16000x64" not in text


@pytest.mark.parametrize("stride", [1, on_gpu(2), on_gpu(3)])
def test_nan_stays_in_its_windows_and_taps(stride, native):
    """Each sum with a NaN among its terms is NaN, and no other."""
    x, kernel = np.ones((1, 12, 14, 2), "f"), np.ones((3, 4, 1, 2), "f")
    f = partial(depthwise, strides=stride, padding="VALID")
    dy = np.ones(jax.eval_shape(f, x, kernel).shape, "f")
    x[0, -1, -2, 1] = dy[0, 1, 1, 0] = np.nan
    y, (dx, dkernel) = jax.jit(partial(value_and_pullback, f))([x, kernel], dy)

    marks, ones = (lambda a: np.isnan(a).astype("f")), np.ones_like
    counts = partial(value_and_pullback, partial(f, implementation="xla"))
    in_y, (_, from_x) = counts([marks(x), kernel], ones(dy))
    _, (in_dx, from_dy) = counts([ones(x), kernel], marks(dy))
    for found, expected in [(y, in_y), (dx, in_dx), (dkernel, from_x + from_dy)]:
        np.testing.assert_array_equal(np.isnan(found), expected > 0.5)


@pytest.mark.parametrize("implementation", ["auto", "cudnn", "native"], indirect=True)
def test_causal_padding_is_flaxs(implementation):
    x, kernel = normal((2, 9, 4)), normal((3, 1, 4), seed=1)
    layer = linen.Conv(4, 3, 2, "CAUSAL", 1, 2, 4, use_bias=False, precision="highest")
    y = depthwise(x, kernel, strides=2, dilation=2, padding="causal", precision="highest")
    assert_close(y, layer.apply({"params": {"kernel": kernel}}, x))
    with pytest.raises(ValueError, match=r"CAUSAL.*one axis, got \(3, 3\)"):
        jco.conv(x, normal((3, 3, 4, 4)), padding="CAUSAL")


def test_other_convolutions_have_no_kernel(native):
    x, kernel = normal((2, 9, 4)), normal((3, 2, 4))
    y = jco.conv(x, kernel, groups=2, padding=0, precision="highest")
    assert_close(y, oracles.conv(wide(x), kernel, groups=2))
    with pytest.raises(jco.UnsupportedError, match="one input channel in each group, not 2"):
        jco.conv(x, kernel, groups=2, implementation="native")


@pytest.mark.parametrize("dtype", ["bfloat16"], indirect=True)
def test_long_sums_do_not_round(dtype, native):
    x = np.ones((16, 512, 2), dtype)
    assert (value_and_pullback(depthwise, [x, x[:1, :1]], x)[1][1] == 8192).all()
    assert (depthwise(x[:1], np.ones((512, 1, 2), dtype), padding=0) == 512).all()


@pytest.mark.gpu
def test_matches_pytorch(torch, native):
    x, kernel, bias = normal((4, 40, 30, 31)), normal((5, 3, 1, 80), seed=1), normal(80, seed=2)
    options = dict(padding=(2, 1), dilation=(1, 2), groups=40)
    f = partial(jco.conv, strides=2, channels_first=True, activation="silu", **options)
    leaves = [torch.tensor(wide(a), requires_grad=True) for a in (x, kernel, bias)]
    filters = leaves[1].permute(3, 2, 0, 1)
    y = torch.nn.functional.silu(torch.conv2d(leaves[0], filters, leaves[2], 2, **options))
    dy = normal(y.shape, seed=3)
    gradients = [g.numpy() for g in torch.autograd.grad(y, leaves, torch.tensor(wide(dy)))]
    found = value_and_pullback(f, [x, kernel, bias], dy)
    assert_close(found, (y.detach().numpy(), gradients), 4e-5)


@pytest.mark.gpu
@pytest.mark.long
def test_the_bits_repeat_across_processes_with_no_option(tmp_path):
    code = """
        import hashlib, jax, numpy as np, jax_cudnn_ops as jco
        rng = np.random.default_rng(0)
        x, w = (rng.standard_normal(s, "f") for s in [(32, 56, 56, 96), (3, 3, 1, 96)])
        f = lambda x, w: jco.conv(x, w, groups=96, implementation="native")
        with jco.options(deterministic=%s):
            results = jax.jit(lambda *inputs: jax.vjp(f, *inputs)[1](f(*inputs)))(x, w)
        print([hashlib.sha256(np.asarray(y)).hexdigest() for y in results])
    """
    assert run_python(code % False, tmp_path) == run_python(code % True, tmp_path)

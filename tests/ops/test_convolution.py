"""Convolutions against JAX and PyTorch, at any geometry, and on the kernels for real sizes."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support import oracles
from support.harness import (
    TOLERANCES,
    assert_close,
    check_against_the_reference,
    lower_for_cuda,
    normal,
    run_python,
    skip_auto,
    steps,
    value_and_pullback,
    wide,
)
from support.rows.convolution import conv, conv_transpose
from support.rows.pointwise import ACTIVATIONS

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import library

PIXELS = ("NHWC", "HWIO", "NHWC")


@skip_auto
def test_known_values(implementation):
    x, kernel = np.array([[1], [2], [3]]), np.array([1, 10, 100]).reshape(3, 1, 1)
    y = conv_transpose(x, kernel, [0.5], strides=2, padding=1, output_padding=1)
    assert_close(y[:, 0] - 0.5, [10, 102, 20, 203, 30, 300])
    assert_close(conv(x, kernel, padding="valid", flip_kernel=True), [[123]])


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 3))

    def per_axis(values):
        return draw(st.tuples(*[values] * rank))

    return dict(
        window=per_axis(st.integers(1, 3)),
        sizes=per_axis(st.integers(7, 8)),
        strides=per_axis(st.integers(1, 3)),
        dilation=per_axis(st.integers(1, 2)),
        padding=per_axis(st.tuples(st.integers(-1, 4), st.integers(-1, 4))),
        groups=draw(st.integers(1, 2)),
    )


@pytest.mark.usefixtures("cudnn")
@settings(max_examples=8)
@given(geometries())
def test_any_geometry(geometry):
    window, sizes, groups = geometry.pop("window"), geometry.pop("sizes"), geometry["groups"]
    x, kernel = normal((2, *sizes, 3 * groups)), normal((*window, 3, 2 * groups), seed=1)
    pairs = np.array(geometry["padding"])
    cropped = x[(slice(None), *(slice(a, -b or None) for a, b in np.maximum(-pairs, 0)))]
    expected = oracles.conv(wide(cropped), kernel, **geometry | dict(padding=np.maximum(pairs, 0)))
    assert_close(conv(x, kernel, **geometry), expected)
    check_against_the_reference(partial(conv, **geometry), [x, kernel], 4e-5)


@pytest.mark.cpu
@given(geometries(), st.booleans())
def test_the_transpose_is_pytorchs(torch, geometry, use_output_padding):
    window, sizes, groups = geometry.pop("window"), geometry.pop("sizes"), geometry["groups"]
    geometry["padding"] = [low % 3 for low, _ in geometry["padding"]]
    geometry["output_padding"] = [use_output_padding * (s - 1) for s in geometry["strides"]]
    x, kernel = normal((2, 2 * groups, *sizes)), normal((*window, 3, 2 * groups), seed=1)
    bias = normal(3 * groups)
    y = conv_transpose(x, kernel, bias, channels_first=True, **geometry)
    tensors = map(torch.from_numpy, (x, np.moveaxis(kernel, (-1, -2), (0, 1)), bias))
    f = getattr(torch.nn.functional, f"conv_transpose{len(window)}d")
    assert_close(y, f(*tensors, geometry.pop("strides"), **geometry).numpy())


@skip_auto
@pytest.mark.parametrize(("size", "stride"), [(1, 3), (4, 2)])
def test_same_padding_transposes_conv(size, stride, implementation):
    y, kernel = normal((2, 3, 2)), normal((size, 4, 2))
    forward = partial(conv, kernel=kernel, strides=stride)
    expected = jax.linear_transpose(forward, normal((2, 3 * stride, 4)))(y)[0]
    assert_close(conv_transpose(y, kernel, strides=stride), expected)
    assert_close(
        expected, oracles.conv_transpose(y, kernel, stride, [(0, -2) if size == 1 else (1, 1)])
    )


@skip_auto
def test_batch_axes_and_empty_ones(implementation):
    x, kernel = normal((2, 3, 5, 2)), normal((2, 2, 4))
    expected = oracles.conv(x.reshape(6, 5, 2), kernel).reshape(2, 3, 4, 4)
    f = jax.jit(partial(conv, padding=0), static_argnames="channels_first")
    assert_close(f(x, kernel), expected)
    assert_close(f(x[0, 0].T, kernel, channels_first=True), expected[0, 0].T)
    for inputs, shape in [
        ((x[:0], kernel), (0, 3, 4, 4)),
        ((x[:, :, :1], kernel), (2, 3, 0, 4)),
        ((x[..., :0], kernel[:, :0]), (2, 3, 4, 4)),
    ]:
        y, gradients = value_and_pullback(f, inputs, np.ones(shape))
        assert not any(array.any() for array in (y, *gradients))


@skip_auto
@pytest.mark.parametrize(("size", "dtype"), [(8, "float32"), (8, "bfloat16"), (64, "bfloat16")])
def test_nan_stays_in_its_windows_and_passes_a_relu(size, dtype, implementation):
    x, kernel = np.ones((1, size, size, size), dtype), np.ones((3, 3, size, size), dtype)
    x[0, 4, 4, 0] = np.nan
    y = jco.conv(x, kernel, np.zeros(size, dtype), activation="relu")
    assert np.isnan(wide(y)).sum() == 9 * size


@skip_auto
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_long_sums_do_not_round(dtype, implementation):
    x, kernel = np.ones((4096, 2, 8), dtype), np.ones((1, 8, 8), dtype)
    assert (value_and_pullback(jco.conv, [x, kernel], x)[1][1] == 8192).all()
    assert (jco.conv(x.reshape(1, 8, 8192), np.ones((1, 8192, 8), dtype)) == 8192).all()


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((7, 7, 3, 8), dict(strides=2, padding=3, activation="tanh")),
        ((2, 5, 4, 16), dict(strides=(1, 3), padding=[(0, 2), (-1, 6)], dilation=(2, 1))),
        ((8, 8, 3, 8), dict(strides=8, padding="VALID")),
    ],
)
def test_a_stem_is_unfolded(kernel, options, cudnn):
    f = partial(jco.conv, **options)
    inputs = [normal((3, 9, 19, kernel[2]), "float16"), normal(kernel, "float16") / 16]
    inputs.append(normal(kernel[-1], "float16"))
    assert steps(lower_for_cuda(f, *inputs)) == ["kernel", "convolution"]
    check_against_the_reference(f, inputs, 4 * TOLERANCES["float16"])
    inputs[0][1, 4, 8] = np.nan
    # The reference is no guide here: on a GPU, XLA's dilated kernel has zeros that meet the NaN.
    nans_seen = f(np.isnan(inputs[0]).astype("f"), np.ones(kernel, "f"), implementation="xla")
    np.testing.assert_array_equal(np.isnan(f(*inputs)), nans_seen > 0.5)


def test_a_linear_fusion_transposes(implementation):
    x, kernel = normal((2, 3, 8)), normal((2, 8, 8))

    def f(x, bias):
        y = conv(x, kernel, bias, residual=x)
        return jco.batch_norm_inference(y, np.zeros(8), np.full(8, 4.0), bias=bias)

    inputs = [x, normal(8)]
    transposed = jax.jit(jax.linear_transpose(f, *inputs))(x)
    assert_close(transposed, jax.jit(partial(value_and_pullback, f))(inputs, x)[1])


def test_per_example_gradients_of_the_kernel(cudnn):
    x, kernel = normal((3, 6, 2)), normal((2, 2, 3))
    gradient = jax.grad(lambda kernel, x: (conv(x, kernel) ** 2).sum())
    with jco.options(implementation="xla"):
        expected = np.stack([jax.jit(gradient)(kernel, item) for item in x])
    assert_close(jax.jit(jax.vmap(gradient, (None, 0)))(kernel, x), expected)


def test_every_order_runs_on_cudnn(cudnn):
    x, kernel = normal((2, 6, 6, 3)), normal((3, 3, 3, 3))

    def penalty(kernel):
        return (jax.grad(lambda x: (conv_transpose(x, kernel, strides=2) ** 2).sum())(x) ** 2).sum()

    text = lower_for_cuda(jax.grad(penalty), kernel)
    assert set(re.findall(r"wanted\\22:\\22(\w)", text)) == {"x", "w", "y"}
    assert "stablehlo.convolution" not in text


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("mapped", [False, True])
def test_bias_residual_and_activation_are_one_call(activation, mapped, cudnn):
    def f(x):
        kernel, bias = jnp.ones((3, 3, 16, 16), x.dtype), jnp.ones(16, x.dtype)
        return jco.conv(x, kernel, bias, residual=x, activation=activation)

    x = normal((2, 8, 8, 16), "bfloat16")
    assert lower_for_cuda(jax.vmap(f) if mapped else f, x).count("@jax_cudnn_ops") == 1


def test_options_reach_the_plan():
    x, kernel = normal((8, 32, 32, 16)), normal((3, 3, 16, 16))

    def plan(precision=None, **options):
        with jco.options(implementation="cudnn", **options):
            text = lower_for_cuda(partial(jco.conv, precision=precision), x, kernel)
        workspace = int(re.search(r"1x(\d+)xui8", text)[1])
        return "tune\\22:true" in text, "TENSOR_CORE" in text, "NONDETERMINISTIC" in text, workspace

    assert plan()[:3] == (True, False, False)
    assert plan("highest", deterministic=True, workspace_limit=1000) == (False, True, True, 768)


@skip_auto
def test_im2col_is_jaxs_and_copies_exactly(implementation):
    x = normal((2, 5, 6, 3))
    geometry = dict(padding="SAME", dimension_numbers=PIXELS, precision=lax.Precision.HIGHEST)
    expected = lax.conv_general_dilated_patches(x, (2, 3), (2, 1), **geometry)
    np.testing.assert_array_equal(jco.im2col(x, (2, 3), strides=(2, 1), padding="SAME"), expected)
    np.testing.assert_array_equal(jco.im2col([[np.inf], [1], [2]], (2,)), [[np.inf, 1], [1, 2]])
    volume = normal((2, 3, 3, 4, 2))
    expected = oracles.windows(volume, (2, 2, 3)).reshape(2, 2, 2, 2, -1)
    np.testing.assert_array_equal(jco.im2col(volume, (2, 2, 3)), expected)
    assert jco.im2col(np.ones((3, 1), int), (2,), implementation="auto").dtype == np.int32


@skip_auto
@pytest.mark.parametrize(("window", "strides"), [((33,), 1), ((260,), 7), ((2, 40), (1, 3))])
def test_im2col_with_a_long_window(window, strides, implementation):
    geometry = dict(strides=strides, padding=1, dilation=2)
    x = normal((2, *(2 * size + 9 for size in window), 2))
    places = oracles.windows(np.arange(1, x.size + 1).reshape(x.shape), window, **geometry)
    places = places.reshape(*places.shape[: x.ndim - 1], -1).astype(int)  # 0 is padding.
    x.flat[[20, 23]], dy = (np.nan, np.inf), normal(places.shape, seed=1)
    if implementation == "xla":
        dy.flat[5] = np.nan
    f = partial(jco.im2col, window_shape=window, **geometry)
    y, (dx,) = jax.jit(partial(value_and_pullback, f))([x], dy)
    np.testing.assert_array_equal(y, np.pad(x.ravel(), (1, 0))[places])
    assert_close(dx.ravel(), np.bincount(places.ravel(), dy.ravel(), x.size + 1)[1:])


@skip_auto
def test_same_lower_pads_more_at_the_start(implementation):
    x, kernel, window = normal((2, 5, 6, 3)), normal((2, 3, 3, 3), seed=1), (2, 3)
    geometry = dict(dimension_numbers=PIXELS, precision=lax.Precision.HIGHEST)
    options = dict(strides=(1, 2), padding="same_lower")

    def expected(x):
        return lax.conv_general_dilated(x, kernel, (1, 2), "SAME_LOWER", **geometry)

    y = conv(x, kernel, **options)
    assert_close(y, expected(x))
    transposed = jco.conv_transpose(y, kernel, precision="highest", **options)
    assert_close(transposed, jax.linear_transpose(expected, x)(y)[0])
    patches = lax.conv_general_dilated_patches(x, window, (1, 2), "SAME_LOWER", **geometry)
    assert_close(jco.im2col(x, window, **options), patches)


def test_batch_of_65536(cudnn):
    check_against_the_reference(conv, [normal((65_536, 2, 1)), normal((1, 1, 2))], 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "x", "kernel", "options", "dtype"),
    [
        (jco.conv, (8, 28, 28, 64), (3, 3, 64, 64), dict(activation="silu"), "bfloat16"),
        (jco.conv, (8, 28, 28, 32), (3, 3, 32, 64), dict(strides=2), "float32"),
        (jco.conv, (8, 64, 64, 3), (7, 7, 3, 32), dict(strides=2, padding=3), "float16"),
        (jco.conv, (8, 28, 28, 48), (5, 5, 1, 48), dict(groups=48), "bfloat16"),
        (jco.conv, (8, 200, 64), (5, 1, 64), dict(groups=64), "bfloat16"),
        (conv, (8, 28, 28, 32), (3, 3, 8, 32), dict(groups=4, dilation=2), "float32"),
        (jco.conv_transpose, (1, 16, 16, 8, 64), (3, 3, 3, 1, 64), dict(strides=2), "bfloat16"),
        (jco.conv_transpose, (4, 256, 64), (16, 32, 64), dict(strides=8), "bfloat16"),
    ],
)
def test_timed_plans(op, x, kernel, options, dtype, cudnn):
    inputs = normal(x, dtype), (normal(kernel, seed=1) / 16).astype(dtype)
    is_tf32 = (op, dtype) == (jco.conv, "float32")
    tolerance = 2 * TOLERANCES["float16" if is_tf32 else dtype]
    check_against_the_reference(partial(op, **options), inputs, tolerance)
    built = library.module().plans_built()
    text = lower_for_cuda(lambda *inputs: op(*inputs, **options), *inputs)
    assert steps(text) == ["kernel"] * (x[-1] == 3) + ["convolution"]
    assert library.module().plans_built() <= built + ("activation" in options)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("x", "kernel", "strides"),
    [((32, 224, 224, 3), (16, 16, 3, 768), 16), ((16, 72, 16, 64), (9, 1, 64, 128), (9, 1))],
)
def test_strides_of_over_8(x, kernel, strides, deterministic, cudnn):
    """Hopper's own engines are the fastest on these, and wrong."""
    x, kernel = normal(x, "bfloat16"), (normal(kernel, seed=1) / 32).astype("bfloat16")
    f, tolerance = partial(jco.conv, strides=strides), 2 * TOLERANCES["bfloat16"]
    with jco.options(deterministic=deterministic):
        check_against_the_reference(f, [x, kernel], tolerance)
        fused = f(x, kernel, activation="gelu")
    assert_close(fused, f(x, kernel, activation="gelu", implementation="xla"), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["clipped_relu", "elu", "gelu", "softplus", "complement"])
def test_fused_activations(activation, cudnn):
    x, kernel, bias = (normal(s, "float16") / 2 for s in [(2, 5, 5, 8), (1, 1, 8, 8), (8,)])
    y = jco.conv(x, kernel, bias, residual=x, activation=activation)
    assert_close(y, ACTIVATIONS[activation](oracles.conv(wide(x), kernel) + bias + x))


@pytest.mark.gpu
@pytest.mark.long
def test_deterministic_gradients_repeat_across_processes(tmp_path):
    code = """
        import hashlib, jax, numpy as np, jax_cudnn_ops as jco
        rng = np.random.default_rng(0)
        x, w = (rng.standard_normal(s, "f") for s in [(32, 28, 28, 16), (3, 3, 16, 16)])
        f = lambda x, w: jco.max_pool(jco.batch_norm(jco.conv(x, w))[0], (3, 3), 2)
        with jco.options(implementation="cudnn", deterministic=True, workspace_limit=2**22):
            results = jax.jit(lambda *inputs: jax.vjp(f, *inputs)[1](f(*inputs)))(x, w)
        print([hashlib.sha256(np.asarray(y)).hexdigest() for y in results])
    """
    assert run_python(code, tmp_path) == run_python(code, tmp_path)


def test_a_bias_and_a_residual_are_rounded_once():
    x, one = np.full((1, 1, 1), 60_000, "e"), np.ones((1, 1, 1), "e")
    assert jco.conv(x, one, np.full(1, 10_000, "e"), residual=-x, implementation="xla") == 10_000

"""Convolutions of int8 and FP8."""

import json
from functools import partial, partialmethod

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.eight_bits import FP8, assert_equal, check_sums, draw, eight_bits, rounded, sums
from support.harness import (
    assert_close,
    launches,
    lower_for_cuda,
    normal,
    on_gpu,
    programs,
    skip_auto,
    steps,
    wide,
)
from support.rows.pointwise import ACTIVATIONS

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import Graph

GEOMETRIES = [
    ((2, 9, 16), (3, 16, 8), dict(padding=1)),
    ((2, 9, 5), (4, 5, 3), dict(padding=[(7, 0)], dilation=2, strides=3)),
    ((2, 7, 6, 3), (3, 2, 3, 1), dict(padding=[(0, 1), (1, 1)], strides=2)),
    ((1, 14, 13, 3), (7, 7, 3, 8), dict(padding=3, strides=2)),
    ((2, 5, 5, 16), (1, 1, 16, 32), dict(padding=0)),
    ((2, 5, 5, 16), (3, 3, 8, 6), dict(padding=1, groups=2)),
    ((2, 5, 5, 6), (3, 3, 1, 12), dict(padding=2, dilation=2, groups=6)),
    ((1, 4, 5, 4, 10), (2, 3, 1, 5, 4), dict(padding=0, strides=(1, 2, 1), groups=2)),
    on_gpu((1, 28, 28, 256), (3, 3, 256, 256), dict(padding=1)),
    on_gpu((4, 28, 28, 512), (1, 1, 512, 120), dict(padding=0, strides=2)),
    on_gpu((4, 64, 64, 3), (7, 7, 3, 64), dict(padding=3, strides=2)),
    on_gpu((4, 64, 64, 32), (3, 3, 32, 64), dict(padding=1, strides=8)),
    on_gpu((4, 28, 28, 128), (3, 3, 4, 128), dict(padding=1, groups=32)),
    on_gpu((2, 12, 16, 16, 32), (3, 3, 3, 32, 48), dict(padding=1)),
    on_gpu((4, 2000, 32), (32, 32, 16), dict(padding=[(62, 0)], dilation=2)),
]


@eight_bits
@skip_auto
@pytest.mark.parametrize(("shape", "kernel", "geometry"), GEOMETRIES, ids=str)
def test_sums(shape, kernel, geometry, narrow, implementation):
    x, kernel = draw(shape, narrow), draw(kernel, narrow, 1)
    f = partial(jco.quantized_conv, **geometry)
    check_sums(jax.jit(f)(x, kernel), sums(x, kernel, **geometry))
    assert ("convolution" in steps(lower_for_cuda(f, x, kernel))) == (implementation == "cudnn")


@given(st.data())
def test_sums_of_any_geometry(emulated, data):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    rank, groups, inputs, outputs = data.draw(st.tuples(*[st.integers(1, 3)] * 4))
    padding = list(zip(each(0, 5), each(0, 5), strict=True))
    geometry = dict(strides=each(1, 3), dilation=each(1, 2), padding=padding, groups=groups)
    x = draw((2, *each(5, 7), groups * inputs))
    kernel = draw((*each(1, 3), inputs, groups * outputs), seed=1)
    for name in ("xla", "cudnn"):
        found = jax.jit(partial(jco.quantized_conv, implementation=name, **geometry))(x, kernel)
        check_sums(found, sums(x, kernel, **geometry))


@skip_auto
@pytest.mark.parametrize(("value", "channels"), [(127, 1041), (127, 4099), (-128, 131_071)])
def test_a_sum_that_float32_cannot_hold(value, channels, implementation):
    x = np.full((1, 1, channels), value, "int8")
    kernel = np.full((1, channels, 2), value, "int8")
    assert jco.quantized_conv(x, kernel).tolist() == [[[value**2 * channels] * 2]]


def test_a_long_window_takes_the_reference(emulated):
    x, kernel = np.full((1, 1042, 1), 127, "int8"), np.full((1041, 1, 1), 127, "int8")
    assert jco.quantized_conv(x, kernel, padding="VALID").ravel().tolist() == [1041 * 127**2] * 2


@pytest.mark.gpu
@eight_bits
@pytest.mark.parametrize(
    ("x", "kernel", "strides"),
    [((2, 32, 32, 3), (16, 16, 3, 16), 16), ((4, 72, 72, 64), (3, 3, 64, 128), 9)],
)
def test_strides_of_over_8(x, kernel, strides, narrow, cudnn):
    """cuDNN's first choice is wrong on these."""
    x, kernel, geometry = draw(x, narrow), draw(kernel, narrow, 1), dict(strides=strides, padding=0)
    expected = sums(x, kernel, **geometry)
    check_sums(jco.quantized_conv(x, kernel, **geometry), expected)
    fused = jco.quantized_conv(x, kernel, 0.5, activation="relu", **geometry)
    assert_close(2 * fused, np.maximum(expected, 0), 2e-3)


@skip_auto
def test_integer_addends_keep_int32_exact_and_saturate(implementation):
    x, kernel = np.full((1, 1, 1041), 127, "int8"), np.full((1, 1041, 4), 127, "int8")
    kernel[..., 2:], total = -127, 1041 * 127**2
    f = partial(jco.quantized_conv, x, kernel, bias=np.array([2, 2**31 - 1, 2, -(2**31)], "int32"))
    assert f(dtype="int32").ravel().tolist() == [total + 2, 2**31 - 1, 2 - total, -(2**31)]
    found = f(residual=np.full((1, 1, 4), 2, "int8"), activation="relu", dtype="int32")
    assert found.ravel().tolist() == [total + 4, 2**31 - 1, 0, 0]


def test_padding_is_not_written_out():
    x, kernel = draw((1, 4, 4, 2)), draw((3, 3, 2, 2))
    found = jco.quantized_conv(x, kernel, dilation=10**6, implementation="xla")
    check_sums(found, sums(x, kernel[1:2, 1:2]))


@skip_auto
def test_named_and_negative_padding_and_no_batch(implementation):
    x, kernel = draw((1, 9, 4)), draw((3, 4, 4))
    f = partial(jco.quantized_conv, x[0], kernel)
    check_sums(f(padding="causal"), sums(x, kernel, padding=[(2, 0)])[0])
    check_sums(f(padding=[(-2, 1)]), sums(x[:, 2:], kernel, padding=[(0, 1)])[0])


@eight_bits
@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4), (2, 5, 0)], ids=str)
def test_empty_arrays(shape, narrow, implementation):
    found = jco.quantized_conv(draw(shape, narrow), draw((3, shape[2], 2), narrow), 1.0, 3.0)
    assert_equal(found, np.full((*shape[:2], 2), 3, "f"))


@eight_bits
@skip_auto
@pytest.mark.parametrize("dtype", ["int8", FP8, "int32", "float16", "bfloat16", "float32"])
def test_results_round_to_even_and_saturate(narrow, dtype, implementation):
    """Every step is exact here, so that only the last rounding shows."""
    x = np.arange(-16, 16).reshape(1, 32, 1).astype(narrow)
    scale = np.array([0.5, 1.125, 30, 2**13, 2**28, np.inf, np.nan, 2**-10], "f")
    found = jco.quantized_conv(x, np.ones((1, 1, 8), narrow), scale, dtype=dtype)
    assert found.dtype == dtype
    with np.errstate(invalid="ignore"):
        assert_equal(wide(found), rounded(wide(x) * scale, dtype))


@pytest.fixture(params=[[], [4]], ids=["fastest", "other-engine"])
def each_engine(request, monkeypatch, cudnn):
    """On Hopper, engine 4 heads cuDNN's list. Timing can take the next, as this makes it do."""
    monkeypatch.setattr(Graph, "step", partialmethod(Graph.step, avoid=request.param))
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


def check_is_one_plan(f, *inputs, avoid):
    (program,) = map(json.loads, programs(lower_for_cuda(f, *inputs)))
    plan = program["steps"][0]["plan"]
    assert (len(plan["tensors"]), plan["parameters"].get("avoid")) == (len(inputs) + 1, avoid)


@pytest.mark.gpu
@eight_bits
@pytest.mark.parametrize("window", [1, 3])
def test_a_timed_plan_saturates_too(narrow, window, each_engine):
    """At this size cuDNN's engines compete, and each has a store of its own."""
    x, kernel = np.ones((16, 28, 28, 128), narrow), np.ones((window, window, 128, 64), narrow)
    scale = np.tile(np.array([2**-7, 8, -8, np.inf, np.nan, -np.inf, 2**-8, 3 * 2**-8], "f"), 8)
    f = partial(jco.quantized_conv, padding="VALID", dtype=narrow)
    found, expected = f(x, kernel, scale), rounded(128 * window**2 * scale, narrow)
    assert_equal(wide(found), np.broadcast_to(expected, found.shape))
    check_is_one_plan(f, x, kernel, scale, avoid=each_engine)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "kernel", "geometry"),
    [
        ((2, 15, 15, 192), (3, 3, 192, 320), dict(padding=1, strides=2)),
        ((2, 400, 160), (5, 160, 144), dict(padding=[(8, 0)], dilation=2)),
        ((1, 6, 9, 9, 144), (2, 3, 3, 144, 80), dict(padding=1)),
    ],
    ids=str,
)
def test_a_timed_plan_on_channels_that_fill_no_tile(shape, kernel, geometry, each_engine):
    x, kernel = draw(shape, FP8), draw(kernel, FP8, 1)
    x[0, 3] = np.nan
    expected = sums(x, kernel, **geometry)
    residual, scale = draw(expected.shape, FP8, 2), np.sign(normal(kernel.shape[-1])) / 32

    def f(x, kernel, scale, residual):
        after = dict(residual=residual, activation="relu")
        return jco.quantized_conv(x, kernel, scale, **after, **geometry)

    found = f(x, kernel, scale, residual)
    expected = np.maximum(expected * scale + wide(residual), 0)
    assert_equal(np.isnan(found), np.isnan(expected))
    # As in `check_sums`, but the zeros lower the mean to which the tolerance is relative.
    assert_close(np.nan_to_num(found), np.nan_to_num(expected), 6e-3)
    check_is_one_plan(f, x, kernel, scale, residual, avoid=each_engine)


@skip_auto
def test_bare_sums_saturate_in_int8(implementation):
    x, kernel = draw((2, 6, 4)) // 8, draw((3, 4, 4)) // 8
    found = jco.quantized_conv(x, kernel, padding=0, dtype="int8")
    assert_equal(wide(found), rounded(sums(x, kernel), "int8"))


@skip_auto
def test_a_nan_in_fp8_stays_in_its_windows_and_its_group(implementation):
    x, kernel = draw((2, 9, 6), FP8), draw((3, 3, 4), FP8)
    x[0, 4, 0] = np.nan
    found = jco.quantized_conv(x, kernel, padding=0, groups=2, activation="relu", dtype=FP8)
    assert_equal(np.isnan(wide(found)), np.isnan(sums(x, kernel, groups=2)))


@skip_auto
@pytest.mark.parametrize("activation", ["relu", "relu6", "silu", "gelu", "leaky_relu"])
@pytest.mark.parametrize("residual_dtype", ["int8", FP8, "bfloat16", "int32"])
@pytest.mark.parametrize("per_band", [False, True])
def test_all_steps_are_one_call(activation, residual_dtype, per_band, implementation):
    x, kernel, residual = draw((2, 5, 5, 16)), draw((3, 3, 16, 8)), draw((2, 3, 3, 8), seed=2)
    residual = residual.astype("f").astype(residual_dtype)
    a, b, c = (
        normal((3, 8) if per_band else 3) / np.array([1e4, 1, 50], "f")[(..., *[None] * per_band)]
    )
    after = dict(residual=residual, residual_scale=c, activation=activation)
    f = partial(jco.quantized_conv, scale=a, bias=b, padding=0, **after)
    function = ACTIVATIONS["clipped_relu" if activation == "relu6" else activation]
    assert_close(jax.jit(f)(x, kernel), function(sums(x, kernel) * a + b + wide(residual) * c))
    if implementation == "cudnn":
        (program,) = map(json.loads, programs(lower_for_cuda(f, x, kernel)))
        assert len(program["steps"][0]["plan"]["tensors"]) == 7


def test_scales_that_a_jitted_function_closes_over():
    x, kernel, half = draw((1, 4, 2)), draw((1, 2, 2)), jnp.float32(0.5)
    f = jax.jit(
        lambda x: jco.quantized_conv(x, kernel, half, half, residual=x, residual_scale=half)
    )
    assert_close(f(x), (sums(x, kernel) + 1 + x) / 2)


def to_vectors(x, size):
    return np.moveaxis(x.reshape(*x.shape[:-1], -1, size), -2, 1)


@eight_bits
@skip_auto
@pytest.mark.parametrize("size", [None, 4, 32])
@pytest.mark.parametrize("sizes", [(6,), (4, 5), (2, 3, 2)], ids=str)
def test_layouts(size, sizes, narrow, implementation):
    x, kernel = draw((2, *sizes, 64), narrow), draw((*[2] * len(sizes), 32, 96), narrow)
    residual, scale = draw((2, *sizes, 96), narrow), normal(96)
    arrange = partial(to_vectors, size=size) if size else lambda a: np.moveaxis(a, -1, 1)
    layout = dict(vector_size=size) if size else dict(channels_first=True)

    def f(x, residual, **layout):
        return jco.quantized_conv(x, kernel, scale, groups=2, residual=residual, **layout)

    found = jax.jit(partial(f, **layout))(arrange(x), arrange(residual))
    assert_close(found, arrange(np.asarray(jax.jit(f)(x, residual))))
    assert (
        jax.eval_shape(partial(f, **layout), arrange(x)[0], arrange(residual)[0]).shape
        == found.shape[1:]
    )


@skip_auto
def test_gradients_reach_fp8_operands_too(implementation):
    x, kernel = draw((2, 6, 4), FP8), draw((3, 4, 4), FP8)

    def plain(x, kernel, scale):
        # Without the barrier XLA makes an FP8 convolution, which fails on a GPU at this size.
        wide = jax.lax.optimization_barrier([x.astype("f"), kernel.astype("f")])
        return jco.conv(*wide, implementation="xla") * scale

    gradients = (
        jax.jit(jax.grad(lambda *inputs, f=f: f(*inputs).sum(), (0, 1, 2)))(x, kernel, 0.5)
        for f in (jco.quantized_conv, plain)
    )
    assert_close(*gradients, 2e-3)


def test_an_int8_result_stays_one_call_under_grad(cudnn):
    def loss(scale):
        y = jco.quantized_conv(draw((2, 6, 16)), draw((3, 16, 4)), scale, dtype="int8")
        return (y.astype("f") * scale).sum()

    (program,) = map(json.loads, programs(lower_for_cuda(jax.grad(loss), 0.5)))
    assert program["buffers"][-2]["dtype"] == "int8"


def test_the_default_dtype():
    def dtype(narrow, *terms, **options):
        f = partial(jco.quantized_conv, **options)
        return jax.eval_shape(f, draw((1, 4, 2), narrow), draw((1, 2, 2), narrow), *terms).dtype

    assert dtype("int8") == dtype("int8", activation="identity") == "int32"
    assert dtype(FP8) == dtype("int8", 1) == dtype("int8", activation="relu") == "float32"


def test_the_length_of_an_int8_sum_must_be_static():
    (c,) = jax.export.symbolic_shape("c")
    x, kernel = (jax.ShapeDtypeStruct(shape, "int8") for shape in [(2, 6, c), (3, c, 16)])
    with pytest.raises(ValueError, match="window and input channels must be static"):
        jax.eval_shape(jco.quantized_conv, x, kernel)


@eight_bits
@pytest.mark.parametrize("backend", ["cudnn", "native"])
def test_a_first_layer_is_unfolded(narrow, backend):
    f = partial(jco.quantized_conv, strides=2, implementation=backend)
    text = lower_for_cuda(f, draw((2, 32, 32, 3), narrow), draw((7, 7, 3, 64), narrow))
    assert launches(text)[0]["entry"] == "unfold"

"""Our own kernel for convolutions of int8 and FP8."""

import math
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.eight_bits import FP8, assert_equal, check_sums, draw, eight_bits, rounded, sums
from support.harness import assert_close, launches, lower_for_cuda, normal, on_gpu, wide
from support.rows.pointwise import ACTIVATIONS

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import kernels

pytestmark = pytest.mark.usefixtures("native")


def on_kernel(f, *inputs):
    assert "quantized_conv" in [each["entry"] for each in launches(lower_for_cuda(f, *inputs))]
    return jax.jit(f)(*inputs)


@eight_bits
@pytest.mark.parametrize(
    ("shape", "kernel", "geometry"),
    [
        ((2, 9, 5), (4, 5, 8), dict(padding=[(7, 0)], dilation=2, strides=3)),
        ((1, 14, 13, 3), (7, 7, 3, 8), dict(padding=3, strides=2)),
        ((2, 4, 4, 64), (1, 1, 64, 128), dict(padding=0)),
        ((3, 5, 5, 80), (1, 1, 80, 136), dict(padding=0, strides=2)),
        ((1, 5, 7, 32), (3, 3, 32, 24), dict(padding=1)),
        ((1, 4, 5, 4, 10), (2, 3, 1, 10, 8), dict(padding=[(0, 1)] * 3, strides=(1, 2, 1))),
        ((1, 50, 16), (40, 16, 8), dict(padding=0)),
        on_gpu((8, 28, 28, 512), (1, 1, 512, 120), dict(padding=0)),
        on_gpu((3, 55, 57, 64), (3, 3, 64, 72), dict(padding=1)),
        on_gpu((4, 64, 64, 3), (7, 7, 3, 64), dict(padding=3, strides=2)),
        on_gpu((4, 72, 72, 64), (3, 3, 64, 128), dict(padding=0, strides=9)),
        on_gpu((2, 12, 16, 16, 16), (3, 3, 3, 16, 328), dict(padding=1)),
    ],
    ids=str,
)
def test_sums(shape, kernel, geometry, narrow):
    x, kernel = draw(shape, narrow), draw(kernel, narrow, 1)
    found = on_kernel(partial(jco.quantized_conv, **geometry), x, kernel)
    check_sums(found, sums(x, kernel, **geometry))


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("shape", "kernel", "geometry"),
    [
        ((2, 5, 5, 128), (3, 3, 4, 128), dict(padding=1)),
        ((1, 6, 5, 96), (3, 3, 1, 96), dict(padding=1, strides=2)),
        ((2, 9, 36), (5, 1, 72), dict(padding=4, dilation=2)),
        ((2, 7, 168), (3, 24, 168), dict(padding=1)),
        ((2, 7, 10), (2, 5, 272), dict(padding=0)),
        ((1, 7, 216), (1, 3, 72), dict(padding=0)),
        ((1, 14, 13, 6), (7, 7, 3, 8), dict(padding=3, strides=2)),
        on_gpu((8, 28, 28, 256), (3, 3, 8, 256), dict(padding=1)),
        on_gpu((8, 112, 112, 32), (3, 3, 1, 32), dict(padding=1)),
        on_gpu((4, 56, 56, 144), (7, 7, 1, 144), dict(padding=3)),
        on_gpu((2, 8, 16, 16, 200), (3, 3, 3, 40, 120), dict(padding=1)),
    ],
    ids=str,
)
def test_groups(shape, kernel, geometry):
    x, kernel = draw(shape), draw(kernel, seed=1)
    geometry = dict(geometry, groups=shape[-1] // kernel.shape[-2])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = on_kernel(partial(jco.quantized_conv, **geometry), x, kernel)
    check_sums(found, sums(x, kernel, **geometry))


@given(groups=st.integers(2, 40), inputs=st.integers(1, 20), outputs=st.integers(1, 20))
def test_groups_of_any_size(groups, inputs, outputs):
    groups = math.lcm(groups * outputs, 8) // outputs
    x, kernel = draw((1, 5, groups * inputs)), draw((2, inputs, groups * outputs), seed=1)
    bias = np.arange(groups * outputs, dtype="f")
    found = on_kernel(partial(jco.quantized_conv, bias=bias, padding=0, groups=groups), x, kernel)
    assert_equal(wide(found), sums(x, kernel, groups=groups) + wide(bias))


def test_a_nan_in_fp8_stays_in_its_item_under_vmap():
    x, kernel = draw((3, 2, 9, 16), FP8), draw((3, 3, 16, 8), FP8, seed=1)
    x[1] = np.nan
    found = wide(on_kernel(jax.vmap(partial(jco.quantized_conv, padding=0)), x, kernel))
    assert np.isnan(found[1]).all()
    check_sums(found[::2].astype("f"), np.stack([sums(x[i], kernel[i]) for i in (0, 2)]))


@given(st.data())
def test_sums_of_any_geometry(data):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    rank, inputs, outputs = data.draw(st.tuples(*(st.integers(1, n) for n in (3, 40, 10))))
    padding = list(zip(each(0, 3), each(0, 3), strict=True))
    geometry = dict(strides=each(1, 3), dilation=each(1, 2), padding=padding)
    x, kernel = draw((2, *each(5, 6), inputs)), draw((*each(1, 3), inputs, 8 * outputs), seed=1)
    found = on_kernel(partial(jco.quantized_conv, **geometry), x, kernel)
    check_sums(found, sums(x, kernel, **geometry))


def test_negative_padding():
    x, kernel = draw((2, 9, 16)), draw((3, 16, 8))
    found = on_kernel(partial(jco.quantized_conv, padding=[(-2, 1)]), x, kernel)
    check_sums(found, sums(x[:, 2:], kernel, padding=[(0, 1)]))


def test_a_sum_that_float32_cannot_hold():
    x, kernel = np.full((1, 1, 1041), 127, "int8"), np.full((1, 1041, 8), 127, "int8")
    f = partial(jco.quantized_conv, bias=np.int32(2), dtype="int32")
    assert on_kernel(f, x, kernel).tolist() == [[[1041 * 127**2 + 2] * 8]]


def test_64_bit_indices(monkeypatch):
    monkeypatch.setattr(kernels, "_NARROW_INDICES", 0)
    x, kernel, geometry = draw((2, 9, 11, 3)), draw((7, 7, 3, 8)), dict(padding=1, strides=2)
    f = partial(jco.quantized_conv, **geometry)
    unfold, product = launches(lower_for_cuda(f, x, kernel))
    assert all("using Index = long long" in each["source"] for each in (unfold, product))
    check_sums(on_kernel(f, x, kernel), sums(x, kernel, **geometry))


@eight_bits
@pytest.mark.parametrize("dtype", ["int8", FP8, "int32", "float16", "bfloat16", "float32"])
def test_results_round_to_even_and_saturate(narrow, dtype):
    x = np.arange(-16, 16).reshape(1, 32, 1).astype(narrow)
    scale = np.array([0.5, 1.125, 30, 2**13, 2**28, np.inf, np.nan, 2**-10], "f")
    f = partial(jco.quantized_conv, dtype=dtype)
    found = on_kernel(f, x, np.ones((1, 1, 8), narrow), scale)
    assert found.dtype == dtype
    with np.errstate(invalid="ignore"):
        assert_equal(wide(found), rounded(wide(x) * scale, dtype))


@eight_bits
def test_every_value_of_a_residual(narrow):
    residual = np.arange(256, dtype="uint8").view(narrow).reshape(1, 16, 16)
    f = partial(jco.quantized_conv, residual=residual)
    found = on_kernel(f, np.zeros((1, 16, 16), "int8"), draw((1, 16, 16)))
    assert_equal(wide(found), wide(residual))


def test_a_nan_in_fp8_stays_in_its_windows():
    x, kernel = draw((2, 9, 16), FP8), draw((3, 16, 8), FP8)
    x[0, 4, 0] = x[1, 0, 0] = np.nan
    f = partial(jco.quantized_conv, padding=0, activation="relu", dtype=FP8)
    assert_equal(np.isnan(wide(on_kernel(f, x, kernel))), np.isnan(sums(x, kernel)))


@pytest.mark.parametrize("activation", ["relu", "relu6", "silu", "gelu", "leaky_relu"])
@pytest.mark.parametrize("residual_dtype", ["int8", FP8, "bfloat16", "int32"])
@pytest.mark.parametrize("bands", [(), (72,)], ids=str)
def test_all_steps_are_in_the_kernel(activation, residual_dtype, bands):
    x, kernel, residual = draw((2, 5, 5, 16)), draw((3, 3, 16, 72)), draw((2, 3, 3, 72), seed=2)
    residual = residual.astype("f").astype(residual_dtype)
    a, b, c = (normal(bands, seed=i) / size for i, size in enumerate([1e5, 1, 100]))
    after = dict(residual=residual, residual_scale=c, activation=activation)
    f = partial(jco.quantized_conv, scale=a, bias=b, padding=0, **after)
    function = ACTIVATIONS["clipped_relu" if activation == "relu6" else activation]
    expected = function(sums(x, kernel) * a + b + wide(residual) * c)
    assert_close(on_kernel(f, x, kernel), expected)
    assert "kHasResidual = true" in lower_for_cuda(f, x, kernel)


@pytest.mark.parametrize(
    "in_axes", [(0, None, 0), (0, None, None), (None, 0, 0), (0, 0, 0)], ids=str
)
def test_vmap(in_axes):
    arrays = draw((3, 2, 7, 16)), draw((3, 1, 16, 24), seed=1), draw((3, 2, 7, 24), seed=2)
    pairs = list(zip(arrays, in_axes, strict=True))
    f = jax.vmap(lambda x, kernel, r: jco.quantized_conv(x, kernel, residual=r), in_axes)
    found = on_kernel(f, *(a[0] if axis is None else a for a, axis in pairs))
    items = [[a[0 if axis is None else i] for a, axis in pairs] for i in range(3)]
    assert_equal(wide(found), np.stack([sums(x, kernel) + wide(r) for x, kernel, r in items]))


def test_gradients_reach_the_terms():
    x, kernel = draw((2, 7, 16)), draw((1, 16, 8), seed=1)
    f = jax.grad(lambda scale: jco.quantized_conv(x, kernel, scale).sum())
    assert_close(on_kernel(f, np.ones(8, "f")), sums(x, kernel).sum((0, 1)))


@pytest.mark.parametrize(
    ("narrow", "kernel", "groups", "words"),
    [(FP8, (3, 8, 16), 2, "takes one group"), ("int8", (3, 16, 12), 1, "multiple of 8")],
)
def test_what_it_does_not_take(narrow, kernel, groups, words):
    x, kernel = draw((2, 6, 16), narrow), draw(kernel, narrow)
    f = partial(jco.quantized_conv, x, kernel, padding=0, groups=groups)
    check_sums(f(), sums(x, kernel, groups=groups))
    with pytest.raises(jco.UnsupportedError, match=words):
        f(implementation="native")

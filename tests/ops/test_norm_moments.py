"""The forms in which the norms' reference takes a mean and a variance."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from support import oracles
from support.harness import (
    TOLERANCES,
    assert_close,
    lower_for_cuda,
    normal,
    value_and_pullback,
    wide,
)

import jax_cudnn_ops as jco
from jax_cudnn_ops.ops.norm import moments, reference


@pytest.mark.parametrize("groups", [None, (1, 2)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_shift_is_near_the_mean_and_exact_for_constant_data(dtype, groups):
    f = jax.jit(lambda x: moments.centre(x, (2,), spread=moments.Spread(groups=groups))[1].shift)
    levels = np.array([jnp.finfo(dtype).max, -1004.7, 1e-6], dtype)
    x = np.broadcast_to(levels[:, None, None, None], (3, 6, 3000, 1))
    np.testing.assert_array_equal(wide(f(x)), wide(x[:, :, :1]))
    x = (np.repeat([100, -50], 3)[:, None, None] + normal(x.shape)).astype(dtype)
    assert np.abs(f(x) - wide(x).mean(2, keepdims=True)).max() < 1


@pytest.mark.parametrize("size", [1, 5, 96, 1001])
@pytest.mark.parametrize("f", [moments.in_one_pass, moments.in_steps])
def test_the_moments_that_a_gpu_takes_of_rows(f, size):
    """Constant, barely varying, led by an outlier, and plain."""
    noise = normal((4, size))
    x = np.stack([0 * noise[0] + 1e30, 1000 + 4 * noise[1], noise[2], noise[3]]).astype("bfloat16")
    x[2, 0] = 1e4
    shift, offset, variance = (wide(a)[:, 0] for a in jax.jit(f)(x.astype("f")))
    np.testing.assert_allclose(variance, wide(x).var(1), 2e-5)
    assert (abs(shift + offset - wide(x).mean(1)) <= 1e-4 * wide(x).std(1)).all()


@pytest.mark.parametrize(
    ("size", "dtype"), [(96, "bfloat16"), (1001, "float32"), (70_000, "float32")]
)
def test_the_reference_of_a_layer_norm_on_this_platform(size, dtype):
    """A GPU takes other formulas than a CPU."""
    x, dy = (100 + normal((3, size))).astype(dtype), normal((3, size), seed=1).astype(dtype)
    f = partial(value_and_pullback, partial(jco.layer_norm, implementation="xla"))
    z, g, deviation = oracles.standardise(wide(x), (1,)), wide(dy), wide(x).std(1, keepdims=True)
    dx = (g - g.mean(1, keepdims=True) - z * (g * z).mean(1, keepdims=True)) / deviation
    assert_close(jax.jit(f)([x], dy), [z, [dx]], 4 * TOLERANCES[dtype])
    rows = jax.P("data")
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    sharded = jax.shard_map(jax.vmap(f), mesh=mesh, in_specs=rows, out_specs=rows)
    assert "stablehlo.reduce" in lower_for_cuda(sharded, [x], dy)


def test_only_short_rows_with_no_gradient_take_their_moments_in_steps():
    f = partial(jco.layer_norm, implementation="xla")
    short, long = normal((2, 96)), normal((2, 10_000))
    programs = [(f, short), (f, long), (partial(value_and_pullback, f), [short], short)]
    found = ["applies stablehlo.maximum" in lower_for_cuda(*program) for program in programs]
    assert found == [True, False, False]


@pytest.mark.parametrize(
    ("size", "dtype", "is_plain"),
    [
        (64, "bfloat16", True),
        (8192, "bfloat16", True),
        (8193, "bfloat16", False),
        (1024, "float16", True),
        (1025, "float16", False),
        (64, "float32", False),
    ],
)
@pytest.mark.every_case
def test_a_gradient_takes_plain_sums_of_rows_only_with_digits_to_spare(size, dtype, is_plain):
    """Constant, constant but for one rounding, and led by an outlier."""
    limits = jnp.finfo(dtype)
    x = np.array([[float(limits.max)] * size, [1024.0] * size, normal(size)]).astype(dtype)
    x[1, 5], x[2, 0] = 1024 * (1 + float(limits.eps)), min(float(limits.max), 1e18)

    def f(x):
        return jax.jvp(lambda x: moments.centre(x, (1,))[1], (x,), (x,))[0]

    assert ("reducer(" not in lower_for_cuda(f, x)) == is_plain
    shift, offset, variance = (wide(a)[:, 0] for a in jax.jit(f)(x))
    tolerance = max(float(limits.eps) / 2, 2e-5)
    np.testing.assert_allclose(variance, wide(x).var(1), tolerance)
    assert (abs(shift + offset - wide(x).mean(1)) <= 1e-4 * wide(x).std(1)).all()


@pytest.mark.cpu
def test_rows_keep_the_sums_of_their_gradient_apart():
    step = partial(value_and_pullback, partial(jco.layer_norm, implementation="xla"))
    rows = normal((2, 500)), normal((2, 500), "bfloat16"), normal((2, 1001))
    assert all("barrier" in lower_for_cuda(step, [x], x) for x in rows)


@pytest.mark.parametrize(("batch", "has_strips"), [(2, True), (1024, False)])
def test_a_few_images_are_summed_in_strips_both_ways(batch, has_strips):
    f = partial(jco.group_norm, num_groups=2, implementation="xla")
    x, dy = 100 + normal((batch, 3, 16, 8)), normal((batch, 3, 16, 8), seed=1)
    program = lower_for_cuda(partial(value_and_pullback, f), [x], dy)
    assert program.count(f"x16x8xf32>, tensor<f32>) -> tensor<{batch}x3x8xf32>") == 4 * has_strips
    with jax.enable_x64():
        layer = linen.GroupNorm(2, use_bias=False, use_scale=False)
        expected = value_and_pullback(partial(layer.apply, {}), [wide(x)], wide(dy))
    assert_close(jax.jit(partial(value_and_pullback, f))([x], dy), expected)


def test_a_batch_norm_that_falls_back_takes_its_shift_from_a_sample():
    norm = reference.Norm("batch", 1e-5, image=(64, 3))
    operands = normal((2 * 64 * 3, 8)), *normal((2, 1, 8)), None
    assert "f32[2,2,3,8]" in str(
        jax.make_jaxpr(partial(reference.matrix_norm, norm=norm))(*operands)
    )

"""Pools against Flax, and at ties, infinities and cuDNN's limits."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracles
from support.harness import (
    REFERENCE,
    assert_close,
    check_against_the_reference,
    normal,
    on_both_backends,
    on_gpu,
    value_and_pullback,
    with_native,
)

import jax_cudnn_ops as jco

inf, nan = np.inf, np.nan
LOWEST = np.finfo("f").min


@with_native
@pytest.mark.parametrize(
    ("x", "padding", "y", "dx"),
    [
        ([0, 1, 9, 1, 0], 0, [9, 9], [0, 0, 2, 0, 0]),
        ([1, 1, 1, 1, 1], 0, [1, 1], [1, 0, 1, 0, 0]),
        ([-inf, -inf, -inf, -inf, -2], 1, [-inf, -inf, -2], [1, 1, 0, 0, 1]),
        ([1, nan, 2, inf, 0], 0, [nan, inf], [0, 1, 0, 1, 0]),
    ],
)
def test_the_first_maximum_takes_the_gradient(x, padding, y, dx, implementation, dtype):
    f = partial(jco.max_pool, window_shape=(3,), strides=2, padding=padding)
    with jco.options(deterministic=True):
        step = jax.jit(partial(value_and_pullback, f))
        found, (gradient,) = step([np.array(x, dtype)[:, None]], np.ones((len(y), 1)))
    assert_close([found[:, 0], gradient[:, 0]], [y, dx])


@with_native
@pytest.mark.parametrize(
    ("x", "dx"),
    [
        ([0, 1, 1, 0], [0, 1, 0, 0]),
        ([LOWEST] * 3 + [-inf], [1, 0, 0, 0]),
        ([-inf] * 4, [1, 0, 0, 0]),
    ],
)
def test_ties_go_row_by_row(x, dx, implementation):
    image = np.array(x, "f").reshape(2, 2, 1)
    y, (found,) = value_and_pullback(partial(jco.max_pool, window_shape=(2, 2)), [image], [[[1]]])
    assert (y.item(), found.ravel().tolist()) == (max(x), dx)


@on_both_backends
@pytest.mark.usefixtures("implementation")
@settings(max_examples=5)
@given(st.integers(1, 3), st.sampled_from(["max", "avg", "excluding"]), st.data())
def test_any_window_is_flaxs(rank, kind, data):
    window, strides = (data.draw(st.tuples(*[st.integers(1, 4)] * rank)) for _ in range(2))
    pairs = st.tuples(*(st.tuples(*[st.integers(0, size - 1)] * 2) for size in window))
    rest = [window, strides, data.draw(st.sampled_from(["SAME", "SAME_LOWER", "VALID"]) | pairs)]
    rest += [False] * (kind == "excluding")
    x = normal((*data.draw(st.sampled_from([(), (2,)])), *[5] * rank, 3))
    name = "max_pool" if kind == "max" else "avg_pool"
    found = []
    for module in (jco, linen):
        f = partial(lambda op, x: op(x, *rest), getattr(module, name))
        found.append(jax.jit(lambda x, f=f: jax.tree.leaves(value_and_pullback(f, [x], f(x))))(x))
    assert_close(*found)


@pytest.mark.parametrize(
    ("shape", "window"), [((2, 11, 3), (3,)), ((2, 7, 8, 3), (2, 4)), ((1, 4, 3, 5, 2), (2, 1, 2))]
)
def test_the_gradient_of_windows_side_by_side_is_a_broadcast(shape, window):
    ours = partial(jco.avg_pool, window_shape=window, strides=window, implementation="xla")
    flax, x = partial(linen.avg_pool, window_shape=window, strides=window), normal(shape)
    arguments = [x], normal(flax(x).shape, seed=1)
    step = jax.jit(partial(value_and_pullback, ours))
    assert_close(step(*arguments), value_and_pullback(flax, *arguments))
    assert step.lower(*arguments).as_text().count("stablehlo.reduce_window") == 1


@pytest.mark.cpu
def test_integers_and_windows_in_padding():
    x = np.array([[-3], [-7], [5]], np.int8)
    assert jco.max_pool(x, (2,), 1, 1).tolist() == [[-3], [-3], [5], [5]]
    assert jco.max_pool(x > 0, (2,)).tolist() == [[False], [True]]
    assert jco.max_pool(x.astype("float8_e4m3fn"), (2,)).tolist() == [[-3], [5]]
    assert jco.avg_pool(x, (2,)).tolist() == [[-5], [-1]]
    y, (dx,) = value_and_pullback(lambda x: jco.max_pool(x, (1,), 2, 1), [1.0 * x], np.ones((3, 1)))
    assert (y.tolist(), dx.tolist()) == ([[-inf], [-7], [-inf]], [[0], [1], [0]])


@with_native
def test_empty_results(implementation):
    for op in (jco.max_pool, jco.avg_pool):
        for x, shape in [(np.ones((0, 4, 2)), (0, 2, 2)), (np.ones((1, 2, 2)), (1, 0, 2))]:
            _, (dx,) = value_and_pullback(partial(op, window_shape=(3,)), [x], np.ones(shape))
            assert_close(dx, 0 * x)


@pytest.mark.parametrize("implementation", [REFERENCE, on_gpu("cudnn"), "native"], indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_long_mean_does_not_round(dtype, implementation):
    assert jco.avg_pool(np.full((60, 60, 1), 100, dtype), (60, 60)).item() == 100


@pytest.mark.parametrize("op", [jco.max_pool, jco.avg_pool])
def test_batch_of_65536(op, cudnn):
    check_against_the_reference(partial(op, window_shape=(2,)), [normal((65_536, 3, 1))])


@pytest.mark.gpu
@on_both_backends
def test_a_large_window_with_many_outputs(implementation):
    x = normal((9, 130, 130, 64))
    y = np.asarray(jco.max_pool(x, (17, 17), 1, 8))
    assert y.size > 2**23
    expected = oracles.windows(x[-1:, ..., -2:], (17, 17), 1, 8, fill=-inf).max(-1)
    np.testing.assert_array_equal(y[-1:, ..., -2:], expected)


@pytest.mark.parametrize("kind", ["max", "avg", "excluding"])
@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding", "dtype"),
    [
        ((2, 9, 8, 24), (3, 3), 2, 1, "bfloat16"),
        ((1, 20, 19, 4), (17, 17), (1, 2), [(2, 0), (0, 3)], "float32"),  # Over 256 taps.
        ((2, 30, 6), (4,), 11, [(9, 7)], "float16"),  # Gaps, and windows wholly in padding.
        ((2, 7, 6, 7, 1), (4, 3, 2), (3, 3, 2), 1, "float32"),
    ],
)
def test_our_kernels_on_odd_geometry(kind, shape, window, strides, padding, dtype, native):
    options = dict(count_include_pad=False) if kind == "excluding" else {}
    op = partial(jco.max_pool if kind == "max" else jco.avg_pool, **options)
    x = np.round(normal(shape) * 4).astype(dtype)  # With many ties.
    check_against_the_reference(lambda x: op(x, window, strides, padding), [x])


def test_auto_leaves_a_few_large_windows_to_xla():
    def taken(batch, window):
        x = jax.ShapeDtypeStruct((batch, 64, 64, 64), "float32")
        return jco.explain(partial(jco.avg_pool, window_shape=window), x)[0].implementation

    assert [taken(2, (64, 64)), taken(2, (3, 3)), taken(2**14, (64, 64))] == [
        "xla",
        *["native"] * 2,
    ]

"""`resize` against `jax.image`, PyTorch and dense matrices, at edges and at large sizes."""

import itertools
import re
from functools import partial

import jax
import numpy as np
import pytest
from support.harness import (
    REFERENCE,
    assert_close,
    both_passes,
    check_against_the_reference,
    launches,
    lower_for_cuda,
    normal,
    on_gpu,
    training_step,
    value_and_pullback,
    wide,
    without_cudnn,
)
from support.rows import resize as oracle

import jax_cudnn_ops as jco
from jax_cudnn_ops.ops.resize import axis
from jax_cudnn_ops.ops.resize.axis import Axis, Filter

METHODS = "nearest", "nearest_floor", "linear", "cubic"
PYTORCHS = dict(antialias=False, cubic_coef=-0.75)


def step(f, x, dy):
    y, (dx,) = both_passes(f, [x], dy)
    return y, dx


def check(shape, size, dtype="float32", **options):
    """Both passes against the oracle's dense matrices."""
    x, dy = normal(shape, dtype), normal((shape[0], *size, shape[-1]), dtype, seed=1)
    y = oracle.resize(wide(x), size, **options)
    dx = oracle.resize(wide(dy), shape[1:-1], is_transposed=True, **options)
    assert_close(step(partial(jco.resize, size=size, **options), x, dy), (y, dx))


def dense(along, tile):
    starts, weights = map(np.asarray, along.table(np.dtype(np.float32), tile))
    matrix = np.zeros((len(starts), tile, along.inputs))
    for rows, start, block in zip(matrix, starts, weights, strict=True):
        rows[:, start : start + len(block)] = block.T
    return matrix.reshape(-1, along.inputs)[: along.outputs]


@without_cudnn
def test_two_pixels_to_four(implementation):
    f = partial(jco.resize, [[0], [1]], [4])
    found = jax.jit(lambda: [f().ravel(), f(align_corners=True).ravel()])()
    assert_close(found, [[0, 0.25, 0.75, 1], [0, 1 / 3, 2 / 3, 1]])


@pytest.mark.every_case
@pytest.mark.parametrize("method", METHODS)
def test_the_tables_hold_the_whole_matrix(method):
    for options in itertools.product([method], [False, True], [False, True], [-0.5, -0.75]):
        for old, new in itertools.permutations([1, 2, 3, 4, 12, 31], 2):
            along, matrix = Axis(old, new, Filter(*options)), oracle.matrix(old, new, *options)
            for tile in 1, 4:
                assert abs(dense(along, tile) - matrix).max() < 1e-7
                assert abs(dense(along.transpose(), tile) - matrix.T).max() < 1e-7


@pytest.mark.parametrize("options", [("cubic", False, True, -0.5), ("cubic", True, False, -0.75)])
def test_a_table_that_the_program_computes(options, monkeypatch):
    along = Axis(31, 12, Filter(*options)).transpose()
    expected = dense(along, 4)
    monkeypatch.setattr(axis, "_LARGEST_CONSTANT", 0)
    monkeypatch.setattr(Axis, "table", jax.jit(Axis.table, static_argnums=(0, 1, 2)))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = dense(along, 4)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_array_equal(actual == 0, expected == 0)


@pytest.mark.cpu
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("method", ["nearest", "bilinear", jax.image.ResizeMethod.CUBIC])
def test_it_is_jaxs(method, antialias):
    x, dy = normal((2, 50, 5, 3)), normal((2, 3, 12, 3), seed=1)
    ours = partial(jco.resize, size=(3, 12), method=method, antialias=antialias)
    theirs = partial(jax.image.resize, shape=dy.shape, method=method, antialias=antialias)
    assert_close(step(ours, x, dy), step(theirs, x, dy), 2e-5)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("size", "ours", "theirs"),
    [
        ((17, 4), dict(method="nearest_floor"), dict(mode="nearest")),
        ((17, 4, 3), dict(method="nearest"), dict(mode="nearest-exact")),
        ((4,), dict(antialias=False), dict(mode="linear")),
        ((17, 4, 1), dict(antialias=False), dict(mode="trilinear", align_corners=True)),
        ((17, 4), dict(method="cubic", **PYTORCHS), dict(mode="bicubic")),
        ((17, 4), dict(method="cubic", **PYTORCHS), dict(mode="bicubic", align_corners=True)),
        ((17, 4), {}, dict(mode="bilinear", antialias=True)),
        ((17, 4), dict(method="cubic"), dict(mode="bicubic", antialias=True)),
    ],
)
def test_it_is_pytorchs(size, ours, theirs, torch):
    x, dy = normal((2, 3, *(7, 9, 5)[: len(size)])), normal((2, 3, *size), seed=1)
    tensor = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.interpolate(tensor, size, **theirs)
    expected = y.detach(), *torch.autograd.grad(y, tensor, torch.from_numpy(dy))
    options = dict(align_corners="align_corners" in theirs, channels_first=True, **ours)
    actual = step(partial(jco.resize, size=size, **options), x, dy)
    assert_close(actual, [a.numpy() for a in expected], 2e-5)


@pytest.mark.parametrize(
    ("shape", "size", "dtype", "options"),
    [
        ((2, 5, 9, 3), (11, 4), "float32", dict(method="cubic", **PYTORCHS)),
        ((1, 3, 4, 5, 8), (5, 9, 2), "bfloat16", dict(align_corners=True)),
        ((1, 60, 50, 2), (3, 2), "float32", {}),
        on_gpu((3, 37, 41, 150), (148, 164), "float32", {}),
        on_gpu((9, 515, 260, 3), (129, 64), "float32", {}),
        on_gpu((9, 101, 99, 3), (203, 230), "float16", dict(method="cubic")),
        on_gpu((5, 33, 31, 256), (66, 62), "bfloat16", {}),
        on_gpu((5, 33, 31, 320), (99, 47), "bfloat16", dict(method="nearest")),
        on_gpu((5, 99, 47, 20), (33, 31), "float16", dict(method="nearest_floor")),
        on_gpu((2, 17, 18, 19, 64), (34, 37, 38), "bfloat16", {}),
        on_gpu((2, 40, 41, 42, 5), (17, 41, 19), "float32", dict(method="cubic")),
        on_gpu((2, 40, 41, 42, 1), (17, 21, 19), "float64", dict(method="cubic")),
        on_gpu((64, 200, 130, 1), (333, 130), "float64", dict(align_corners=True)),
        on_gpu((64, 130, 200, 1), (130, 77), "float32", dict(antialias=False)),
        on_gpu((8, 999, 80), (2500,), "float32", dict(method="cubic", align_corners=True)),
        on_gpu((4, 1, 1, 512), (60, 60), "float32", dict(align_corners=True)),
        on_gpu((4, 300, 200, 7), (1, 1), "float32", {}),
    ],
    indirect=["dtype"],
)
@pytest.mark.every_case
def test_both_passes_on_our_kernel(shape, size, dtype, options, native):
    check(shape, size, dtype, **options)


@pytest.mark.parametrize("tile", [2, 8])
def test_a_tile_that_overhangs_the_image(tile, native, monkeypatch):
    """Only large arrays get tiles of their own accord."""
    monkeypatch.setattr("jax_cudnn_ops.ops.resize.native._tile", lambda *_: tile)
    check((2, 5, 3, 4), (11 + tile, 4), method="cubic")


def test_64_bit_indices(native, monkeypatch):
    monkeypatch.setattr("jax_cudnn_ops.runtime.kernels._NARROW_INDICES", 0)
    shape, size = (3, 2, 5, 3, 2), (3, 4, 7)  # No other test has them, so no trace is cached.
    assert "Index = long long" in lower_for_cuda(partial(jco.resize, size=size), normal(shape))
    check(shape, size)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("method", "old", "new"), [("cubic", 6, 18), ("linear", 18, 6), ("nearest", 6, 15)]
)
@without_cudnn
def test_a_nan_reaches_only_what_weighs_it(method, old, new, implementation):
    """A ratio of three puts centres on one another, where the neighbours' weights are zero."""
    is_weighed = abs(oracle.matrix(old, new, method)) > 1e-9
    x, dy = (np.where(np.eye(n)[..., None], np.nan, 1).astype("f") for n in (old, new))
    f = partial(jco.resize, size=(new,), method=method)
    y, dx = jax.jit(lambda: (f(x), *jax.vjp(f, np.ones((new, old, 1), "f"))[1](dy)))()
    np.testing.assert_array_equal(np.isnan(y[..., 0]), is_weighed.T)
    np.testing.assert_array_equal(np.isnan(dx[..., 0]), is_weighed)


@pytest.mark.parametrize("implementation", [REFERENCE, on_gpu("native")], indirect=True)
def test_places_are_exact_on_a_long_axis(implementation):
    """In float32 they would be off by a tenth of a pixel."""
    old, new = 1_000_003, 1_300_021
    x, places = np.arange(old) % 2.0, (np.arange(new) + 0.5) * old / new - 0.5
    y = jax.jit(partial(jco.resize, size=(new,)))(x[:, None].astype("f"))
    np.testing.assert_allclose(y[:, 0], np.interp(places, np.arange(old), x), atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [1, 40])
def test_both_passes_on_a_long_axis(channels, native):
    f = partial(jco.resize, size=(48_000,), method="cubic")
    check_against_the_reference(f, [normal((2, 44_101, channels))])


def test_places_are_exact_at_the_largest_size():
    old, new = axis.LONGEST, 70_001
    along = Axis(old, new, Filter("nearest", False, False, -0.5))
    starts = jax.jit(lambda: along.table(np.dtype(np.float32)).starts)()
    np.testing.assert_array_equal(starts, (2 * np.arange(new) + 1) * old // (2 * new))


@pytest.mark.parametrize(("old", "new"), [(axis.LONGEST, 1), (2, axis.LONGEST)])
def test_the_largest_ratios_can_be_lowered(old, new):
    gradient = jax.value_and_grad(lambda x: jco.resize(x, (new,), "cubic").sum())
    assert "stablehlo" in lower_for_cuda(gradient, jax.ShapeDtypeStruct((old, 1), "f"))


def test_the_program_does_not_grow_with_an_axis():
    gradient = jax.grad(lambda x: jco.resize(x, (3 * len(x) + 1,)).sum())
    assert len(lower_for_cuda(gradient, jax.ShapeDtypeStruct((10**8, 1), "f"))) < 400_000


def test_the_references_gradient_gathers():
    f = partial(jco.resize, size=(7, 3), implementation="xla")
    text = lower_for_cuda(jax.grad(lambda x: f(x).sum()), normal((2, 4, 5, 3)))
    assert "gather" in text
    assert "scatter" not in text


def test_our_kernel_is_deterministic_and_takes_all_axes_at_once():
    f = partial(value_and_pullback, partial(jco.resize, size=(4, 6, 8), implementation="native"))
    with jco.options(deterministic=True):
        text = lower_for_cuda(f, [normal((1, 2, 3, 4, 8))], normal((1, 4, 6, 8, 8)))
    assert [launch["name"] for launch in launches(text)] == ["resize"] * 2


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("shape", "size", "method", "alone", "between_neighbours"),
    [
        ((16, 64, 64, 64), (128, 128), "linear", [128], []),
        ((16, 128, 128, 64), (64, 64), "linear", [128], []),
        ((64, 128, 128, 3), (256, 256), "cubic", [128, 256], [128, 256]),
        ((1024, 64, 64, 1), (128, 128), "linear", [64, 128], [64, 128]),
        ((16, 128, 128, 64), (120, 120), "linear", [], []),
        ((16, 128, 128, 64), (64, 64), "nearest", [], []),
        ((16, 128, 128, 64), (32, 128), "linear", [], []),
        ((16, 512, 512, 4), (2, 2), "cubic", [], []),
    ],
)
def test_the_passes_for_which_auto_takes_the_kernel(shape, size, method, alone, between_neighbours):
    """Each is named by its operand's width."""
    f, x = partial(jco.resize, size=size, method=method), jax.ShapeDtypeStruct(shape, "f")

    def widths(f):
        text = training_step(f, x)
        return [int(re.search(r"X = Axis<(\d+)", each["source"])[1]) for each in launches(text)]

    assert widths(f) == alone
    assert widths(lambda x: 2 * f(2 * x)) == between_neighbours


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32"])
def test_nearest_keeps_labels_and_the_others_give_floats(dtype):
    x = np.array([[0], [2**31 - 1]]).astype(dtype)
    np.testing.assert_array_equal(jco.resize(x, (4,), "nearest"), x.repeat(2, 0), strict=True)
    assert_close(jco.resize(x, (3,)), wide(x[1]) * [[0], [0.5], [1]])


def test_complex_numbers():
    x = normal((2, 5, 3)) + 1j * normal((2, 5, 3), seed=1)
    ours, theirs = (
        partial(jco.resize, size=8),
        partial(jax.image.resize, shape=(2, 8, 3), method="linear"),
    )
    for a, b in zip(*(step(f, x, theirs(x)) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@without_cudnn
def test_batch_axes_and_sizes_that_leave_nothing_to_do(implementation):
    x = normal((2, 3, 4, 5, 2))
    expected = oracle.resize(x.reshape(6, 4, 5, 2), (4, 7)).reshape(2, 3, 4, 7, 2)
    assert_close(jco.resize(x, np.array([4, 7])), expected)
    np.testing.assert_array_equal(jco.resize(x, (4, 5), "cubic"), x)
    assert jco.resize(x[:0], 6).shape == (0, 6, 6, 6, 2)
    y, dx = step(partial(jco.resize, size=(0, 3)), x, np.ones((2, 3, 0, 3, 2)))
    assert_close([y, dx], [np.ones((2, 3, 0, 3, 2)), 0 * x])


@pytest.mark.cpu
@pytest.mark.parametrize(
    "options", [dict(method="cubic", align_corners=True), dict(method="nearest")]
)
def test_symbolic_sizes(options):
    def f(x):
        return jco.resize(x, (2 * x.shape[1], 3), **options)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, h, w, 2"), "float32")
    exported = jax.export.export(jax.jit(f))(spec)
    x = normal((2, 3, 8, 2))
    assert_close(exported.call(x), oracle.resize(x, (6, 3), **options))


X = np.ones((2, 4, 6, 3), np.float32)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "1 to 3 spatial axes", lambda: jco.resize(X, (2, 8, 8, 3))),
        (ValueError, "1 to 3 spatial axes", lambda: jco.resize(X, ())),
        (ValueError, "also has channels", lambda: jco.resize(X[0, ..., 0], (8, 8))),
        (ValueError, "at least 0", lambda: jco.resize(X, (8, -1))),
        (TypeError, "static integer", lambda: jco.resize(X, (8.0, 8.0))),
        (ValueError, "under 2^29", lambda: jco.resize(X, (2**29, 1))),
        (ValueError, "2^38 elements", lambda: jco.resize(X, (10**6, 10**6))),
        (ValueError, "a pixel along each axis", lambda: jco.resize(X[:, :0], (8, 8))),
        (ValueError, "got 'lanczos3'", lambda: jco.resize(X, (8, 8), "lanczos3")),
        (ValueError, "cubic_coef must lie", lambda: jco.resize(X, (8, 8), cubic_coef=0.75)),
        (ValueError, "cubic_coef must lie", lambda: jco.resize(X, (8, 8), cubic_coef=np.nan)),
        (TypeError, "static bool", lambda: jco.resize(X, (8, 8), antialias="no")),
    ],
)
def test_bad_arguments(error, words, call):
    with pytest.raises(error, match=f"^resize: .*{re.escape(words)}"):
        jax.eval_shape(call)

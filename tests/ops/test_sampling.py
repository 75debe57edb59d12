"""The spatial transformer against PyTorch, at the image's edges, and at cuDNN's limits."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from support import oracles
from support.emulated_layers import ROUTINES
from support.harness import (
    assert_close,
    both_passes,
    check_against_the_reference,
    kernels,
    lower_for_cuda,
    normal,
    on_both_backends,
    on_gpu,
    value_and_pullback,
    with_native,
    without_cudnn,
)

import jax_cudnn_ops as jco

SQUARE = np.array([[1, 2], [3, 4]], "f")[None, :, :, None]


def points(*pairs):
    return np.array([[pairs]], "f")


@with_native
def test_corners(implementation):
    def corners(x):
        return [jco.grid_sample(x, points((-1, -1)), align_corners=flag) for flag in (True, False)]

    assert [y.item() for y in jax.jit(corners)(SQUARE)] == [1, 0.25]


@pytest.mark.parametrize("size", [8, on_gpu(256)])
@with_native
def test_a_pixels_centre_takes_the_slope_after_it(size, implementation):
    """As in PyTorch. A spatial transformer starts there."""
    x, grid = normal((1, 1, size, 1)), jco.affine_grid(np.eye(2, 3)[None], (1, size))
    grid = np.round(np.asarray(grid) * size) / size  # Exactly the centres.
    _, (_, dgrid) = both_passes(jco.grid_sample, [x, grid], np.ones(x.shape))
    assert_close(dgrid[0, 0, :, 0], np.diff(x.ravel(), append=0) * size / 2, 2e-4)


@with_native
def test_over_1024_channels(implementation):
    x = normal((1, 2, 2, 1025))
    y, (dx, dgrid) = both_passes(jco.grid_sample, [x, points((0, 0))], np.ones((1, 1, 1, 1025)))
    assert_close([y, dx], [x.mean((1, 2), keepdims=True), np.full(x.shape, 0.25)])
    assert_close(dgrid.ravel(), [np.diff(x, axis=axis).sum() / 2 for axis in (2, 1)], 1e-4)


@with_native
def test_wild_points(implementation):
    grid = points((1e30, 0), (0, -3e9), (np.nan, 0), (0, np.inf), (0, 0))
    y, (_, dgrid) = both_passes(jco.grid_sample, [SQUARE, grid], np.ones((1, 1, 5, 1)))
    assert_close(y.ravel(), [0, 0, np.nan, np.nan, 2.5])
    assert_close(dgrid[0, 0, np.array([0, 1, 4])], [[0, 0], [0, 0], [1, 2]])


@pytest.mark.costly
@without_cudnn
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_point_that_is_not_finite_spoils_no_pixel(mode, padding_mode, implementation):
    f = partial(jco.grid_sample, mode=mode, padding_mode=padding_mode)
    grid = points((np.nan, 0), (np.inf, -np.inf), (3e38, -3e38), (0.2, 0.1))
    y, (dx, _) = both_passes(f, [SQUARE, grid], np.ones((1, 1, 4, 1)))
    expected = {"zeros": [np.nan, np.nan, 0], "border": [np.nan, 2, 2], "reflection": [np.nan] * 2}
    assert_close(y.ravel()[: len(expected[padding_mode])], np.array(expected[padding_mode]))
    assert_close((dx * SQUARE).sum(), np.nansum(y))  # It is linear in the image.


@pytest.mark.cpu
def test_auto_shows_cudnn_only_finite_points(attach, emulated, monkeypatch):
    def spoilt(run, x, grid, *rest, **parameters):
        return [y + 0 * grid.sum() for y in run(x, grid, *rest, **parameters)]

    monkeypatch.setitem(ROUTINES, "sampler", partial(spoilt, ROUTINES["sampler"]))
    attach(lambda program: "no room" if '"entry":"sample_' in program else None)
    step = partial(value_and_pullback, jco.grid_sample)
    arguments = [SQUARE, points((np.nan, 0), (0, np.inf), (3e38, 0), (0, 0))], np.ones((1, 1, 4, 1))
    assert jco.explain(step, *arguments)[0].implementation == "cudnn"
    y, (dx, _) = jax.jit(step)(*arguments)
    assert_close([y.ravel(), dx.ravel()], [[np.nan, np.nan, 0, 2.5], [0.25] * 4])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("size", [on_gpu((512, 512)), (1, 5000)])
def test_an_identity_warp_with_a_16_bit_theta(size, dtype, implementation):
    x = np.random.default_rng(0).random((1, *size, 1)).astype(dtype)
    grid = jco.affine_grid(np.eye(2, 3, dtype=dtype)[None], size)
    y = jax.jit(jco.grid_sample)(x, grid)
    assert grid.dtype == y.dtype == np.float32
    np.testing.assert_allclose(y, x.astype("f"), atol=4e-7 * max(size))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(1, 3), (2, 1)])
@pytest.mark.costly
@on_both_backends
def test_axes_of_one_pixel(size, align_corners, implementation):
    def f(x, theta):
        grid = jco.affine_grid(theta, size, align_corners)
        return jco.grid_sample(x, grid, align_corners=align_corners)

    check_against_the_reference(f, [normal((2, *size, 2)), normal((2, 2, 3)) / 2])


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_every_mode_is_pytorchs(mode, padding_mode, align_corners, torch):
    functional, options = torch.nn.functional, (mode, padding_mode, align_corners)

    def ours(x, theta, size):
        grid = jco.affine_grid(theta, size, align_corners)
        return jco.grid_sample(x, grid, *options, channels_first=True)

    for size in [(4, 5), (1, 3)]:
        x, theta, dy = (
            normal((3, 2, *size)),
            normal((3, 2, 3), seed=1),
            normal((3, 2, *size), seed=2),
        )
        tensors = [torch.tensor(a, requires_grad=True) for a in (x, theta)]
        grid = functional.affine_grid(tensors[1], x.shape, align_corners)
        y = functional.grid_sample(tensors[0], grid, *options)
        expected = [y.detach(), *torch.autograd.grad(y, tensors, torch.from_numpy(dy))]
        actual = both_passes(partial(ours, size=size), [x, theta], dy)
        assert_close(jax.tree.leaves(actual), [a.numpy() for a in expected], 1e-4)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_every_mode_on_our_kernel(mode, padding_mode, align_corners, native):
    f = partial(jco.grid_sample, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    x = normal((2, 1 if align_corners and mode == "bicubic" else 4, 5, 3))
    grid = 2 * normal((2, 5, 7, 2), seed=1)
    check_against_the_reference(f, [x, grid], 4e-5)
    grid[0, 0, :4] = [(np.nan, 0), (0.1, np.inf), (-np.inf, 0.1), (0.1, np.nan)]
    assert_close(f(x, grid), jax.jit(partial(f, implementation="xla"))(x, grid), 4e-5)


@pytest.mark.parametrize(
    ("channels", "dtypes"),
    [
        on_gpu(1, ("float32", "float32")),
        (6, ("bfloat16", "bfloat16")),
        on_gpu(24, ("float16", "float16")),
        on_gpu(64, ("bfloat16", "float32")),
        (132, ("float32", "bfloat16")),
    ],
)
def test_channels_and_dtypes_on_our_kernel(channels, dtypes, native):
    inputs = [normal((2, 5, 6, channels), dtypes[0]), normal((2, 3, 7, 2), dtypes[1], seed=1) / 2]
    check_against_the_reference(
        jco.grid_sample, [a.astype(t) for a, t in zip(inputs, dtypes, strict=True)]
    )


@pytest.mark.parametrize("index", [0, 1])
def test_one_gradient_alone(index, native):
    inputs = normal((2, 5, 6, 4)), normal((2, 3, 7, 2), seed=1) / 2

    def gradient(implementation):
        f = partial(jco.grid_sample, implementation=implementation)
        return jax.jit(jax.grad(lambda *inputs: (f(*inputs) ** 2).sum(), index))(*inputs)

    assert_close(gradient("native"), gradient("xla"))


def test_deterministic_keeps_the_images_gradient_off_atomics():
    def step(x):
        return value_and_pullback(jco.grid_sample, [x, points((0, 0))], np.ones((1, 1, 1, 1)))

    with jco.options(deterministic=True):
        assert kernels(lambda x: jco.grid_sample(x, points((0, 0))), SQUARE) == ["sample_forward"]
        assert kernels(step, SQUARE) == []  # Both passes take one backend.
        of_grid = jax.grad(lambda grid: jco.grid_sample(SQUARE, grid).sum())
        assert kernels(of_grid, points((0, 0))) == ["sample_forward", "sample_backward"]
        for name in ("cudnn", "native"):
            with (
                jco.options(implementation=name),
                pytest.raises(jco.UnsupportedError, match="determ"),
            ):
                lower_for_cuda(step, SQUARE)


@pytest.mark.parametrize(
    ("batch", "size"), [(65_536, (1, 2)), on_gpu(1, (70_000, 2)), on_gpu(1, (2, 70_000))]
)
def test_long_axes(batch, size, cudnn):
    check_against_the_reference(partial(jco.affine_grid, size=size), [normal((batch, 2, 3))], 2e-3)
    inputs = [normal((batch, 2, 2, 1)), normal((batch, *size, 2))]
    check_against_the_reference(partial(jco.grid_sample, align_corners=True), inputs, 2e-3)


def test_small_and_large_grids_agree():
    f, batch = partial(jco.affine_grid, size=(40, 50), implementation="xla"), 300
    theta, dy = normal((batch, 2, 3)), normal((batch, 40, 50, 2))
    step = jax.jit(partial(value_and_pullback, f))
    y, (gradient,) = step([theta], dy)
    assert_close(step([theta[:2]], dy[:2]), [y[:2], [gradient[:2]]])
    small, large = (lower_for_cuda(step, [theta[:n]], dy[:n]) for n in (2, batch))
    assert small.count("stablehlo.reduce") < large.count("stablehlo.reduce")


MODES = list(
    itertools.product(["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"])
)
CUBE = np.arange(1, 9, dtype="f").reshape(1, 2, 2, 2, 1)


@pytest.mark.parametrize(("size", "align_corners"), [((2, 3, 4), True), ((60, 70, 80), False)])
def test_the_grid_of_a_volume(size, align_corners):
    theta, dy = normal((2, 3, 4)), normal((2, *size, 3))
    f = partial(jco.affine_grid, size=size, align_corners=align_corners)
    y, (gradient,) = both_passes(f, [theta], dy)
    basis = oracles.affine_grid(np.eye(4)[None], size, align_corners)[0]
    assert_close(y, oracles.affine_grid(theta, size, align_corners))
    assert_close(gradient, np.tensordot(dy, basis, [(1, 2, 3), (0, 1, 2)]), 1e-4)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("mode", "padding_mode", "align_corners"),
    [(*modes, number % 2 == 0) for number, modes in enumerate(MODES[:6])],
)
def test_volumes_are_pytorchs(mode, padding_mode, align_corners, torch):
    functional, options = torch.nn.functional, (mode, padding_mode, align_corners)

    def ours(x, theta):
        grid = jco.affine_grid(theta, (5, 2, 3), align_corners)
        return jco.grid_sample(x, grid, *options, channels_first=True)

    inputs, dy = [normal((3, 2, 3, 4, 5)), normal((3, 3, 4), seed=1) / 2], normal((3, 2, 5, 2, 3))
    tensors = [torch.tensor(a, requires_grad=True) for a in inputs]
    grid = functional.affine_grid(tensors[1], dy.shape, align_corners)
    y = functional.grid_sample(tensors[0], grid, *options)
    expected = [y.detach(), *torch.autograd.grad(y, tensors, torch.from_numpy(dy))]
    actual = both_passes(ours, inputs, dy)
    assert_close(jax.tree.leaves(actual), [a.numpy() for a in expected], 1e-4)


@pytest.mark.cpu
def test_a_cubic_sample_of_a_volume_is_one_of_its_slices_samples():
    """PyTorch has no such mode for volumes."""
    x, point = normal((1, 4, 5, 6, 1)), np.float32([0.3, -0.8, 0.45])
    f = jax.jit(partial(jco.grid_sample, mode="bicubic", padding_mode="border"))
    line = f(x[0], np.tile(point[:2], (4, 1, 1, 1))).reshape(1, 1, 4, 1)
    assert_close(f(x, point.reshape(1, 1, 1, 1, 3))[0], f(line, points((point[2], 0))))


@pytest.mark.parametrize(
    ("mode", "padding_mode", "shape", "dtype"),
    [
        ("bilinear", "reflection", (2, 8, 3, 4, 5), "float32"),
        *(
            on_gpu(*modes, *case)
            for modes, case in zip(
                MODES,
                itertools.cycle(
                    [
                        ((2, 13, 14, 15, 1), "float32"),
                        ((2, 5, 1, 7, 16), "float32"),
                        ((3, 5, 6, 7, 3), "float32"),
                        ((2, 5, 6, 7, 40), "bfloat16"),
                    ]
                ),
            )
        ),
    ],
)
def test_volumes_on_our_kernel(mode, padding_mode, shape, dtype, native):
    options = dict(align_corners=padding_mode == "border", channels_first=shape[1] == 8)
    f = partial(jco.grid_sample, mode=mode, padding_mode=padding_mode, **options)
    inputs = [normal(shape, dtype), normal((shape[0], 3, 5, 7, 3), dtype, seed=1)]
    check_against_the_reference(f, inputs, 4e-5 if dtype == "float32" else None)


@without_cudnn
def test_wild_points_in_a_volume(implementation):
    grid = points((0, 0, 3e38), (0, 0, -3e9), (0, 0, np.nan), (0, np.inf, 0), (0, 0, 0))[None]
    y, (dx, dgrid) = both_passes(jco.grid_sample, [CUBE, grid], np.ones((1, 1, 1, 5, 1)))
    assert_close([y.ravel(), dx.ravel()], [[0, 0, np.nan, np.nan, 4.5], [0.125] * 8])
    assert_close(dgrid[0, 0, 0, np.array([0, 1, 4])], [[0, 0, 0], [0, 0, 0], [1, 2, 4]])


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, r"be \(D, H, W\)", lambda: jco.affine_grid(np.eye(3, 4)[None], (2, 2))),
        (ValueError, r"be \(H, W\)", lambda: jco.affine_grid(np.eye(2, 3)[None], (2, 2, 2))),
        (ValueError, r"or \(N, 3, 4\)", lambda: jco.affine_grid(np.eye(4)[None], (2, 2, 2))),
        (ValueError, r"D_out, H_out, W_out, 3\)", lambda: jco.grid_sample(CUBE, points((0, 0, 0)))),
        (ValueError, "one pixel", lambda: jco.grid_sample(CUBE[:, :0], CUBE.repeat(3, 4))),
        (
            jco.UnsupportedError,
            "no volumes",
            lambda: jco.grid_sample(CUBE, CUBE.repeat(3, 4), implementation="cudnn"),
        ),
        (
            jco.UnsupportedError,
            "no volumes",
            lambda: jco.affine_grid(np.eye(3, 4)[None], (2, 2, 2), implementation="cudnn"),
        ),
    ],
)
def test_bad_volumes(error, words, call):
    with pytest.raises(error, match=words):
        jax.eval_shape(call)

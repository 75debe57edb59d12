"""Dilation, `ceil_mode` and adaptive windows against PyTorch, and the kernels' tiles."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.test_pullbacks import check_moved
from support import oracles
from support.harness import (
    assert_close,
    both_passes,
    check_against_the_reference,
    lower_for_cuda,
    normal,
    on_gpu,
    targets,
    wide,
    with_native,
    without_cudnn,
)

import jax_cudnn_ops as jco
from jax_cudnn_ops.ops.pooling import tiles
from jax_cudnn_ops.ops.pooling.geometry import Bins

inf, nan = np.inf, np.nan
ADAPTIVE = {"max": jco.adaptive_max_pool, "avg": jco.adaptive_avg_pool}


def check_against_pytorch(torch, ours, theirs, shape):
    """With the channels first, and many ties."""
    x = np.round(normal(shape) * 3)
    leaf = torch.tensor(x, requires_grad=True)
    y = theirs(leaf)
    dy = normal(y.shape, seed=1)
    y.backward(torch.tensor(dy))
    found, (dx,) = both_passes(partial(ours, channels_first=True), [x], dy)
    assert_close([found, dx], [y.detach().numpy(), leaf.grad.numpy()])


@with_native
@pytest.mark.parametrize("kind", ["max", "avg", "excluding"])
@pytest.mark.parametrize(
    ("sizes", "window", "strides", "padding"),
    [
        ((6, 5), (3, 2), (2, 2), (1, 1)),  # The second axis would gain a window in its padding.
        on_gpu((2,), (3,), (2,), (0,)),  # Its only window overhangs.
        on_gpu((7, 8, 9), (2, 3, 2), (2, 3, 4), (0, 1, 1)),
    ],
)
def test_ceil_mode_is_pytorchs(kind, sizes, window, strides, padding, torch, implementation):
    name = "max_pool" if kind == "max" else "avg_pool"
    options = dict(ceil_mode=True) | (dict(count_include_pad=False) if kind == "excluding" else {})
    theirs = getattr(torch.nn.functional, f"{name}{len(sizes)}d")
    check_against_pytorch(
        torch,
        lambda x, **layout: getattr(jco, name)(x, window, strides, padding, **options, **layout),
        lambda x: theirs(x, window, strides, padding, **options),
        (2, 3, *sizes),
    )


@with_native
def test_an_overhang_never_counts(implementation):
    x = np.float32([2, 4, 6, 8])[:, None]
    pool = partial(jco.avg_pool, x, (3,), 2, 1, ceil_mode=True)
    assert_close([pool()[:, 0], pool(False)[:, 0]], [[2, 6, 4], [3, 6, 8]])
    assert jco.max_pool(x, (1,), 2, ceil_mode=True).shape == (2, 1)


@without_cudnn
@pytest.mark.parametrize(
    ("sizes", "window", "strides", "dilation"),
    [((9, 8), (3, 2), (2, 1), (2, 3)), on_gpu((7, 8, 9), (2, 2, 3), (3, 2, 2), (2, 1, 3))],
)
def test_a_dilated_maximum_is_pytorchs(sizes, window, strides, dilation, torch, implementation):
    options = dict(padding=1, dilation=dilation, ceil_mode=True)
    theirs = getattr(torch.nn.functional, f"max_pool{len(sizes)}d")
    ours = partial(jco.max_pool, window_shape=window, strides=strides, **options)
    check_against_pytorch(
        torch, ours, lambda x: theirs(x, window, strides, **options), (2, 3, *sizes)
    )


@without_cudnn
def test_a_dilated_mean_counts_the_taps_inside(implementation):
    x, geometry = normal((2, 9, 7, 4)), ((3, 2), (2, 3), [(3, 4), (1, 2)])

    def f(x):
        return jco.avg_pool(x, *geometry, False, dilation=(2, 3))

    assert_close(jax.jit(f)(x), np.nanmean(oracles.windows(wide(x), *geometry, (2, 3), nan), -1))
    check_against_the_reference(f, [x])


@without_cudnn
@pytest.mark.parametrize("kind", ADAPTIVE)
@pytest.mark.parametrize(
    ("sizes", "size"),
    [
        ((5, 6, 3), (3, 2, 7)),
        on_gpu((100,), 7),
        on_gpu((13, 11), (None, 4)),
        on_gpu((41, 37), (2, 1)),
        on_gpu((1, 2), (9, 40)),
    ],
)
def test_adaptive_pools_are_pytorchs(kind, sizes, size, torch, implementation):
    theirs = getattr(torch.nn.functional, f"adaptive_{kind}_pool{len(sizes)}d")
    ours = partial(ADAPTIVE[kind], size=size)
    check_against_pytorch(torch, ours, lambda x: theirs(x, size), (2, 3, *sizes))


@without_cudnn
def test_adaptive_windows_overlap_and_keep_nan_to_themselves(implementation):
    x = np.float32([[1, 2, 3, 4, 5], [nan, 2, 3, 4, inf], [-inf, -inf, -inf, nan, nan]]).T
    means = jax.jit(partial(jco.adaptive_avg_pool, size=3))(x)
    assert_close(means.T[:2], [[1.5, 3, 4.5], [nan, 3, inf]])
    y, (dx,) = both_passes(partial(jco.adaptive_max_pool, size=[3]), [x], np.ones((3, 3)))
    assert_close(y.T, [[2, 4, 5], [nan, 4, inf], [-inf, nan, nan]])
    assert dx.T.tolist() == [[0, 1, 0, 1, 1], [1, 0, 0, 1, 1], [1, 0, 0, 2, 0]]
    for op in ADAPTIVE.values():
        _, (dx,) = both_passes(partial(op, size=0), [x], np.ones((0, 3)))
        assert not dx.any()


@pytest.mark.parametrize(
    "f",
    [
        partial(jco.adaptive_max_pool, size=(4, 3)),
        partial(jco.max_pool, window_shape=(2, 3), strides=2, padding=3, dilation=(3, 2)),
    ],
    ids=["adaptive", "dilated"],
)
def test_the_reference_saves_the_taps_that_our_kernel_reads(f):
    check_moved(f, [np.round(normal((2, 7, 8, 4)))], 1e-5)


@pytest.mark.parametrize("op", ADAPTIVE.values())
def test_cudnn_takes_windows_of_one_size_and_no_dilation(op, cudnn):
    x = normal((2, 6, 4, 3))
    assert len(targets(lower_for_cuda(partial(op, size=(2, 1)), x))) == 1
    check_against_the_reference(partial(op, size=(2, 1)), [x])
    with pytest.raises(jco.UnsupportedError, match="size must divide"):
        op(x, (4, 1))
    with pytest.raises(jco.UnsupportedError, match="no dilation"):
        jco.max_pool(x, (2, 2), dilation=2)


@pytest.mark.parametrize(("size", "bins"), [(2**31 - 1, 1000), (70_001, 99_991)])
def test_the_edges_of_bins_do_not_overflow(size, bins):
    starts, stops = jax.jit(partial(Bins((size,), (bins,)).bounds, 0))()
    edges = np.arange(bins + 1) * size
    np.testing.assert_array_equal([starts, stops], [edges[:-1] // bins, -(-edges[1:] // bins)])


@pytest.mark.gpu
@pytest.mark.parametrize("op", ADAPTIVE.values())
def test_a_long_signal_in_many_bins(op, native):
    check_against_the_reference(partial(op, size=99_991), [normal((1, 300_007, 2))])


@pytest.mark.cpu
@pytest.mark.parametrize("op", ADAPTIVE.values())
def test_an_adaptive_program_does_not_grow(op):
    def length(n):
        f = jax.grad(lambda x: op(x, (n // 3, n // 7), implementation="xla").sum())
        return len(lower_for_cuda(f, jax.ShapeDtypeStruct((1, n, n, 1), "float32")))

    assert length(10_000) < 1.2 * length(100)


@pytest.mark.cpu
def test_symbolic_spatial_sizes():
    def f(x):
        pools = (jco.max_pool, jco.avg_pool)
        sliding = [op(x, (3,), 2, 1, dilation=2, ceil_mode=True) for op in pools]
        return sliding + [op(x, 3) for op in ADAPTIVE.values()]

    shape = jax.export.symbolic_shape("2, n, 3", constraints=["n >= 5"])
    exported = jax.export.export(jax.jit(f))(jax.ShapeDtypeStruct(shape, "float32"))
    for x in (normal((2, 8, 3)), normal((2, 9, 3))):
        assert_close(exported.call(x), jax.jit(f)(x))


@pytest.mark.cpu
def test_adaptive_pools_of_integers():
    x = np.int8([-3, -7, -5])[:, None]
    assert jco.adaptive_max_pool(x, 2).tolist() == [[-3], [-5]]
    assert jco.adaptive_max_pool(x < -6, 2).tolist() == [[True], [True]]
    assert jco.adaptive_avg_pool(x, np.array([2])).tolist() == [[-5], [-6]]


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("shape", "size", "error", "message"),
    [
        ((2, 4, 3), (), ValueError, "1 to 3 spatial axes"),
        ((2,) * 6, 1, ValueError, "1 to 3 spatial axes"),
        ((4, 3), (2, 2), ValueError, "2 spatial axes and channels"),
        ((2, 4, 3), -1, ValueError, "at least 0"),
        ((2, 4, 3), 2.5, TypeError, "static integer"),
        ((2, 0, 3), 1, ValueError, "from 1 to"),
        ((2, 4, 4, 3), 10**6, ValueError, "Check size"),
    ],
)
def test_a_wrong_size_is_an_error(shape, size, error, message):
    with pytest.raises(error, match=f"adaptive_avg_pool: .*{message}"):
        jco.adaptive_avg_pool(jnp.ones(shape), size)


@pytest.mark.parametrize("op", [jco.max_pool, jco.avg_pool])
@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding", "dtype"),
    [
        ((1, 13, 11, 8), (5, 5), 1, 2, "bfloat16"),
        on_gpu((2, 21, 19, 6), (5, 5), 2, [(3, 2), (1, 4)], "float16"),
        on_gpu((2, 19, 7, 132), (2, 2), 1, "SAME", "float32"),
        on_gpu((2, 5, 18, 9, 1), (3, 3, 3), (2, 1, 2), 1, "bfloat16"),
        on_gpu((3, 50, 16), (7,), 3, 3, "float16"),
    ],
)
def test_every_tile_at_ties_and_special_values(
    op, shape, window, strides, padding, dtype, native, monkeypatch
):
    x = np.round(normal(shape) * 2)
    x[0, :3], x[0, -1, ..., 0], x.flat[x.size // 2 :: 97] = -inf, inf, nan
    x = x.astype(dtype)
    candidates, counts = tiles.candidates, [2]

    def only(number, *arguments, **options):
        found = candidates(*arguments, **options)
        counts.append(len(found))
        return [found[number % len(found)]]

    for number in itertools.takewhile(lambda n: n < max(counts), itertools.count()):
        monkeypatch.setattr(tiles, "candidates", partial(only, number))
        jax.clear_caches()
        check_against_the_reference(lambda x: op(x, window, strides, padding), [x])
    jax.clear_caches()
    assert min(counts[1:]) > 1, "each pass has a choice of tiles"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "dtype"),
    list(enumerate(np.repeat(["float32", "bfloat16", "float16", "float64"], 6).tolist())),
    indirect=["dtype"],
)
def test_any_geometry_on_our_kernels(seed, dtype, native):
    rng = np.random.default_rng([seed, dtype.itemsize])
    rank = seed % 3 + 1
    window, strides, dilation = (
        rng.choice(n, rank) for n in ([1, 2, 3, 5], [1, 1, 2, 3, 9], [1, 1, 2])
    )
    shape = 2, *((window - 1) * dilation + rng.integers(1, 9, rank)), rng.choice([1, 2, 3, 8, 12])
    geometry = window, strides, rng.integers(0, 5, (rank, 2))
    options = dict(dilation=dilation, ceil_mode=seed % 4 < 2)
    op = jco.max_pool if seed % 2 else partial(jco.avg_pool, count_include_pad=seed % 8 < 4)
    x = np.round(normal(shape) * 2)
    x[rng.random(shape) < 0.2] = -inf if seed % 2 else 0
    reference = "float64" if dtype == "float64" else "float32"
    check_against_the_reference(
        lambda x: op(x, *geometry, **options), [x.astype(dtype)], dtype=reference
    )

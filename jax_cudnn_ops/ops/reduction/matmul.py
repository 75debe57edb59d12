"""Sums as products with ones, which cuDNN runs at the speed of memory."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import FLOAT32, Options, Shape
from jax_cudnn_ops.runtime import Graph, View, custom_call, device

_BLAS_WORKSPACE = 2**25 + 256  # What cuDNN asks for, whatever the size.
_COLUMNS = 32  # The width of a tile.
_ROWS = 32  # Under this many addends a partial sum is not worth writing.
_MANY_ROWS = 4096  # Longer sums leave too few blocks at work.
_LARGEST_CONSTANT = 2**22  # Elements.


def may_be_exact(options: Options, x: Array) -> bool:
    """Whether to look for a float32 plan without TF32, which only a trial on a GPU can find."""
    return (
        x.size * x.dtype.itemsize >= _BLAS_WORKSPACE
        and options.workspace_limit >= _BLAS_WORKSPACE
        and not options.deterministic  # The trial depends on the memory that is free.
        and device.target().is_attached
    )


def partial_sums(options: Options, x: Array) -> tuple[Array, int]:
    """A `cudnn.Kernel`."""
    fold = _choose_fold(*x.shape)
    return _multiply(options, x, fold), x.shape[1] - x.shape[1] % fold


def needs_one_stage(dtype: np.dtype, shape: Shape) -> bool:
    """Whether `whole_sums` serves such an array."""
    return dtype.itemsize == 2 and _choose_fold(*shape) == 1


def whole_sums(options: Options, x: Array, *, scale: float, dtype: np.dtype) -> Array:
    """Sums the middle of three axes, scales and casts, all in one kernel."""
    return _multiply(options, x, 1, scale, dtype)


def _choose_fold(outer: int, length: int, inner: int) -> int:
    """How many rows to lay side by side, so that a narrow sum has enough columns."""
    sums = device.target().lanes  # Enough independent ones to fill the GPU.
    if inner == 1 and outer >= sums // 4:
        return 1
    wanted = max(1, sums // (outer * inner), _COLUMNS // inner, length // _MANY_ROWS)
    if wanted == 1 and inner % 8 == 0:
        return 1
    most = max(1, min(max(2 * wanted, 8), length // _ROWS))
    # The best divides the length, or is the nearest that is as well aligned.
    factors = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    nearest = range(min(wanted, most) - 8, min(wanted, most) + 9)
    folds = sorted({*nearest, *factors, *(length // n for n in factors)})
    return max(
        (fold for fold in folds if min(wanted, (most + 1) // 2) <= fold <= most),
        key=lambda fold: (math.gcd(fold * inner, 8), length % fold == 0, -abs(fold - wanted)),
    )


def _ones(size: int, dtype: np.dtype) -> Array:
    """A constant saves a launch, but adds its size to the program."""
    is_small = size <= _LARGEST_CONSTANT
    return custom_call.constant(1, size, dtype) if is_small else jnp.ones(size, dtype)


def _multiply(
    options: Options, x: Array, fold: int, scale: float = 1.0, dtype: np.dtype = FLOAT32
) -> Array:
    outer, length, inner = x.shape
    rows, columns = length // fold, fold * inner
    exact = x.dtype == FLOAT32
    if columns > 1:
        # cuBLAS, which alone has exact plans, takes ones for each matrix or none.
        ones = View.packed(1, (outer if exact else 1, 1, rows))
        views = ones, View(0, (outer, rows, columns), (length * inner, columns, 1))
    elif exact:
        views = View.packed(1, (1, 1, rows)), View(0, (1, rows, outer), (x.size, 1, rows))
    else:
        views = View.packed(0, (1, outer, rows)), View(1, (1, rows, 1), (rows, 1, rows))
    graph = Graph(*views)
    sums = graph.inputs[0] @ graph.inputs[1]
    result = View.packed(2, (views[1].dims[0], views[0].dims[1], views[1].dims[2]))
    return custom_call.run(
        graph.store(sums if scale == 1 else sums * scale, result, options, exact=exact),
        [x, _ones(rows * (views[0].dims[0] if exact else 1), x.dtype)],
        ShapeDtypeStruct((outer, fold, inner), dtype),
        workspace_bytes=_BLAS_WORKSPACE if exact else 0,
    )

"""Sums as products with ones, which cuDNN runs at the speed of memory."""

import math

import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import custom_call
from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.dtypes import FLOAT32
from jax_cudnn_ops.core.program import View
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.graph import Graph

_SUMS = 16384  # Enough independent sums to fill a GPU.
_COLUMNS = 32  # The width of a tile.
_ROWS = 32  # Under this many addends a partial sum is not worth writing.


def partial_sums(options: Options, x: Array) -> tuple[Array, int]:
    """A `stages.Kernel`."""
    fold = _choose_fold(*x.shape)
    multiply = _convolve if x.dtype == FLOAT32 else _multiply
    return multiply(options, x, fold), x.shape[1] - x.shape[1] % fold


def needs_one_stage(dtype: np.dtype, shape: Shape) -> bool:
    """Whether `whole_sums` serves such an array."""
    return dtype.itemsize == 2 and _choose_fold(*shape) == 1


def whole_sums(options: Options, x: Array, *, scale: float, dtype: np.dtype) -> Array:
    """Sums the middle of three axes, scales and casts, all in one kernel."""
    return _multiply(options, x, 1, scale, dtype)


def _choose_fold(outer: int, length: int, inner: int) -> int:
    """How many rows to lay side by side, so that a narrow sum has enough columns."""
    if inner == 1 and outer >= _SUMS // 4:
        return 1
    wanted = max(1, _SUMS // (outer * inner), _COLUMNS // inner)
    if wanted == 1 and inner % 8 == 0:
        return 1
    most = max(1, min(max(2 * wanted, 8), length // _ROWS))
    return max(
        range(min(wanted, (most + 1) // 2), most + 1),
        key=lambda fold: (math.gcd(fold * inner, 8), length % fold == 0, -abs(fold - wanted)),
    )


def _multiply(
    options: Options, x: Array, fold: int, scale: float = 1.0, dtype: np.dtype = FLOAT32
) -> Array:
    outer, length, inner = x.shape
    rows, columns = length // fold, fold * inner
    if columns == 1:
        views = View.packed(0, (1, outer, rows)), View(1, (1, rows, 1), (rows, 1, rows))
    else:
        matrix = View(0, (outer, rows, columns), (length * inner, columns, 1))
        views = View(1, (outer, 1, rows), (0, rows, 1)), matrix
    graph = Graph(*views)
    sums = graph.inputs[0] @ graph.inputs[1]
    result = View.packed(2, (*views[0].dims[:2], columns))
    steps = graph.store(sums if scale == 1 else sums * scale, result, options)
    ones = custom_call.constant(1, rows, x.dtype)
    return custom_call.run(steps, [x, ones], ShapeDtypeStruct((outer, fold, inner), dtype))


def _convolve(options: Options, x: Array, fold: int) -> Array:
    """Every float32 matmul plan may use TF32. A convolution with a 1 x 1 filter need not."""
    outer, length, inner = x.shape
    rows, columns = length // fold, fold * inner
    graph = Graph(
        View(0, (outer, rows, columns, 1), (length * inner, columns, 1, 1)),
        View.packed(1, (1, rows, 1, 1)),
    )
    result = View.packed(2, (outer, 1, columns, 1))
    steps = graph.store(graph.add("convolution", graph.inputs), result, options, exact=True)
    workspace_bytes = min(options.workspace_limit, x.size * x.dtype.itemsize // 12)
    return custom_call.run(
        steps,
        [x, custom_call.constant(1, rows, x.dtype)],
        ShapeDtypeStruct((outer, fold, inner), FLOAT32),
        workspace_bytes=workspace_bytes - workspace_bytes % custom_call.ALIGNMENT,
    )

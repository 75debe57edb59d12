"""Max and average pooling."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Backend, BatchOp, Need, arguments, choose, linear_op, sharding
from jax_cudnn_ops.core.settings import Implementation
from jax_cudnn_ops.ops.common import limits, windows
from jax_cudnn_ops.ops.common.windows import Images, Padding, PerAxis, Window
from jax_cudnn_ops.ops.pooling import cudnn, geometry, native, reference
from jax_cudnn_ops.ops.pooling.geometry import Bins, Geometry

_SLOWER = "XLA pools faster than cuDNN"
MAX_BACKENDS = (
    Backend("native", native.max_pool, slower=native.slower, needs=Need.GRADIENT),
    Backend("cudnn", cudnn.max_pool, slower=_SLOWER),
)
AVG_BACKENDS = (
    Backend("native", native.avg_pool, slower=native.slower_average, needs=Need.GRADIENT),
    Backend(
        "native",
        native.avg_pool,
        slower=native.slower_stored_average,
        needs=Need.GRADIENT | Need.STORED_OPERAND,
    ),
    Backend("cudnn", cudnn.avg_pool, slower=_SLOWER),
)
_max_pool = BatchOp("max_pool", reference.max_pool, MAX_BACKENDS)
_avg_pool = linear_op("avg_pool", reference.avg_pool, AVG_BACKENDS)


def max_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the maximum of each window, as Flax does. The first maximum takes the gradient.

    Args:
        inputs: `(*batch, *spatial, C)`.
        window_shape: one size for each of 1 to 3 spatial axes.
        strides: an int, or one for each spatial axis. By default 1.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, an int, or for each axis an int or a
            `(low, high)` pair.
        dilation: the distance between a window's taps: an int, or one for each spatial axis.
        ceil_mode: whether a last window may overhang the padding, as in PyTorch. It must start
            before the data ends.
        channels_first: whether the arrays are `(*batch, C, *spatial)`.

    Examples:
        >>> print(jco.max_pool(jnp.array([[0.0], [1.0], [9.0], [3.0]]), (2,), 2)[:, 0])
        [1. 9.]
    """
    op = "max_pool"
    x = arguments.real(op, "inputs", inputs)
    images, window = _parse(op, x, window_shape, strides, padding, dilation, channels_first)
    window = _rounded(op, window, ceil_mode)
    return _run(op, _max_pool, MAX_BACKENDS, x, images, window, implementation)


def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the mean of each window, as Flax does.

    Padding counts as zeros if `count_include_pad`, but what overhangs it under `ceil_mode` never
    counts. The other arguments are those of `max_pool`.

    Examples:
        >>> print(jco.avg_pool(jnp.array([[1.0], [3.0]]), (2,), 1, "SAME", False)[:, 0])
        [2. 3.]
    """
    op = "avg_pool"
    x = arguments.inexact(arguments.array(op, "inputs", inputs))
    images, window = _parse(op, x, window_shape, strides, padding, dilation, channels_first)
    counts_padding = arguments.flag(op, "count_include_pad", count_include_pad)
    counted = window.padding if counts_padding else ((0, 0),) * len(window.shape)
    window = _rounded(op, window, ceil_mode)
    return _run(op, _avg_pool, AVG_BACKENDS, x, images, window, implementation, counted=counted)


def adaptive_max_pool(
    x: ArrayLike,
    size: int | Sequence[int | None],
    *,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Divides each spatial axis into `size` windows, as PyTorch does, and returns their maxima.

    Of `m` windows on `n` pixels, number `i` runs from `floor(i * n / m)` up to
    `ceil((i + 1) * n / m)`. The first maximum takes the gradient.

    Args:
        x: `(*batch, *spatial, C)`.
        size: the result's size on each of 1 to 3 spatial axes, or None to keep that axis. An int
            stands for every axis but one of the batch and one of the channels.
        channels_first: whether the arrays are `(*batch, C, *spatial)`.

    Examples:
        >>> print(jco.adaptive_max_pool(jnp.arange(1.0, 6.0)[:, None], (3,))[:, 0])
        [2. 4. 5.]
    """
    op = "adaptive_max_pool"
    x = arguments.real(op, "x", x)
    images, bins = _parse_bins(op, x, size, channels_first)
    return _run(op, _max_pool, MAX_BACKENDS, x, images, bins, implementation)


def adaptive_avg_pool(
    x: ArrayLike,
    size: int | Sequence[int | None],
    *,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the mean of each window of `adaptive_max_pool`, which has the same arguments.

    Examples:
        >>> print(jco.adaptive_avg_pool(jnp.arange(1.0, 6.0)[:, None], (3,))[:, 0])
        [1.5 3.  4.5]
    """
    op = "adaptive_avg_pool"
    x = arguments.inexact(arguments.array(op, "x", x))
    images, bins = _parse_bins(op, x, size, channels_first)
    return _run(op, _avg_pool, AVG_BACKENDS, x, images, bins, implementation, counted=bins.padding)


def sum_pool(x: Array, window_shape: Sequence[int], strides: PerAxis, padding: Padding) -> Array:
    """Private. `avg_pool` without its division."""
    op = "avg_pool"
    images, window = _parse(op, x, window_shape, strides, padding, 1, channels_first=False)
    return _run(op, _avg_pool, AVG_BACKENDS, x, images, window, None, counted=None)


def _run(
    op: str,
    primitive: Callable[..., Array],
    backends: Sequence[Backend],
    x: Array,
    images: Images,
    window: Geometry,
    implementation: str | None,
    **params: Any,
) -> Array:
    shape, planes = (
        images.shape(window.output_sizes, images.channels),
        math.prod(images.batch) * images.channels,
    )
    limits.check_growth(op, x, shape, "size" if isinstance(window, Bins) else "padding")
    context = choose(op, implementation, backends, [x], window, planes, x.dtype)
    pool = functools.partial(primitive, context=context, window=window, **params)
    if context.backend != "native" or not images.channels_first:
        return images.apply(pool, x)

    def by_planes(x: Array) -> Array:
        """Each channel is an image of its own, which saves two transpositions."""
        y = pool(x.reshape(planes, *images.sizes, 1))
        return y.reshape(shape)

    return sharding.keep_batch_sharded(by_planes, [x], (x, 0 if images.batch else None), 0)


def _parse(
    op: str,
    x: Array,
    window_shape: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    channels_first: bool,
) -> tuple[Images, Window]:
    shape = windows.window_shape(op, window_shape)
    images = Images.parse(op, "inputs", x, len(shape), channels_first)
    strides = 1 if strides is None else strides
    window = Window.parse(op, shape, images.sizes, strides, padding, dilation)
    if any(isinstance(n, int) and n < 0 for pair in window.padding for n in pair):
        raise ValueError(
            f"{op}: padding must not be negative, got {window.padding}. Slice the inputs instead."
        )
    steps = tuple(1 if n == 1 else step for n, step in zip(shape, window.dilation, strict=True))
    return images, dataclasses.replace(window, dilation=steps)


def _rounded(op: str, window: Window, ceil_mode: Any) -> Window:
    if arguments.flag(op, "ceil_mode", ceil_mode):
        window = geometry.rounded_up(window)
        window.check_limits(op)
    return window


def _parse_bins(op: str, x: Array, size: Any, channels_first: bool) -> tuple[Images, Bins]:
    wanted = size if arguments.is_sequence(size) else [size] * max(x.ndim - 2, 1)
    if not 1 <= len(wanted) <= 3:
        raise ValueError(
            f"{op}: size must cover 1 to 3 spatial axes, got {size!r} for x of shape {x.shape}. "
            "Pass one entry for each, such as (7, 7)."
        )
    images = Images.parse(op, "x", x, len(wanted), channels_first)
    pairs = zip(wanted, images.sizes, strict=True)
    counts = tuple(arguments.size(op, "size", old if new is None else new) for new, old in pairs)
    if any(n == 0 or limits.exceeds(n, arguments.LARGEST_SIZE) for n in images.sizes):
        raise ValueError(
            f"{op}: each spatial axis must have from 1 to 2^31 - 1 pixels, got x of shape "
            f"{x.shape}. Check the layout, and handle an empty array before the call."
        )
    return images, Bins(images.sizes, counts)

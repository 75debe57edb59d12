"""Max and average pooling."""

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
from jax_cudnn_ops.ops.pooling import cudnn, native, reference

_SLOWER = "XLA pools faster than cuDNN"
MAX_BACKENDS = (
    Backend("native", native.max_pool, slower=native.slower, needs=Need.GRADIENT),
    Backend("cudnn", cudnn.max_pool, slower=_SLOWER),
)
AVG_BACKENDS = (
    Backend("native", native.avg_pool, slower=native.slower_average, needs=Need.GRADIENT),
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
        channels_first: whether the arrays are `(*batch, C, *spatial)`.

    Examples:
        >>> print(jco.max_pool(jnp.array([[0.0], [1.0], [9.0], [3.0]]), (2,), 2)[:, 0])
        [1. 9.]
    """
    op = "max_pool"
    x = arguments.real(op, "inputs", inputs)
    images, window = _parse(op, x, window_shape, strides, padding, channels_first)
    return _run(op, _max_pool, MAX_BACKENDS, x, images, window, implementation)


def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the mean of each window, as Flax does.

    Padding counts as zeros if `count_include_pad`. The other arguments are those of `max_pool`.

    Examples:
        >>> print(jco.avg_pool(jnp.array([[1.0], [3.0]]), (2,), 1, "SAME", False)[:, 0])
        [2. 3.]
    """
    op = "avg_pool"
    x = arguments.inexact(arguments.array(op, "inputs", inputs))
    images, window = _parse(op, x, window_shape, strides, padding, channels_first)
    counts_padding = arguments.flag(op, "count_include_pad", count_include_pad)
    divisor = "taps" if counts_padding or windows.is_zero(window.padding) else "pixels"
    return _run(op, _avg_pool, AVG_BACKENDS, x, images, window, implementation, divisor=divisor)


def sum_pool(x: Array, window_shape: Sequence[int], strides: PerAxis, padding: Padding) -> Array:
    """Private. `avg_pool` without its division."""
    op = "avg_pool"
    images, window = _parse(op, x, window_shape, strides, padding, channels_first=False)
    return _run(op, _avg_pool, AVG_BACKENDS, x, images, window, None, divisor="one")


def _run(
    op: str,
    primitive: Callable[..., Array],
    backends: Sequence[Backend],
    x: Array,
    images: Images,
    window: Window,
    implementation: str | None,
    **params: Any,
) -> Array:
    planes = math.prod(images.batch) * images.channels
    context = choose(op, implementation, backends, [x], window, planes, x.dtype)
    pool = functools.partial(primitive, context=context, window=window, **params)
    if context.backend != "native" or not images.channels_first:
        return images.apply(pool, x)

    def by_planes(x: Array) -> Array:
        """Each channel is an image of its own, which saves two transpositions."""
        y = pool(x.reshape(planes, *images.sizes, 1))
        return y.reshape(images.shape(window.output_sizes, images.channels))

    return sharding.keep_batch_sharded(by_planes, [x], (x, 0 if images.batch else None), 0)


def _parse(
    op: str, x: Array, window_shape: Any, strides: Any, padding: Any, channels_first: bool
) -> tuple[Images, Window]:
    shape = windows.window_shape(op, window_shape)
    images = Images.parse(op, "inputs", x, len(shape), channels_first)
    window = Window.parse(op, shape, images.sizes, 1 if strides is None else strides, padding)
    if any(isinstance(n, int) and n < 0 for pair in window.padding for n in pair):
        raise ValueError(
            f"{op}: padding must not be negative, got {window.padding}. Slice the inputs instead."
        )
    limits.check_growth(op, x, images.shape(window.output_sizes, images.channels), "padding")
    return images, window

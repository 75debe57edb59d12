"""Max and average pooling."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments, sharding
from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.backend import Kernel, dispatch
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.linear import LinearMap
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common import windows
from jax_cudnn_ops.ops.common.windows import Images, Padding, PerAxis, Window
from jax_cudnn_ops.ops.pooling import native as pool_kernel
from jax_cudnn_ops.runtime import legacy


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
        padding: `"SAME"`, `"VALID"`, an int, or for each axis an int or a `(low, high)` pair.
        channels_first: whether the arrays are `(*batch, C, *spatial)`.

    Examples:
        >>> print(jco.max_pool(jnp.array([[0.0], [1.0], [9.0], [3.0]]), (2,), 2)[:, 0])
        [1. 9.]
    """
    op = "max_pool"
    x = arguments.real(op, "inputs", inputs)
    images, window = _parse(op, x, window_shape, strides, padding, channels_first)

    def pool(x: Array, options: Options, is_native: bool) -> Array:
        return reserve.run((_NativeMaximum if is_native else _Maximum)(window), [x], options)[0]

    return _dispatch(op, pool, x, images, window, implementation)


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
    counts_padding = bool(count_include_pad) or windows.is_zero(window.padding)
    divisor = "taps" if counts_padding else "pixels"
    return _dispatch(
        op, functools.partial(_sum, window, divisor), x, images, window, implementation
    )


def sum_pool(x: Array, window_shape: Sequence[int], strides: PerAxis, padding: Padding) -> Array:
    """Private. `avg_pool` without its division."""
    op = "avg_pool"
    images, window = _parse(op, x, window_shape, strides, padding, channels_first=False)
    return _dispatch(op, functools.partial(_sum, window, "one"), x, images, window, None)


def _sum(window: Window, divisor: str, x: Array, options: Options, is_native: bool) -> Array:
    """Each window's sum, over `"one"`, or its number of `"taps"` or of `"pixels"`."""
    if is_native:
        return _NativeSum(window, divisor)(x, options)
    y = _Average(window)(x, options)
    if divisor == "taps":
        return y
    wide = accumulator(y.dtype)
    return (y.astype(wide) * math.prod(window.shape) / _count(window, divisor, wide)).astype(
        y.dtype
    )


def _dispatch(
    op: str,
    pool: Callable[[Array, Options, bool], Array],
    x: Array,
    images: Images,
    window: Window,
    implementation: str | None,
) -> Array:
    def compute(options: Options) -> Array:
        return images.apply(lambda x: pool(x, options, False), x)

    def on_kernel(options: Options) -> Array:
        def planes(x: Array) -> Array:
            """Each channel is an image of its own, which saves two transpositions."""
            y = pool(x.reshape(math.prod(x.shape[:-rank]), *images.sizes, 1), options, True)
            return y.reshape(x.shape[:-rank] + window.output_sizes)

        if not images.channels_first:
            return images.apply(lambda x: pool(x, options, True), x)
        rank = len(images.sizes)
        return sharding.keep_batch_sharded(planes, [x], (x, 0 if images.batch else None), 0)

    def objection() -> str | None:
        return pool_kernel.objection(window, math.prod(images.batch) * images.channels)

    kernel = Kernel(on_kernel, objection)
    return dispatch(op, compute, [x], implementation, lambda: "XLA pools faster than cuDNN", kernel)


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
    return images, window


def _reduce(window: Window, operands: Any, start: Any, combine: Any) -> Any:
    padding = ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(
        operands, start, combine, (1, *window.shape, 1), (1, *window.strides, 1), padding
    )


def _count(window: Window, divisor: str, dtype: np.dtype) -> Array | int:
    if divisor == "pixels":
        return _reduce(window, jnp.ones((1, *window.sizes, 1), dtype), 0.0, lax.add)
    return math.prod(window.shape) if divisor == "taps" else 1


def _quotients(window: Window, divisor: str, x: Array) -> Array:
    sums = _reduce(window, x.astype(accumulator(x.dtype)), 0.0, lax.add)
    return (sums / _count(window, divisor, sums.dtype)).astype(x.dtype)


def _pool(operands: Arrays, shape: Shape, geometry: dict[str, Shape], **parameters: Any) -> Array:
    result = ShapeDtypeStruct(shape, operands[0].dtype)
    window = {name: geometry[name] for name in ("window", "padding", "strides")}
    return legacy.layer("pool", operands, [result], channels_first=False, **window, **parameters)[0]


@dataclasses.dataclass(frozen=True)
class _Average(LinearMap):
    """Padding counts."""

    window: Window

    def reference(self, x: Array) -> Array:
        return _quotients(self.window, "taps", x)

    def forward(self, options: Options, x: Array, shape: Shape) -> Array:
        geometry, padding = self.window.for_cudnn()
        return _pool([windows.pad(x, padding)], shape, geometry, mode="average", backward=False)

    def transposed(self, options: Options, y: Array, shape: Shape) -> Array:
        geometry, padding = self.window.for_cudnn()
        padded = windows.padded_shape(shape, padding)
        return windows.unpad(_pool([y], padded, geometry, mode="average", backward=True), padding)


@dataclasses.dataclass(frozen=True)
class _NativeSum(LinearMap):
    window: Window
    divisor: str

    is_native = True

    def reference(self, x: Array) -> Array:
        return _quotients(self.window, self.divisor, x)

    def forward(self, options: Options, x: Array, shape: Shape) -> Array:
        return pool_kernel.Pool(self.window, False, self.divisor).forward(x)[0]

    def transposed(self, options: Options, y: Array, shape: Shape) -> Array:
        return pool_kernel.Pool(self.window, False, self.divisor).backward(y)


def _lowest(dtype: np.dtype) -> np.ndarray:
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.array(False if dtype == np.bool_ else jnp.iinfo(dtype).min, dtype)
    infinity = np.array(-np.inf).astype(dtype)  # Some 8-bit types have none.
    return infinity if np.isinf(infinity) else np.array(jnp.finfo(dtype).min, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _maximum(window: Window, x: Array) -> Array:
    return _reduce(window, x, _lowest(x.dtype), lax.max)


@_maximum.defjvp
def _first_maximum(window: Window, primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    """JAX's own rule rounds float64 tangents, and may give the gradient to padding."""
    (x,), (tangent,) = primals, tangents
    y = _maximum(window, x)
    (batch, *_, channels), count = x.shape, math.prod(window.sizes)
    if 0 in (x.size, y.size):
        return y, jnp.zeros_like(y)

    def first_larger(a: Arrays, b: Arrays) -> tuple[Array, Array]:
        is_tied = (a[0] == b[0]) | (jnp.isnan(a[0]) & jnp.isnan(b[0]))
        keep = jnp.where(is_tied, a[1] < b[1], (a[0] > b[0]) | jnp.isnan(a[0]))
        return jnp.where(keep, a[0], b[0]), jnp.where(keep, a[1], b[1])

    places = jnp.arange(count, dtype=jnp.int32).reshape(*window.sizes, 1)
    operands = sharding.vary_together([lax.stop_gradient(x), jnp.broadcast_to(places, x.shape)])
    start = (
        jnp.full_like(x, _lowest(x.dtype), shape=()),
        jnp.full_like(x, count, jnp.int32, shape=()),
    )
    _, chosen = _reduce(window, tuple(operands), start, first_larger)
    picked = jnp.take_along_axis(
        tangent.astype(accumulator(x.dtype)).reshape(batch, count, channels),
        chosen.reshape(batch, math.prod(window.output_sizes), channels),
        axis=1,
        fill_value=0,
    )
    return y, picked.reshape(y.shape).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Maximum(reserve.Routine):
    window: Window

    operand_axes = (0,)

    def reference(self, *operands: Array) -> list[Array]:
        return [_maximum(self.window, *operands)]

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        (x,) = operands

        def kernel(x: Array) -> Array:
            return self._call([x], (len(x), *self.window.output_sizes, x.shape[-1]), backward=False)

        y = sharding.map_items(kernel, [x], math.prod(self.window.output_sizes) * x.shape[-1])
        # cuDNN starts from the lowest finite number, and so never gives minus infinity.
        return [jnp.where(y == jnp.finfo(y.dtype).min, _maximum(self.window, x), y)]

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> list[Array]:
        def kernel(y: Array, x: Array, dy: Array) -> Array:
            return self._call([y, x, dy], x.shape, backward=True)

        # cuDNN may find no maximum at or under the lowest finite number, so those are raised.
        dtype = cotangents[0].dtype
        floor = np.nextafter(jnp.finfo(dtype).min, dtype.type(0))
        y, x = (jnp.maximum(a, floor) for a in (*saved.results, *saved.operands))
        return [sharding.map_items(kernel, [y, x, *cotangents])]

    def _call(self, operands: Arrays, shape: Shape, *, backward: bool) -> Array:
        """The last windows may overhang, so cuDNN needs only the low padding."""
        window = self.window
        if any(max(pair) >= size for pair, size in zip(window.padding, window.shape, strict=True)):
            raise UnsupportedError("cuDNN takes no window that lies wholly in padding")
        even = dataclasses.replace(window, padding=tuple((low, low) for low, _ in window.padding))
        return _pool(operands, shape, even.for_cudnn()[0], mode="max", backward=backward)


class _NativeMaximum(_Maximum):
    needs_its_reserve = True

    @property
    def _pool(self) -> pool_kernel.Pool:
        return pool_kernel.Pool(self.window, is_max=True)

    def reference_reserve(self, operands: Arrays, results: Arrays) -> Array:
        return jnp.zeros_like(results[0], jnp.uint8, shape=self._pool.reserve_type(*results).shape)

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        return self._pool.forward(*operands, training=training)

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> list[Array]:
        return [self._pool.backward(cotangents[0], saved.reserve)]

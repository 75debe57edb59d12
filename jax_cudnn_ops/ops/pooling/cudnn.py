"""Pools on cuDNN, of `(N, *sizes, channels)`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import Context, CustomVjp, Saved, Shape, UnsupportedError, accumulator
from jax_cudnn_ops.ops.common import windows
from jax_cudnn_ops.ops.common.windows import Pairs, Window
from jax_cudnn_ops.ops.pooling import reference
from jax_cudnn_ops.ops.pooling.geometry import Bins, Geometry
from jax_cudnn_ops.runtime import legacy, map_items


def avg_pool(
    context: Context,
    x: Array,
    *,
    window: Geometry,
    counted: Pairs | None,
    transposed_to: Shape | None,
) -> Array:
    geometry, padding = _plain(window).for_cudnn()
    item = transposed_to or (*window.output_sizes, x.shape[-1])

    def kernel(x: Array) -> Array:
        if transposed_to is None:
            return _call([windows.pad(x, padding)], item, geometry, mode="average", backward=False)
        padded = windows.padded_shape((len(x), *item), padding)[1:]
        return windows.unpad(_call([x], padded, geometry, mode="average", backward=True), padding)

    def rescaled(y: Array) -> Array:
        """cuDNN divides by the number of taps."""
        if counted == window.padding:
            return y
        wide = accumulator(y.dtype)
        sums = y.astype(wide) * math.prod(window.shape)
        return (sums / reference.count(window, counted, wide)).astype(y.dtype)

    def pool(x: Array) -> Array:
        return map_items(kernel, [x], math.prod(item), shards=context.shards(len(x)))

    return pool(rescaled(x)) if transposed_to else rescaled(pool(x))


def _forward(context: Context, x: Array, *, training: bool, window: Geometry) -> tuple[Array, None]:
    item = (*window.output_sizes, x.shape[-1])
    y = map_items(lambda x: _maximum([x], item, window, backward=False), [x], math.prod(item))
    # cuDNN starts from the lowest finite number, and so never gives minus infinity.
    return jnp.where(y == jnp.finfo(y.dtype).min, reference.max_pool(x, window=window), y), None


def _backward(context: Context, saved: Saved, dy: Array, *, window: Geometry) -> list[Array]:
    """Each window adds its `dy` to the first pixel that equals its `y`."""
    # cuDNN may find no maximum at or under the lowest finite number, so those are raised.
    floor = np.nextafter(jnp.finfo(dy.dtype).min, dy.dtype.type(0))
    y, x = (jnp.maximum(a, floor) for a in (saved.results, *saved.operands))
    return [map_items(lambda *part: _maximum(part, x.shape[1:], window, backward=True), [y, x, dy])]


max_pool = CustomVjp("cudnn", "max_pool", reference.max_pool, _forward, _backward)


def _plain(window: Geometry) -> Window:
    plain = window.as_window() if isinstance(window, Bins) else window
    if plain is None:
        raise UnsupportedError("cuDNN's windows have one size, so size must divide the input's")
    if max(plain.dilation) > 1:
        raise UnsupportedError("cuDNN's pools have no dilation")
    return plain


def _maximum(operands: Sequence[Array], item: Shape, window: Geometry, *, backward: bool) -> Array:
    """The last windows may overhang, so cuDNN needs only the low padding."""
    window = _plain(window)
    if any(max(pair) >= size for pair, size in zip(window.padding, window.shape, strict=True)):
        raise UnsupportedError("cuDNN takes no window that lies wholly in padding")
    even = dataclasses.replace(window, padding=tuple((low, low) for low, _ in window.padding))
    return _call(operands, item, even.for_cudnn()[0], mode="max", backward=backward)


def _call(operands: Sequence[Array], item: Shape, geometry: Any, **parameters: Any) -> Array:
    result = ShapeDtypeStruct((len(operands[0]), *item), operands[0].dtype)
    window = {name: geometry[name] for name in ("window", "padding", "strides")}
    return legacy.layer("pool", operands, [result], channels_first=False, **window, **parameters)[0]

"""Rounding into narrow types, exact sums of int8 products, and the float steps after them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import FLOAT16, FLOAT32, FLOAT64, XLA, sharding
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.common.windows import Window
from jax_cudnn_ops.ops.convolution.reference import Convolution, solve
from jax_cudnn_ops.ops.pointwise.activation import activate

INT8, FLOAT8 = EIGHT_BITS = np.dtype(jnp.int8), np.dtype(jnp.float8_e4m3fn)
INT32 = np.dtype(jnp.int32)
MOST_TERMS = (2**31 - 1) // 128**2
"""Of a sum of int8 products that int32 always holds."""
_EXACT_TERMS = 2**24 // 128**2  # Of one that float32 holds.
_UNROLLED_TAPS = 32


class Terms(NamedTuple):
    """Of `sums * scale + bias + residual * residual_scale`. Each has the rank of the sums."""

    scale: Any = None
    bias: Any = None
    residual: Any = None
    residual_scale: Any = None

    def applied_to(self, y: Any) -> Any:
        """In arrays, or in the values of a cuDNN graph."""
        y = y if self.scale is None else y * self.scale
        y = y if self.bias is None else y + self.bias
        if self.residual is None:
            return y
        is_scaled = self.residual_scale is not None
        return y + (self.residual * self.residual_scale if is_scaled else self.residual)


def sum_dtype(dtype: np.dtype) -> np.dtype:
    return INT32 if dtype == INT8 else FLOAT32


def quantize(x: Array, scale: Array, *, dtype: np.dtype) -> Array:
    wide = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    return saturate(_divide(x.astype(wide), scale.astype(wide)), dtype)


@jax.custom_jvp
def _divide(x: Array, y: Array) -> Array:
    """Correctly rounded. XLA may multiply by a reciprocal, and so move a quotient across a tie."""
    info, rough = jnp.finfo(x.dtype), x / y
    # With these few bits in each factor, the products and the first difference are exact.
    head = lax.reduce_precision(rough, info.nexp, 8)
    high = lax.reduce_precision(y, info.nexp, info.nmant - 9)
    refined = head + (x - head * high - head * (y - high)) / y
    is_normal = jnp.abs(x) > float(info.tiny / info.eps**2)  # Or the remainder is flushed to zero.
    return jnp.where(jnp.isfinite(refined) & is_normal, refined, rough)


@_divide.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """An infinite quotient saturates, and its cotangent of zero must not meet the infinity."""
    (x, y), (dx, dy) = primals, tangents
    quotient = _divide(x, y)
    return quotient, (dx - jnp.where(jnp.isinf(quotient), 0, quotient) * dy) / y


def saturate(x: Array, dtype: np.dtype) -> Array:
    """Rounds floats to the nearest even value of `dtype`, or else to the end of its range."""
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        whole = jnp.maximum(jnp.round(jnp.where(jnp.isnan(x), 0, x)), low)
        return jnp.where(whole >= high, high, whole.astype(dtype))  # float32 rounds 2^31 - 1 up.
    if dtype in (FLOAT8, FLOAT16):
        largest = float(jnp.finfo(dtype).max)
        x = jnp.where(jnp.abs(x) > largest, jnp.copysign(largest, x), x)
    return (_round_to_float8(x) if dtype == FLOAT8 else x).astype(dtype)


@jax.custom_jvp
def _round_to_float8(x: Array) -> Array:
    """XLA may round a cast twice, through float16, or drop one that is widened again."""
    info = jnp.finfo(FLOAT8)
    normal = lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, info.nmant)
    step = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / step) * step, normal)


_round_to_float8.defjvps(lambda tangent, result, x: tangent)


def sums(x: Array, w: Array, *, conv: Convolution) -> Array:
    """The convolution alone, in int32 or float32."""
    if x.dtype == FLOAT8:
        # XLA would make it an FP8 convolution again, even where cuDNN has none.
        widened = lax.optimization_barrier([x.astype(FLOAT32), w.astype(FLOAT32)])
        return solve(*widened, conv=conv, wanted="y")
    return _integer_sums(*sharding.vary_together([x, w]), conv=conv)


def _integer_sums(x: Array, w: Array, *, conv: Convolution) -> Array:
    """One matrix product for each tap. On a GPU, XLA has no convolution with an int32 result."""
    window, shape = conv.window, conv.shape_of("y", dict(x=x, w=w))
    zeros = jnp.zeros_like(x, INT32, shape)
    if 0 in (*shape, x.size):
        return zeros

    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        (index, weights), pixels = tap, x
        for axis, place in enumerate(jnp.unravel_index(index, window.shape)):
            pixels = _under_tap(pixels, window, axis, place)
        pixels = pixels.reshape(*shape[:-1], conv.groups, len(weights))
        for start in range(0, len(weights), _EXACT_TERMS):
            part = slice(start, start + _EXACT_TERMS)
            total += _exact_product(pixels[..., part], weights[part]).reshape(shape)
        return total, None

    taps = w.reshape(math.prod(window.shape), w.shape[-2], conv.groups, -1)
    # XLA fuses depthwise taps, but would keep the results of unrolled products all at once.
    unroll = _UNROLLED_TAPS if w.shape[-2] == 1 else 1
    return lax.scan(add_tap, zeros, (jnp.arange(len(taps), dtype=INT32), taps), unroll=unroll)[0]


def _exact_product(pixels: Array, weights: Array) -> Array:
    """In float32, since cuBLAS refuses some shapes in int8."""
    factors = pixels.astype(FLOAT32), weights.astype(FLOAT32)
    # The default is exact on eight bits, and the user's own setting might add in float16.
    return jnp.einsum("...gc,cgo->...go", *factors, precision="default").astype(INT32)


def _under_tap(x: Array, window: Window, axis: int, place: Array) -> Array:
    """What this place of each window sees along a spatial axis. No padding is written out."""
    stride, (low, high) = window.strides[axis], window.padding[axis]
    if (window.shape[axis], stride, low, high) == (1, 1, 0, 0):
        return x
    starts = jnp.arange(window.output_sizes[axis], dtype=INT32) * stride - low
    at = (slice(None),) * (1 + axis) + (starts + place * window.dilation[axis],)
    return x.at[at].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def finish(y: Array, terms: Terms, *, function: Activation, dtype: np.dtype) -> Array:
    """From the sums `y` to the result."""
    if y.dtype == dtype == INT32 and _are_whole(terms) and function.is_read_off_its_result:
        for addend in jax.tree.leaves(terms):
            y = _saturating_add(y, addend)
        return jnp.maximum(y, 0) if function.kind == "relu" else y
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    y, terms = jax.tree.map(lambda a: a.astype(wide), (y, terms))
    return saturate(activate(function, [terms.applied_to(y)], wide, XLA), dtype)


def _are_whole(terms: Terms) -> bool:
    is_unscaled = terms.scale is None and terms.residual_scale is None
    return is_unscaled and all(jnp.issubdtype(a.dtype, jnp.integer) for a in jax.tree.leaves(terms))


def _saturating_add(a: Array, b: Array) -> Array:
    low, high = jnp.iinfo(INT32).min, jnp.iinfo(INT32).max
    b = jnp.clip(b, max(low, jnp.iinfo(b.dtype).min), min(high, jnp.iinfo(b.dtype).max))
    b = b.astype(INT32)
    return jnp.clip(a, low - jnp.minimum(b, 0), high - jnp.maximum(b, 0)) + b

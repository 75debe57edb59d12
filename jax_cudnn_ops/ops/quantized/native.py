"""An eight-bit convolution and all that follows it, on the kernel in `quantized_conv.cu`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import FLOAT32, Context, UnsupportedError, patches
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.common.shapes import round_up
from jax_cudnn_ops.ops.convolution.reference import Convolution
from jax_cudnn_ops.ops.convolution.tiling import axes_of
from jax_cudnn_ops.ops.quantized import cudnn, operands
from jax_cudnn_ops.ops.quantized.operands import TILE
from jax_cudnn_ops.ops.quantized.reference import FLOAT8, INT32, Terms, sum_dtype
from jax_cudnn_ops.runtime import custom_call, device, kernels, map_shards

_WARPS, _WARP_PIXELS, _WARP_FEATURES, _LANE_FEATURES = 4, 32, 64, 8
_STEP = 64  # Products of a sum.


def unsupported(conv: Convolution, w: Any, dtype: np.dtype) -> str | None:
    if w.shape[-1] % _LANE_FEATURES:
        return f"our kernel needs the features to be a multiple of {_LANE_FEATURES}"
    if conv.groups > 1 and w.dtype == FLOAT8:
        return "in FP8 our kernel takes one group, or a NaN would spread to others"
    if (capability := device.target().compute_capability) and capability < 8:
        return f"our kernel needs compute capability 8.0, not {capability}"
    return operands.lacks(w.dtype) or operands.lacks(dtype) or patches.of_products()


def slower(conv: Convolution, w: Any, dtype: np.dtype) -> str | None:
    """cuDNN multiplies faster, but it is slow to finish a sum and wastes work on few channels."""
    if operands.has_thin_groups(conv, w) or cudnn.unsupported(conv, w, dtype):
        return None
    channels, features = w.shape[-2:]
    # The most groups that one warp's features belong to.
    each = max(features // conv.groups, 1)
    spanned = (_WARP_FEATURES + 2 * each - math.gcd(_WARP_FEATURES, each) - 1) // each
    products = math.prod(w.shape[:-1]) * min(spanned, conv.groups)
    most = 1200 if channels <= 64 else 256
    return f"cuDNN is faster on these sums of over {most:,} products" if products > most else None


def convolve(
    context: Context, x: Array, w: Array, terms: Terms, *, conv: Convolution, **ending: Any
) -> Array | None:
    if terms.residual is not None and terms.residual.shape != conv.shape_of("y", dict(x=x, w=w)):
        return None
    if conv.groups > 1 and w.dtype == FLOAT8:  # As `vmap` makes them, with no terms.
        single = dataclasses.replace(conv, groups=1)
        one: Any = functools.partial(convolve, context, terms=terms, conv=single, **ending)
        groups = (a.reshape(*a.shape[:-1], conv.groups, -1) for a in (x, w))
        return lax.collapse(jax.vmap(one, -2, -2)(*groups), -2)
    leaves, tree = jax.tree.flatten(terms)

    def call(x: Array, w: Array, *leaves: Array) -> Array:
        arranged = operands.arrange(x, w[0], conv) if conv.groups == 1 else (x, w[0], conv)
        return _launch(context, *arranged, jax.tree.unflatten(tree, leaves), **ending)

    return map_shards(call, [x, w[None], *leaves], shards=context.shards(len(x)))


def _spans(w: Array, groups: int) -> Array:
    """The filters of each warp's features, over the span of channels that the warp reads."""
    channels, features = w.shape[-2:]
    own = np.arange(features) // (features // groups) * channels  # Each feature's first channel.
    warps = np.arange(features) // _WARP_FEATURES
    needed = own[warps * _WARP_FEATURES] // TILE * TILE
    span = round_up(int((own + channels - needed).max()), TILE)
    starts = np.minimum(needed, round_up(groups * channels, TILE) - span)
    rows = jnp.arange(span, dtype=INT32)[:, None] + (starts - own).astype(INT32)[None]
    at = w.at[..., rows, jnp.arange(features, dtype=INT32)]
    return at.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _pack(w: Array) -> Array:
    """The filters in the order in which a warp's lanes load them."""
    w = w.reshape(-1, w.shape[-1])
    w = operands.lengthen(w, 0, -len(w) % _STEP)
    w = operands.lengthen(w, 1, -w.shape[1] % _WARP_FEATURES)
    # Terms: step, lane % 4, product, word, byte. Features: warp, lane // 4, product, word.
    digits = w.reshape(len(w) // _STEP, 4, 2, 2, 4, -1, 8, 4, 2)
    return digits.transpose(5, 0, 2, 7, 6, 1, 3, 8, 4).ravel()


def _tilings(pixels: int, features: int, steps: int) -> list[dict[str, Any]]:
    """The blocks and constants of each tiling that is worth timing, the likeliest first."""
    parts = -(-features // _WARP_FEATURES)

    def tiling(across: int, ahead: int, resident: int) -> dict[str, Any]:
        blocks = parts // across * -(-pixels // (_WARP_PIXELS * _WARPS // across))
        ahead = min(ahead, steps)
        return dict(blocks=blocks, kAcross=across, kAhead=ahead, kResidentBlocks=resident)

    most = math.gcd(parts, _WARPS)
    found = [tiling(most, 1, 4), tiling(most, 2, 3), tiling(1, 2, 4), tiling(1, 4, 3)]
    return [each for i, each in enumerate(found) if each not in found[:i]]


def _launch(
    context: Context,
    x: Array,
    w: Array,
    conv: Convolution,
    terms: Terms,
    function: Activation,
    dtype: np.dtype,
) -> Array:
    y = ShapeDtypeStruct(conv.shape_of("y", dict(x=x, w=w)), dtype)
    (*pixels, features), group_channels = y.shape, w.shape[-2]
    if conv.groups > 1:
        x, w = operands.lengthen(x, -1, -x.shape[-1] % TILE), _spans(w, conv.groups)
    if max(features, math.prod(w.shape[:-1])) >= 2**24:
        raise UnsupportedError("the kernel takes under 2^24 features, and products in a sum")
    axes = axes_of(conv.window, is_transposed=False)
    # Offsets are worked out for the padding too, though nothing is read there.
    reaches = [a.size + abs(a.padding) + a.outputs * a.stride + a.window * a.dilation for a in axes]
    farthest = x.size + 3 * math.prod(reaches) * x.shape[-1]
    depth, height, width = (f"Axis<{', '.join(map(str, axis[:-1]))}>" for axis in axes)
    first, *others = _tilings(math.prod(pixels), features, -(-w.size // features // _STEP))
    is_timed = custom_call.is_worth_timing(context.options, max(x.size, y.size))
    counts = Terms(*(0 if term is None else term.size for term in terms))
    return kernels.launch(
        "ops/quantized/quantized_conv",
        [x, _pack(w), *terms],
        [y],
        threads=32 * _WARPS,
        tilings=others if is_timed else (),
        T=x.dtype,
        Sum=sum_dtype(x.dtype),
        Residual=FLOAT32 if terms.residual is None else terms.residual.dtype,
        Result=dtype,
        Index=kernels.index_type(farthest, y.size),
        Z=depth,
        Y=height,
        X=width,
        kBatch=len(x),
        kChannels=x.shape[-1],
        kFeatures=features,
        kSpan=w.shape[-2],
        kGroupChannels=group_channels,
        kGroupFeatures=features // conv.groups,
        kScales=counts.scale,
        kBiases=counts.bias,
        kResidualScales=counts.residual_scale,
        kHasResidual=terms.residual is not None,
        kActivation=kernels.enumerator("Activation", function.kind),
        kCoef=function.coef,
        **first,
    )[0]

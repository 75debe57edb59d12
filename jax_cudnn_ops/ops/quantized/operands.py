"""Eight-bit operands in the forms that the tensor cores take, on cuDNN or on our kernel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.core import BFLOAT16, FLOAT16, FLOAT32
from jax_cudnn_ops.ops.common.shapes import round_up
from jax_cudnn_ops.ops.convolution import stem
from jax_cudnn_ops.ops.convolution.reference import Convolution
from jax_cudnn_ops.ops.quantized.reference import EIGHT_BITS, FLOAT8, Terms
from jax_cudnn_ops.runtime import device

STORED = (*EIGHT_BITS, BFLOAT16, FLOAT16, FLOAT32)
"""What the float32 steps after the sums read and write."""
TILE, _GROUP_TILE = 16, 4  # Input channels: for the fastest kernels, and for any with groups.


def lacks(dtype: np.dtype) -> str | None:
    capability = device.target().compute_capability
    if dtype == FLOAT8 and capability and capability < 8.9:
        return f"FP8 needs compute capability 8.9, not {capability}"
    return None


def has_thin_groups(conv: Convolution, w: Any) -> bool:
    """On most of these, cuDNN is slower even than the reference."""
    return conv.groups > 1 and w.shape[-2] < TILE


def storable(x: Array) -> Array:
    return x if x.dtype in STORED and not lacks(x.dtype) else x.astype(FLOAT32)


def storable_terms(terms: Terms) -> Terms:
    residual = None if terms.residual is None else storable(terms.residual)
    per_band = jax.tree.map(lambda a: a.astype(FLOAT32), terms._replace(residual=None))
    return per_band._replace(residual=residual)


def arrange(x: Array, w: Array, conv: Convolution) -> tuple[Array, Array, Convolution]:
    """The same convolution, with channels that fill the tiles."""
    if conv.groups == 1 and stem.is_stem(conv.window, w.shape, w.dtype):
        unfolded = dataclasses.replace(conv, window=stem.unfold_window(conv.window))
        image = stem.unfold_image(x, conv.window)
        return image, stem.unfold_kernel(w), unfolded
    channels = w.shape[-2]
    if missing := round_up(channels, TILE if conv.groups == 1 else _GROUP_TILE) - channels:
        grouped = x.reshape(*x.shape[:-1], conv.groups, channels)
        x = lengthen(grouped, -1, missing).reshape(*x.shape[:-1], -1)
        w = lengthen(w, -2, missing)
    return x, w, conv


def lengthen(x: Array, axis: int, zeros: int) -> Array:
    return jnp.pad(x, [(0, zeros * (each == axis % x.ndim)) for each in range(x.ndim)])

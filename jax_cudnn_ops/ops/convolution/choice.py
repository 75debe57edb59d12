"""Which convolutions `"auto"` takes from XLA.

XLA calls cuDNN too, and fuses a bias and a relu into the call, so a plain convolution is a tie at
best. We win where XLA recasts a gradient as a convolution that cuDNN runs badly, on a stem, and
where we fuse more.
"""

import math
from typing import NamedTuple

import numpy as np

from jax_cudnn_ops.core import Backend, Need, Shape, patches
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.convolution import cudnn, stem
from jax_cudnn_ops.ops.convolution.reference import Convolution


class Case(NamedTuple):
    conv: Convolution
    batch: int
    kernel: Shape
    dtype: np.dtype
    is_transposed: bool = False
    addends: int = 0  # Of a bias and a residual.

    @property
    def channels(self) -> int:
        return self.kernel[-2] * self.conv.groups

    def too_small(self, exponent: int) -> str | None:
        window = self.conv.window
        x = math.prod(window.sizes) * self.channels
        y = math.prod(window.output_sizes) * self.kernel[-1]
        return sizes.too_few(self.batch * max(x, y), exponent)


def _slower_anywhere(case: Case) -> str | None:
    is_stem = stem.is_stem(case.conv.window, case.kernel, case.dtype)
    if is_stem and case.conv.groups == 1 and not case.is_transposed:
        return case.too_small(24)
    # XLA fuses two addends only if their sum is rounded twice.
    is_aligned = cudnn.is_aligned(case.conv, case.kernel, case.dtype)
    if case.addends == 2 and case.dtype.itemsize == 2 and is_aligned:
        return case.too_small(19)
    return _AS_FAST


def _slower_gradient(case: Case) -> str | None:
    window = case.conv.window
    rank, taps = len(window.shape), max(window.shape)
    is_strided, is_dilated = max(window.strides) > 1, taps > 1 and max(window.dilation) > 1
    if case.conv.groups == 1:
        takes_patches = window.shape == window.strides and min(window.shape) >= 8
        if is_dilated or (case.is_transposed and is_strided):
            return case.too_small(19)
        if (rank == 3 and min(window.shape) > 1) or (takes_patches and case.channels <= 4):
            return case.too_small(21)
    elif case.kernel[-2] == 1:
        if is_dilated or (rank == 1 and case.channels >= 128):
            return case.too_small(20)
        if is_strided and taps <= 5:
            return case.too_small(22)
    return _AS_FAST


_AS_FAST = "XLA's own call to cuDNN is as fast on this kind of convolution"
BACKENDS = (
    Backend("cudnn", unsupported=patches.of_products, slower=_slower_anywhere),
    Backend("cudnn", unsupported=patches.of_products, slower=_slower_gradient, needs=Need.GRADIENT),
)

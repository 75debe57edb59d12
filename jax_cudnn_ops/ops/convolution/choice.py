"""Which convolutions `"auto"` takes from XLA.

XLA calls cuDNN too, and fuses a bias and a relu into the call, so a plain convolution is a tie at
best. We win where XLA recasts a gradient as a convolution that cuDNN runs badly, on a stem, and
where we fuse more. cuDNN is far from the memory floor on depthwise ones, which have our kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jax_cudnn_ops.core import Backend, Context, Need, Shape, choose, patches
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

    @property
    def is_depthwise(self) -> bool:
        return self.kernel[-2] == 1 < self.conv.groups

    def too_small(self, exponent: int) -> str | None:
        window = self.conv.window
        x = math.prod(window.sizes) * self.channels
        y = math.prod(window.output_sizes) * self.kernel[-1]
        return sizes.too_few(self.batch * max(x, y), exponent)


def _unsupported_kernel(case: Case) -> str | None:
    if case.kernel[-2] != 1:
        side = "output" if case.is_transposed else "input"
        return f"our kernels take one {side} channel in each group, not {case.kernel[-2]}"
    return patches.of_products(case)


def _slower_kernel(case: Case) -> str | None:
    if math.prod(case.conv.window.shape) == 1:
        return "XLA can fuse a window of one pixel with its neighbours"
    if case.kernel[-1] > 8 * case.conv.groups:
        return "with over 8 filters for a channel, it is a matrix product"
    return case.too_small(18)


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
    return _AS_FAST


_AS_FAST = "XLA's own call to cuDNN is as fast on this kind of convolution"
CUDNN = (
    Backend("cudnn", unsupported=patches.of_products, slower=_slower_anywhere),
    Backend("cudnn", unsupported=patches.of_products, slower=_slower_gradient, needs=Need.GRADIENT),
)
NATIVE = (Backend("native", unsupported=_unsupported_kernel, slower=_slower_kernel),)


def choose_for(
    op: str, implementation: str | None, operands: Sequence[Array], case: Case
) -> Context:
    """Under an ambient `"native"`, a convolution that is not depthwise is an op with no kernel."""
    has_kernel = case.is_depthwise or implementation == "native"
    return choose(op, implementation, NATIVE + CUDNN if has_kernel else CUDNN, operands, case)

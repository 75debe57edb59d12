"""The convolutions and `im2col`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax

import jax_cudnn_ops as jco
from benchmarks.layer import BOTH, HALF, Layer, Shape, cases, functional
from benchmarks.measure import Case


def numbers(rank: int, channels_first: bool = False) -> tuple[str, str, str]:
    spatial = "DHW"[-rank:]
    data = f"NC{spatial}" if channels_first else f"N{spatial}C"
    return data, f"{spatial}IO", data


def conv(
    name: str,
    x: Shape,
    kernel: Shape,
    *,
    stride: int = 1,
    dilation: int = 1,
    relu: bool = False,
    **options: Any,
) -> Layer:
    rank, first = len(kernel) - 2, name.endswith("first")
    groups = x[1 if first else -1] // kernel[-2]
    padding = [size // 2 * dilation for size in kernel[:rank]]

    def ours(x, w, bias=None):
        geometry = dict(
            strides=stride, padding=padding, dilation=dilation, groups=groups, channels_first=first
        )
        return jco.conv(x, w, bias, activation="relu" if relu else None, **geometry)

    def xla(x, w, bias=None):
        geometry = (stride,) * rank, [(p, p) for p in padding], None, (dilation,) * rank
        y = lax.conv_general_dilated(x, w, *geometry, numbers(rank, first), groups)
        return jax.nn.relu(y + bias) if relu else y

    def in_torch(x, w, bias=None):
        f = getattr(functional, f"conv{rank}d")
        y = f(x, w.movedim((-1, -2), (0, 1)), bias, stride, padding, dilation, groups)
        return y.relu_() if relu else y

    options["is_accelerated"] = dilation > 1
    return Layer(name, [x], [kernel, kernel[-1:]][: 1 + relu], ours, xla, in_torch, **options)


def conv_transpose(name: str, x: Shape, kernel: Shape, stride: int, layout: str) -> Layer:
    """The kernel is in the form of Flax's `ConvTranspose`."""
    axes = tuple(range(len(kernel) - 2))

    def ours(x, w):
        return jco.conv_transpose(x, jnp.flip(w, axes).swapaxes(-1, -2), strides=stride)

    def xla(x, w):
        layer = linen.ConvTranspose(kernel[-1], kernel[:-2], [stride] * len(axes), use_bias=False)
        return layer.apply({"params": {"kernel": w}}, x)

    def in_torch(x, w):
        f, w = getattr(functional, f"conv_transpose{len(axes)}d"), w.flip(axes)
        y = f(x, w.movedim((-2, -1), (0, 1)), None, stride, (kernel[0] - stride) // 2)
        return y[(..., *(slice(size * stride) for size in x.shape[2:]))]

    return Layer(
        f"conv_transpose/{name}", [x], [kernel], ours, xla, in_torch, layout, is_accelerated=True
    )


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    maps, forward = (128, 56, 56, 64), dict(relu=True, training=False)
    yield conv_transpose("3d", (1, 64, 64, 32, 64), (3, 3, 3, 64, 1), 2, "last"), HALF
    yield conv_transpose("1d", (16, 2048, 256), (16, 256, 128), 8, "first"), HALF
    yield conv_transpose("2d", (32, 32, 32, 256), (4, 4, 256, 128), 2, "first"), HALF
    yield conv("conv/dilated-1d", (16, 8192, 128), (3, 128, 128), dilation=3), HALF
    yield conv("conv/dilated-2d", (16, 64, 64, 256), (3, 3, 256, 256), dilation=2), HALF
    yield conv("conv/3d", (2, 32, 64, 64, 64), (3, 3, 3, 64, 64), torch_layout="first"), HALF
    yield conv("conv/3x3-relu", maps, (3, 3, 64, 64), relu=True), BOTH
    yield conv("conv/3x3", (8, 28, 28, 64), (3, 3, 64, 64)), ["float64"]
    yield conv("conv/stem", (64, 224, 224, 3), (7, 7, 3, 64), stride=2), HALF
    yield conv("conv/first", (128, 64, 56, 56), (3, 3, 64, 64), torch_layout=None), HALF
    yield conv("conv_forward/3x3", maps, (3, 3, 64, 64), **forward), HALF
    yield conv("conv_forward/1x1", maps, (1, 1, 64, 256), **forward), HALF
    yield conv("conv_forward/stem", (64, 224, 224, 3), (7, 7, 3, 64), stride=2, **forward), HALF
    patches = partial(lax.conv_general_dilated_patches, dimension_numbers=numbers(2))
    im2col = partial(jco.im2col, window_shape=(3, 3)), lambda x: patches(x, (3, 3), (1, 1), "VALID")
    yield Layer("im2col/3x3", [(16, 56, 56, 64)], [], *im2col), HALF


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)

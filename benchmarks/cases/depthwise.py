"""Depthwise convolutions."""

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.cases.convolution import conv
from benchmarks.layer import HALF, SINGLE, Layer, Shape, cases
from benchmarks.measure import Case


def depthwise(name: str, x: Shape, size: int, **options: Any) -> Layer:
    kernel, layout = (*[size] * (len(x) - 2), 1, x[-1]), "last" if len(x) == 4 else "first"
    name = f"depthwise_conv/{name}"
    return conv(name, x, kernel, torch_layout=layout, reads=1, **options)


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    yield depthwise("4", (8, 4096, 2048), 4), HALF
    yield depthwise("31", (32, 500, 512), 31), HALF
    yield depthwise("5", (32, 500, 512), 5), SINGLE
    yield depthwise("3x3", (128, 56, 56, 144), 3), HALF
    yield depthwise("3x3-dilated", (32, 56, 56, 144), 3, dilation=2), HALF
    yield depthwise("5x5-strided", (128, 56, 56, 144), 5, stride=2), HALF
    yield depthwise("7x7", (128, 56, 56, 96), 7), HALF
    yield depthwise("7x7", (64, 28, 28, 192), 7), SINGLE
    yield depthwise("7x7-forward", (128, 56, 56, 96), 7, relu=True, training=False), HALF
    yield depthwise("3x3x3", (4, 16, 56, 56, 64), 3), HALF


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)

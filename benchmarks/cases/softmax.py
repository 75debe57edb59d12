"""Softmax."""

from collections.abc import Iterator, Sequence

import jax

import jax_cudnn_ops as jco
from benchmarks.layer import HALF, Layer, cases
from benchmarks.measure import Case


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    for rows, size in [(16384, 4096), (2048, 50257)]:
        functions = jco.softmax, jax.nn.softmax, lambda x: x.softmax(-1)
        yield Layer(f"softmax/{size}", [(rows, size)], [], *functions, None), HALF


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)

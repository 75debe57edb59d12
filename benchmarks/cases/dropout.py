"""Dropout."""

from collections.abc import Iterator, Sequence

import jax
from flax import linen

import jax_cudnn_ops as jco
from benchmarks.layer import SINGLE, Layer, cases
from benchmarks.measure import Case


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    yield (
        Layer(
            "dropout/last",
            [(64, 56, 56, 256)],
            [],
            lambda x: jco.dropout(jax.random.key(0), x, 0.1),
            lambda x: linen.Dropout(0.1).apply({}, x, False, jax.random.key(0)),
            training=False,
        ),
        SINGLE,
    )


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)

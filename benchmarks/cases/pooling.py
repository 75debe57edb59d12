"""The pools."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
from flax import linen

import jax_cudnn_ops as jco
from benchmarks.layer import HALF, Layer, cases, functional
from benchmarks.measure import Case


def pool(name: str, size: int, *, training: bool = True) -> Layer:
    op, first, padding = name.split("/")[0], name.endswith("first"), (size - 1) // 2
    window = dict(window_shape=(size, size), strides=(2, 2), padding=[(padding, padding)] * 2)
    xla = partial(getattr(linen, op), **window)
    return Layer(
        name,
        [(128, 64, 112, 112) if first else (128, 112, 112, 64)],
        [],
        partial(getattr(jco, op), channels_first=first, **window),
        (lambda x: jax.vmap(xla)(x[..., None])[..., 0]) if first else xla,
        lambda x: getattr(functional, f"{op}2d")(x, size, 2, padding),
        None if first else "last",
        training,
        reads=1,
        is_accelerated=True,
        has_kernel=True,
    )


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    for op in ("max_pool", "avg_pool"):
        for variant, size in [("3x3", 3), ("2x2", 2), ("first", 3)]:
            yield pool(f"{op}/{variant}", size), HALF
    yield pool("max_pool/forward", 3, training=False), HALF


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)

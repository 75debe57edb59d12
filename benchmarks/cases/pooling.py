"""The pools."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
from flax import linen

import jax_cudnn_ops as jco
from benchmarks.layer import BOTH, EITHER, HALF, NATIVE, Layer, cases, functional
from benchmarks.measure import Case


def pool(name: str, size: int, stride: int = 2, *, training: bool = True) -> Layer:
    op, first, padding = name.split("/")[0], name.endswith("first"), (size - 1) // 2
    window = dict(
        window_shape=(size, size), strides=(stride, stride), padding=[(padding, padding)] * 2
    )
    xla = partial(getattr(linen, op), **window)
    return Layer(
        name,
        [(128, 64, 112, 112) if first else (128, 112, 112, 64)],
        [],
        partial(getattr(jco, op), channels_first=first, **window),
        (lambda x: jax.vmap(xla)(x[..., None])[..., 0]) if first else xla,
        lambda x: getattr(functional, f"{op}2d")(x, size, stride, padding),
        None if first else "last",
        training,
        reads=1,
        is_accelerated=True,
        backends=EITHER,
    )


def adaptive(op: str) -> Layer:
    """JAX has no such pool, so the peer is the reference."""
    ours = partial(getattr(jco, op), size=(24, 24))
    return Layer(
        f"{op}/65-to-24",
        [(64, 65, 65, 256)],
        [],
        ours,
        partial(ours, implementation="xla"),
        lambda x: getattr(functional, f"{op}2d")(x, 24),
        reads=1,
        backends=NATIVE,
    )


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    for op in ("max_pool", "avg_pool"):
        for variant in ("3x3", "first"):
            yield pool(f"{op}/{variant}", 3), HALF
        for size in (2, 5):
            yield pool(f"{op}/{size}x{size}", size), BOTH
            yield pool(f"{op}/{size}x{size}-stride1", size, 1), BOTH
        yield adaptive(f"adaptive_{op}"), HALF
    yield pool("max_pool/forward", 3, training=False), HALF


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)

"""Resizing of images and volumes."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax

import jax_cudnn_ops as jco
from benchmarks.layer import HALF, NATIVE, SINGLE, Layer, Shape, cases, functional
from benchmarks.measure import Case


def resize(name: str, shape: Shape, factor: float, method: str, *, first: bool = False) -> Layer:
    size = tuple(max(1, round(factor * n)) for n in (shape[2:] if first else shape[1:-1]))

    def plain(x):
        return jax.image.resize(
            x, (*x.shape[:2], *size) if first else (len(x), *size, x.shape[-1]), method
        )

    def in_torch(x):
        """Its cubic is JAX's only with antialiasing."""
        if method == "nearest":
            return functional.interpolate(x, size, mode="nearest-exact")
        mode = ("", "bi", "tri")[len(size) - 1] + method
        return functional.interpolate(x, size, mode=mode, antialias=factor < 1 or method == "cubic")

    ours = partial(jco.resize, size=size, method=method, channels_first=first)
    layout = None if first else "last"
    return Layer(
        f"resize/{name}", [shape], [], ours, plain, in_torch, layout, reads=1, backends=NATIVE
    )


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    yield resize("linear-up-4", (8, 128, 128, 150), 4, "linear"), SINGLE
    yield resize("linear-down-4", (64, 1024, 1024, 3), 1 / 4, "linear"), SINGLE
    yield resize("cubic-up-2", (64, 256, 256, 3), 2, "cubic"), SINGLE
    yield resize("linear-up-2", (16, 64, 64, 256), 2, "linear"), HALF
    yield resize("nearest-up-2", (16, 64, 64, 320), 2, "nearest"), HALF
    yield resize("linear-up-2-volume", (2, 48, 48, 48, 64), 2, "linear"), HALF
    yield resize("linear-up-2-first", (16, 256, 64, 64), 2, "linear", first=True), SINGLE


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)

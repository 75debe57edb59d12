"""Cases of the ops on one large image, each written with this library, in JAX and in PyTorch."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import jax

from benchmarks.measure import Case, Function, scaled

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 1e-2}


@partial(jax.jit, static_argnums=(1, 2, 3))
def uniform(seed: int, shape: tuple[int, ...], dtype: str, positive: bool) -> jax.Array:
    x = jax.random.uniform(jax.random.key(seed), shape, minval=0 if positive else -2, maxval=3)
    return x.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    shapes: list[tuple[int, ...]]
    ours: Function
    xla: Function
    torch: Function | None = None
    read: float = 1.0
    positive: bool = False

    def case(self, variant: str, dtype: str) -> Case:
        return Case(
            f"{self.name}/{variant}/{dtype}",
            lambda: [
                uniform(i, shape, dtype, self.positive) for i, shape in enumerate(self.shapes)
            ],
            self.ours,
            {"xla": self.xla},
            self.torch and (lambda *tensors: partial(self.torch, *tensors)),
            TOLERANCES[dtype],
            self.read,
        )


def image_shape(batch: int, bands: int, axis: int) -> tuple[int, ...]:
    return (batch, 56, 56, bands) if axis == 3 else (batch, bands, 56, 56)


def batch_size(scale: float) -> int:
    return scaled(64, scale)


def cases(variants: Mapping[str, Iterable[Op]]) -> Iterator[Case]:
    """Names are `op/variant/dtype`."""
    for variant, ops in variants.items():
        yield from (op.case(variant, dtype) for op in ops for dtype in ("float32", "bfloat16"))

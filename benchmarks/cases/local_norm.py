"""The norms over a neighbourhood."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import jax_cudnn_ops as jco
from benchmarks.layer import SINGLE, Layer, Shape, cases, functional
from benchmarks.measure import Case


def local_energy(x: jax.Array, window: Shape) -> jax.Array:
    sums = lax.reduce_window(x * x, 0.0, lax.add, window, (1,) * x.ndim, "SAME")
    return x / (1 + 1e-4 * sums / jnp.prod(jnp.array(window))) ** 0.75


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    lrn = partial(jco.local_response_norm, size=5), partial(local_energy, window=(1, 1, 1, 5))
    in_torch = functional and partial(functional.local_response_norm, size=5)
    yield (
        Layer("local_response_norm/last", [(128, 55, 55, 96)], [], *lrn, in_torch, "first"),
        SINGLE,
    )
    divisive = partial(jco.divisive_norm, size=5), partial(local_energy, window=(1, 5, 5, 1))
    yield Layer("divisive_norm/last", [(32, 55, 55, 96)], [], *divisive), SINGLE


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)

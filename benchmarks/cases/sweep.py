"""Seeded random programs: one op between elementwise neighbours, under the default and in JAX."""

import dataclasses
from collections.abc import Callable, Iterator

import jax

from benchmarks.cases import draws
from benchmarks.layer import Layer
from benchmarks.measure import Case, Function

COUNT = 100
NEIGHBOURS = {"affine": lambda x: 0.5 * x + 1, "relu": jax.nn.relu, "silu": jax.nn.silu}


def between(layer: Layer, before: Function, after: Function) -> Layer:
    def wrap(f: Function) -> Function:
        return lambda x, *rest: after(f(before(x), *rest))

    return dataclasses.replace(layer, ours=wrap(layer.ours), xla=wrap(layer.xla))


def draw(family: Callable[[draws.Dice], Layer], dice: draws.Dice) -> tuple[Layer, str]:
    """A training step, or one time in four a forward pass, and its dtype."""
    layer = dataclasses.replace(family(dice), training=dice.random() < 0.75)
    is_single = family in (draws.warp, draws.ctc) or dice.random() < 0.5
    return layer, "float32" if is_single else "bfloat16"


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `sweep/seed-program/dtype`. The families take turns."""
    for seed in range(COUNT):
        dice = draws.Dice(seed)
        layer, dtype = draw(draws.DRAWS[seed % len(draws.DRAWS)], dice)
        before, after = dice.choices(list(NEIGHBOURS), k=2)
        name = draws.label(seed, before, layer.name, after, *["forward"] * (not layer.training))
        layer = between(layer, NEIGHBOURS[before], NEIGHBOURS[after])
        yield dataclasses.replace(layer, name=f"sweep/{name}").duel(dtype, scale)

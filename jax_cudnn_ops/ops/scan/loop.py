"""`Loop`: a scan over flat lists of arrays, its reference, and the loops that are made from it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jax_cudnn_ops.core import functions

Arrays = list[Array]
Step = Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]
"""From `(consts, carry, xs)` to `(carry, ys)`: one step of a loop, or all of them."""


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """It is hashed by identity, so whatever makes one is cached.

    Attributes:
        body: a `Step`, flattened.
        num_consts: the operands that are the same in every step.
        num_carry: those that pass from one step to the next.
        length: the number of steps.
        reverse: as in `lax.scan`.
        unroll: likewise.
        axis: where `xs` and `ys` have their steps, if they have so many other axes.
        is_linear: whether each element of the first carry is an affine function of its last value,
            and any other carry only adds things up.
        is_unrolled: whether each step is a run of another loop's.
        is_derived: whether it is a pass of another loop's derivative.
    """

    body: ClosedJaxpr
    num_consts: int
    num_carry: int
    length: int
    reverse: bool = False
    unroll: int = 1
    axis: int = 0
    is_linear: bool = False
    is_unrolled: bool = False
    is_derived: bool = False

    def __str__(self) -> str:
        return f"{self.length}x{len(self.body.eqns)}"  # Keeps printed jaxprs short.

    def operands(self, flat: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.num_consts + self.num_carry
        return list(flat[: self.num_consts]), list(flat[self.num_consts : end]), list(flat[end:])

    def results(self, flat: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(flat[: self.num_carry]), list(flat[self.num_carry :])

    @property
    def types(self) -> tuple[list[Any], list[Any], list[Any]]:
        """Of one step's operands."""
        return self.operands(self.body.in_avals)

    @property
    def stream_bytes(self) -> int:
        """Of one step's `xs` and `ys`."""
        return count_bytes([*self.types[2], *self.results(self.body.out_avals)[1]])

    def step(self, consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        found = jaxpr_as_fun(self.body)(*consts, *carry, *xs)
        return self.results(list(map(jnp.asarray, found)))

    def steps_axis(self, stacked: Any) -> int:
        return min(self.axis, stacked.ndim - 1)

    def with_step(self, step: Step, consts: Any, carry: Any, xs: Any, **changes: Any) -> "Loop":
        """A loop like this one, of a step that takes these types."""
        body = jax.make_jaxpr(step)(consts, carry, xs)
        counts: dict[str, Any] = dict(num_consts=len(consts), num_carry=len(carry))
        return dataclasses.replace(self, body=body, **counts, **changes)


def count_bytes(types: Iterable[Any]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in types)


def with_weak_type(x: Array, is_weak: bool) -> Array:
    if jax.typeof(x).weak_type == is_weak:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=is_weak, sharding=None)


def of_equation(eqn: JaxprEqn) -> Loop:
    """JAX's releases count a scan's operands in different ways, so this goes by their ranks."""
    body = eqn.params["jaxpr"]

    def count_unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        ranks = (
            (getattr(x.aval, "ndim", 0), getattr(y, "ndim", 0))
            for x, y in zip(outside, inside, strict=True)
        )
        return sum(a == b for a, b in ranks)

    num_carry = count_unstacked(eqn.outvars, body.out_avals)
    num_consts = count_unstacked(eqn.invars, body.in_avals) - num_carry
    how = (eqn.params[name] for name in ("length", "reverse", "unroll"))
    return _interned(body, num_consts, num_carry, *how)


_interned = functions.cached(Loop)


def reference(
    consts: Arrays, init: Arrays, xs: Arrays, *, loop: Loop, step: Step | None = None
) -> tuple[Arrays, Arrays]:
    xs = [jnp.moveaxis(x, loop.steps_axis(x), 0) for x in xs]
    body = functools.partial(step or loop.step, consts)
    carry, ys = lax.scan(body, init, xs, loop.length, loop.reverse, loop.unroll)
    return carry, [jnp.moveaxis(y, 0, loop.steps_axis(y)) for y in ys]


def in_runs(loop: Loop, size: int, whole_runs: Step, rest: Callable[..., Any]) -> Step:
    """The loop, with each `size` steps of `xs` and `ys` as a run, on an axis after the runs'.

    `rest` is called as `reference` is, for the last steps if they do not fill a run.
    """
    runs, left = divmod(loop.length, size)
    start = left if loop.reverse else 0

    def part(x: Array, first: int, count: int) -> Array:
        return lax.slice_in_dim(x, first, first + count, axis=loop.steps_axis(x))

    def divided(x: Array) -> Array:
        axis = loop.steps_axis(x)
        return part(x, start, runs * size).reshape(
            *x.shape[:axis], runs, size, *x.shape[axis + 1 :]
        )

    def run(consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        carry, ys = whole_runs(consts, init, list(map(divided, xs)))
        ys = [lax.collapse(y, axis, axis + 2) for y in ys for axis in [min(loop.axis, y.ndim - 2)]]
        if not left:
            return carry, ys
        xs = [part(x, 0 if loop.reverse else runs * size, left) for x in xs]
        carry, last = rest(consts, carry, xs, loop=_shortened(loop, left))
        pairs = zip(last, ys, strict=True) if loop.reverse else zip(ys, last, strict=True)
        return carry, [jnp.concatenate(pair, loop.steps_axis(pair[0])) for pair in pairs]

    return run


@functions.cached
def _shortened(loop: Loop, length: int) -> Loop:
    return dataclasses.replace(loop, length=length)


def run_size(length: int, about: int) -> int:
    """A size near that which leaves no steps over, if there is one."""
    sizes = sorted(range(-(-about // 2), about + about // 2), key=lambda n: abs(n - about))
    return next((size for size in sizes if length % size == 0), about)

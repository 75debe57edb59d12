"""`explain`: which implementation each op of a function takes, and why."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Decision:
    op: str
    shapes: tuple[tuple[int, ...], ...]
    implementation: str
    reason: str


class Explanation(tuple[Decision, ...]):
    """Decisions in the order of tracing. Prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no jax_cudnn_ops calls"
        rows = [("op", "shapes", "on a GPU", "reason")]
        rows += [(d.op, " ".join(map(str, d.shapes)), d.implementation, d.reason) for d in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Log:
    """Hashed by identity, so that each `explain` traces jitted functions anew."""

    def __init__(self) -> None:
        self.decisions: list[Decision] = []


active_log = jax.make_user_context(None)


def explain(f: Callable[..., Any], *args: Any) -> Explanation:
    """Says which implementation each op in `f(*args)` takes on a GPU, without running it.

    Args:
        f: any function that JAX can trace. A jitted function inside it is listed once for each
            set of shapes that it is called with.
        *args: its arguments. A `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        A printable sequence. Each entry has `.op`, `.shapes`, `.implementation` and `.reason`.

    Examples:
        >>> (entry,) = jco.explain(jco.band_mean, jnp.ones((2, 4, 4, 8)))
        >>> entry.op, entry.shapes, entry.implementation
        ('band_mean', ((2, 4, 4, 8),), 'cudnn')
    """
    leaves, structure = jax.tree.flatten(args)
    array_types = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    def call(traced: dict[int, jax.Array]) -> None:
        f(*jax.tree.unflatten(structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]))

    log = Log()
    with active_log(log):
        jax.eval_shape(call, arrays)
    return Explanation(log.decisions)

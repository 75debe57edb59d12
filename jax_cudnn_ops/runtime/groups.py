"""Divides a call into groups: for the devices that share it, and to stay within cuDNN's limits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from jax_cudnn_ops.core import UnsupportedError

MAX_ELEMENTS = 2**31 - 1
"""The most that one cuDNN tensor holds."""
MAX_BATCH = 65_535
"""The most items that every layer routine takes."""


def check_size(*arrays: Any) -> None:
    if any(math.prod(x.shape) > MAX_ELEMENTS for x in arrays):
        raise UnsupportedError("cuDNN takes under 2^31 elements at once")


def map_groups(
    kernel: Callable[..., Any],
    operands: Sequence[Array],
    *,
    shards: int,
    elements: int,
    most_rows: int = MAX_ELEMENTS,
) -> Any:
    """Applies `kernel` to equal slices of the leading axis, and stacks the results.

    Args:
        kernel: takes one slice of each operand. One whose leading axis is 1 goes to every slice.
        operands: arrays of at least one axis.
        shards: a divisor of the leading axis. Each of that many devices gets whole slices.
        elements: the size of the largest tensor before slicing.
        most_rows: the longest slice that `kernel` takes.
    """
    rows = max(x.shape[0] for x in operands)
    groups = _count_groups(rows, shards, min(most_rows, MAX_ELEMENTS * rows // elements))
    return _in_groups(kernel, operands, groups)


def map_items(
    kernel: Callable[..., Any],
    operands: Sequence[Array],
    result_item_size: int = 0,
    *,
    shards: int = 1,
    most_rows: int = MAX_BATCH,
) -> Any:
    """`kernel(*operands)` on each shard, in parts of the batch if it is past cuDNN's limits."""
    elements = max(len(operands[0]) * result_item_size, *(x.size for x in operands))
    parts = map_groups(kernel, operands, shards=shards, elements=elements, most_rows=most_rows)
    return jax.tree.map(lambda y: lax.collapse(y, 0, 2), parts)


def map_shards(kernel: Callable[..., Any], operands: Sequence[Array], *, shards: int) -> Any:
    """`kernel(*operands)` on each shard of the batch, for our kernels, which take any size."""
    return jax.tree.map(lambda y: lax.collapse(y, 0, 2), _in_groups(kernel, operands, shards))


def _in_groups(kernel: Callable[..., Any], operands: Sequence[Array], groups: int) -> Any:
    if groups == 1:
        return jax.tree.map(lambda y: y.reshape(1, *y.shape), kernel(*operands))
    sliced = [x.reshape(groups, -1, *x.shape[1:]) if x.shape[0] > 1 else x for x in operands]
    return jax.vmap(kernel, [0 if x.shape[0] > 1 else None for x in operands])(*sliced)


def _count_groups(rows: int, shards: int, most_rows: int) -> int:
    if most_rows == 0:
        raise UnsupportedError("cuDNN takes under 2^31 elements at once, and one row holds more")
    fewest = shards * -(-rows // (shards * most_rows))
    # Each group is a launch of its own, so a fine division would be slower than the reference.
    for groups in range(fewest, min(rows, 64 * fewest) + 1, shards):
        if rows % groups == 0:
            return groups
    raise UnsupportedError(
        f"cuDNN takes under 2^31 elements at once, or {most_rows} of these rows, "
        f"and {rows} rows do not divide into such parts"
    )

"""Tells which norm it is, from the factors of its moments and those of its gain and shift."""

import contextlib
from typing import Any, NamedTuple

from jax_cudnn_ops.rewrite import layouts
from jax_cudnn_ops.rewrite.graph import Mismatch, require
from jax_cudnn_ops.rewrite.layouts import Factor, Factors, Layout
from jax_cudnn_ops.rewrite.rules.moments import Inverse


class Kind(NamedTuple):
    """The op takes `x` in `layout`, and parameters that run through `features`."""

    op: str
    layout: Layout
    features: Layout
    axis: Any = -1
    groups: int = 0


def classify(space: Layout, inverse: Inverse, features: Factors, *, has_shift: bool) -> Kind:
    over, is_local = inverse.square.over, not inverse.square.names
    require(over or not is_local)
    is_row = is_local and len(over) == 1 and over[0].low == 1
    if is_row and (features in ((), over) or not inverse.is_centred):
        require(_is_within(features, over) and (inverse.is_centred or not has_shift))
        op = "layer_norm" if inverse.is_centred else "rms_norm"
        return Kind(op, (*_own_axes(space, over[0].high, layouts.size(*space)), over), (over,))
    require(inverse.is_centred)
    if is_local:
        with contextlib.suppress(Mismatch):
            return _of_each_item(space, over, features)
    return _of_the_batch(space, over, features)


def _of_each_item(space: Layout, over: Factors, features: Factors) -> Kind:
    pixels, *rest = over
    if pixels.low > 1:  # The channels come last, and `rest` are those of a group.
        require(not rest or (len(rest) == 1 and rest[0].low == 1))
        is_one_item = pixels.high == layouts.size(*space)
        require(not (is_one_item and all(factor.is_apart_from(over) for factor in features)))
        group = rest[0].high if rest else 1
        return _in_groups(space, features, pixels.high, Factor(1, pixels.low), group)
    inner = [factor for factor in features if factor.low < pixels.high]
    require(inner)
    if inner[-1].low == 1:  # They come last, in one group.
        return _in_groups(space, features, pixels.high, Factor(1, inner[0].high), inner[0].high)
    item = max(pixels.high, inner[0].high)  # They come first, so a group is a row.
    return _in_groups(space, features, item, Factor(inner[-1].low, item), pixels.high)


def _in_groups(space: Layout, features: Factors, item: int, channels: Factor, group: int) -> Kind:
    """`item` and `group` are the distances between two items and between two groups."""
    low, high = channels
    require(item % high == high % group == group % low == 0)
    batch, bands = _axis(item, layouts.size(*space)), _axis(low, high)
    before, after = _own_axes(space, high, item), _own_axes(space, 1, low)
    is_shared = _is_within(features, bands)
    require(is_shared or (before and _is_within(features, layouts.union(batch, bands))))
    return Kind(
        op="instance_norm" if group == low else "group_norm",
        layout=(batch, *before, bands, *after),
        features=(bands,) if is_shared else (batch, bands),
        axis=-1 - len(after),
        groups=high // group,
    )


def _of_the_batch(space: Layout, over: Factors, features: Factors) -> Kind:
    factors = layouts.split(_axis(1, layouts.size(*space)), over)
    kept = tuple(factor for factor in factors if factor.is_apart_from(over))
    require(kept and _is_within(features, kept))
    layout = tuple(a for f in factors for a in ([(f,)] if f in kept else _own_axes(space, *f)))
    places = tuple(i for i, (factor,) in enumerate(layout) if factor in kept)
    return Kind("batch_norm", layout, layouts.pick(layout, places), places)


def _axis(low: int, high: int) -> Factors:
    require(high % low == 0)
    return layouts.joined([Factor(low, high)])


def _own_axes(space: Layout, low: int, high: int) -> Layout:
    """Those that the array has between these bounds, since XLA fuses less across a reshape."""
    return tuple((factor,) for factor in layouts.split(_axis(low, high), *space))


def _is_within(factors: Factors, others: Factors) -> bool:
    return all(factor.is_within(others) for factor in factors)

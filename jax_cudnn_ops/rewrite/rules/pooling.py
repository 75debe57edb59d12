"""Reads `lax`'s windowed maxima and sums, over any axes, as pools."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_cudnn_ops.core import FLOATS, Shape, UnsupportedError
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.common.windows import is_zero
from jax_cudnn_ops.ops.pooling.api import avg_pool, max_pool, sum_pool
from jax_cudnn_ops.rewrite.graph import Graph, dtype_of, require, shape_of
from jax_cudnn_ops.rewrite.matches import Match


def match_maximum(graph: Graph, eqn: JaxprEqn) -> Match:
    require(not graph.is_fixed(eqn.invars[0]))
    return Match("max_pool", eqn.invars, eqn.outvars, _pool, {"pool": max_pool, **eqn.params})


def match_sum(graph: Graph, eqn: JaxprEqn) -> Match:
    """With the division by the window's size, if that is the sums' only use."""
    require(not graph.is_fixed(eqn.invars[0]))  # XLA folds it. Flax counts a window's pixels so.
    division, size = graph.only_reader(eqn.outvars[0], "div"), eqn.params["window_dimensions"]
    pool: Callable[..., Array]
    last, pool = eqn, sum_pool
    if division and graph.constant(division.invars[1]) == math.prod(size):
        last, pool = division, avg_pool
    params, gains = {"pool": pool, **eqn.params}, _has_a_faster_reference(eqn)
    return Match("avg_pool", eqn.invars, last.outvars, _pool, params, is_worthwhile=gains)


def _has_a_faster_reference(eqn: JaxprEqn) -> bool:
    """Where windows lie side by side, our gradient is a broadcast."""
    (x,), window = eqn.invars, eqn.params
    if window["window_dimensions"] != window["window_strides"] or dtype_of(x) not in FLOATS:
        return False
    # Our pools have one axis before the windows and one after. To merge more would gather shards.
    if 1 in window["window_dimensions"][1:-1]:
        return False
    size = math.prod(shape_of(x))
    return is_zero(window["padding"]) and isinstance(size, int) and not sizes.too_few(size, 22)


def match_maximum_gradient(graph: Graph, eqn: JaxprEqn) -> Match:
    window = dict(eqn.params)
    require(window.pop("select_prim") is lax.ge_p)
    return Match("max_pool", eqn.invars, eqn.outvars, _maximum_gradient, window)


def _maximum_gradient(dy: Array, x: Array, **window: Any) -> Array:
    return jax.vjp(lambda x: _pool(x, pool=max_pool, **window), x)[1](dy)[0]


def _pool(
    x: Array,
    *,
    pool: Callable[..., Array],
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Sequence[tuple[int, int]],
    base_dilation: Shape = (1,),
    window_dilation: Shape = (1,),
) -> Array:
    walks = list(zip(window_dimensions, window_strides, map(tuple, padding), strict=True))
    moving = [axis for axis, walk in enumerate(walks) if walk != (1, 1, (0, 0))]
    if not 1 <= len(moving) <= 3:
        raise UnsupportedError("our windows move along 1 to 3 axes")
    if max(*base_dilation, *window_dilation) > 1 or np.min(padding) < 0:
        raise UnsupportedError("it has dilation or negative padding")
    # Axes before those that move are the batch, and those after them the channels. Any between
    # get a window of 1, or where that makes too many axes, join the batch.
    first, last = moving[0], moving[-1]
    between = [axis for axis in range(first, last) if axis not in moving]
    spatial = moving if last - first >= 3 else sorted(moving + between)
    batch = [axis for axis in range(last) if axis not in spatial]
    order = [*batch, *spatial, *range(last + 1, x.ndim)]
    images, channels = x.transpose(order), x.shape[last + 1 :]
    y = pool(
        images.reshape(-1, *(x.shape[axis] for axis in spatial), math.prod(channels)),
        *zip(*(walks[axis] for axis in spatial), strict=True),
    )
    y = y.reshape(*images.shape[: len(batch)], *y.shape[1:-1], *channels)
    return y.transpose(np.argsort(order))

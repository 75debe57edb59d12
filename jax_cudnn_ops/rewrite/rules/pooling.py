"""Reads `lax`'s windowed maxima and sums, over any axes, as pools."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn_ops.core import Shape
from jax_cudnn_ops.ops.pooling.api import avg_pool, max_pool, sum_pool


def division_to_mean(eqn: JaxprEqn, readers: Sequence[JaxprEqn | None]) -> JaxprEqn | None:
    """If `eqn` gives sums whose only use is a division by the window's size, that division."""
    match readers:
        case [JaxprEqn(primitive=lax.div_p, invars=[_, Literal(val=divisor)]) as division]:
            is_sum = eqn.primitive is lax.reduce_window_sum_p
            if is_sum and np.ndim(divisor) == 0:
                size = math.prod(eqn.params["window_dimensions"])
                return division if np.asarray(divisor).item() == size else None
    return None


def _match(
    pool: Callable[..., Array],
    x: Any,
    out: Any,
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Sequence[tuple[int, int]],
    base_dilation: Shape = (1,),
    window_dilation: Shape = (1,),
) -> Callable[[Array], Array] | None:
    walks = list(zip(window_dimensions, window_strides, map(tuple, padding), strict=True))
    moving = [axis for axis, walk in enumerate(walks) if walk != (1, 1, (0, 0))]
    if (
        not 1 <= len(moving) <= 3
        or max(*base_dilation, *window_dilation) > 1
        or np.min(padding) < 0
    ):
        return None
    # Axes before those that move are the batch, and those after them the channels. Any between
    # get a window of 1, or where that makes too many axes, join the batch.
    first, last = moving[0], moving[-1]
    between = [axis for axis in range(first, last) if axis not in moving]
    spatial = moving if last - first >= 3 else sorted(moving + between)
    batch = [axis for axis in range(last) if axis not in spatial]
    order = [*batch, *spatial, *range(last + 1, x.ndim)]

    def replacement(x: Array) -> Array:
        shape = (*(x.shape[axis] for axis in spatial), math.prod(x.shape[last + 1 :]))
        y = pool(
            x.transpose(order).reshape(-1, *shape), *zip(*(walks[a] for a in spatial), strict=True)
        )
        return y.reshape([out.shape[axis] for axis in order]).transpose(np.argsort(order))

    return replacement


def _match_sum(x: Any, out: Any, *, is_mean: bool = False, **window: Any) -> Any:
    return _match(avg_pool if is_mean else sum_pool, x, out, **window)


def _match_maximum_gradient(dy: Any, x: Any, _: Any, *, select_prim: Any, **window: Any) -> Any:
    pool = _match(max_pool, x, dy, **window) if select_prim is lax.ge_p else None
    return None if pool is None else (lambda dy, x: jax.vjp(pool, x)[1](dy)[0])


RULES: dict[str, Callable[..., Any]] = {
    "reduce_window_max": functools.partial(_match, max_pool),
    "reduce_window_sum": _match_sum,
    "select_and_scatter_add": _match_maximum_gradient,
}

"""Division by the energy of a neighbourhood: of channels, or in space."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import (
    Backend,
    BatchOp,
    Context,
    CustomVjp,
    Saved,
    Shape,
    arguments,
    choose,
    sharding,
)
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.settings import Implementation
from jax_cudnn_ops.ops.common import limits
from jax_cudnn_ops.runtime import MAX_ELEMENTS, legacy, map_items

_UNROLL = 9
_LONGEST_TABLE = 256  # Places of a window that the program may hold as a constant.
# cuDNN's LRN keeps a running sum, whose rounding error stays when a large square has left it.
_WIDEST_RANGE = 32


def local_response_norm(
    x: ArrayLike,
    size: int,
    *,
    alpha: ArrayLike = 1e-4,
    beta: ArrayLike = 0.75,
    k: ArrayLike = 1.0,
    axis: int = -1,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `x / (k + alpha / size * sum(x ** 2)) ** beta`, as PyTorch does, in the shape of `x`.

    The sum is over `size` neighbours along `axis`. An even window leans to lower channels.

    Examples:
        >>> print(jco.local_response_norm(jnp.array([1.0, 3.0]), 1, alpha=1, beta=1).round(3))
        [0.5 0.3]
    """
    op = "local_response_norm"
    x = arguments.inexact(arguments.real(op, "x", x))
    band = arguments.axis(op, axis, x.shape)
    energy = _Energy.parse(op, (x.shape[band],), size, alpha, beta, k)
    context = choose(op, implementation, RESPONSE_BACKENDS, [x], energy)

    def normalise(x: Array, traced: dict[str, Any]) -> Array:
        wide = x.astype(accumulator(x.dtype))
        y = _response(wide, energy=dataclasses.replace(energy, **traced), axis=band)
        if context.backend != "xla":
            terms = wide * wide * (energy.alpha / energy.size)
            is_tame = jnp.all(terms <= _WIDEST_RANGE * energy.k, axis=band, keepdims=True)
            shape = math.prod(x.shape[:band]), x.shape[band], math.prod(x.shape[band + 1 :])
            rows = jnp.where(is_tame, wide, 0).reshape(shape)
            tame = _response_norm(rows, context=context, energy=energy).reshape(x.shape)
            y = jnp.where(is_tame, tame, y)
        return y.astype(x.dtype)

    return sharding.keep_sharded(normalise, x, energy.traced)


def divisive_norm(
    x: ArrayLike,
    size: int,
    *,
    means: ArrayLike | None = None,
    alpha: ArrayLike = 1e-4,
    beta: ArrayLike = 0.75,
    k: ArrayLike = 1.0,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `x / (k + alpha / size ** d * sum((x - mean) ** 2)) ** beta`, as cuDNN defines it.

    Args:
        x: `(N, *spatial, C)`, with `d` spatial axes, from 1 to 3.
        size: the window's size on each axis. The sum skips what lies outside `x`, and an even
            window leans to higher places.
        means: broadcasts to `x`. A window takes the one at its centre. By default zero.
        channels_first: whether the arrays are `(N, C, *spatial)`.

    Examples:
        >>> print(jco.divisive_norm(jnp.ones((1, 3, 1)), 3, alpha=3, beta=1, k=2)[0, :, 0].round(3))
        [0.25 0.2  0.25]
    """
    op = "divisive_norm"
    x = arguments.inexact(arguments.real(op, "x", x))
    if not 3 <= x.ndim <= 5:
        raise ValueError(
            f"{op}: x must have a batch, 1 to 3 spatial axes and channels, got {x.shape}. "
            "Add axes of size 1 for those it lacks."
        )
    has_means = means is not None
    means = arguments.real(op, "means", means if has_means else 0.0)
    if arguments.broadcast_shape(op, [x, means]) != x.shape:
        raise ValueError(
            f"{op}: means must broadcast to x {x.shape}, got {means.shape}. Pass one per place."
        )
    at = 1 if arguments.flag(op, "channels_first", channels_first) else -1
    energy = _Energy.parse(op, x.shape[2:] if at == 1 else x.shape[1:-1], size, alpha, beta, k)
    context = choose(op, implementation, DIVISIVE_BACKENDS, [x], energy)

    def normalise(x: Array, means: Array, traced: dict[str, Any]) -> Array:
        operands = [
            jnp.moveaxis(jnp.broadcast_to(a, x.shape).astype(accumulator(x.dtype)), at, 1)
            for a in sharding.vary_together([x, means])
        ]
        given = dataclasses.replace(energy, **traced)
        y = _divisive_norm(*operands, context=context, energy=given, has_means=has_means)
        return jnp.moveaxis(y, 1, at).astype(x.dtype)

    return sharding.keep_sharded(normalise, x, means, energy.traced)


@dataclasses.dataclass(frozen=True)
class _Energy:
    """The checked parameters. They belong to a primitive only if none is traced."""

    size: int
    alpha: float | Array
    beta: float | Array
    k: float | Array

    @classmethod
    def parse(cls, op: str, sizes: Shape, size: Any, *factors: Any) -> "_Energy":
        named = zip(("alpha", "beta", "k"), factors, strict=True)
        size = arguments.integer(op, "size", size, minimum=1)
        limits.check_window(op, "size", (size,) * len(sizes), sizes)
        return cls(size, *(arguments.coefficient(op, *pair) for pair in named))

    @property
    def traced(self) -> dict[str, Any]:
        return arguments.traced(alpha=self.alpha, beta=self.beta, k=self.k)

    def divide(self, x: Array, squares: Array, rank: int) -> Array:
        """By the sums of `squares` over windows of `rank` axes."""
        alpha, beta, k = (
            c if isinstance(c, float) else c.astype(x.dtype)
            for c in (self.alpha, self.beta, self.k)
        )
        return x * (k + alpha * (squares / float(self.size**rank))) ** -beta

    def reach(self, length: Any) -> tuple[int, int]:
        """A window's shorter and longer side, less what can never lie inside such an axis."""
        size = min(self.size, max(1, 2 * length - 1)) if isinstance(length, int) else self.size
        return (size - 1) // 2, size // 2

    def unsupported(self) -> str | None:
        if self.traced:
            return "cuDNN takes alpha, beta and k as constants"
        if self.size > 16 or self.beta < 0.01 or self.k < 1e-5:
            return "cuDNN takes sizes to 16, beta from 0.01 and k from 1e-5"
        return None


def _response(x: Array, *, energy: _Energy, axis: int = 1) -> Array:
    padding = [energy.reach(x.shape[i])[::-1] if i == axis else (0, 0) for i in range(x.ndim)]
    window = [low + 1 + high for low, high in padding]
    sums = lax.reduce_window(x * x, 0.0, lax.add, window, (1,) * x.ndim, padding)
    return energy.divide(x, sums, 1)


def _response_forward(context: Context, x: Array, *, training: bool, energy: _Energy) -> Any:
    return _call_response([x], energy, backward=False), None


def _response_backward(context: Context, saved: Saved, dy: Array, *, energy: _Energy) -> Any:
    """For `y = x s^-beta`: `dx = dy s^-beta - 2 alpha beta / size * x * sum(dy y / s)`."""
    return [_call_response([saved.results, dy, *saved.operands], energy, backward=True)]


def _call_response(operands: list[Array], energy: _Energy, *, backward: bool) -> Array:
    """cuDNN is fast only with the channels first, and its even windows lean the other way."""
    lean = slice(None, None, 1 if energy.size % 2 else -1)
    parameters: Any = dataclasses.asdict(energy) | dict(backward=backward)

    def kernel(*part: Array) -> Array:
        outer, channels, inner = part[0].shape
        images = [x.swapaxes(0, 1)[lean].reshape(1, channels, -1) for x in part]
        (y,) = legacy.layer("lrn", images, images[:1], channels_first=True, **parameters)
        return y.reshape(channels, outer, inner)[lean].swapaxes(0, 1)

    return map_items(kernel, operands, most_rows=MAX_ELEMENTS)


def _divisive(x: Array, means: Array, *, energy: _Energy, has_means: bool) -> Array:
    """The channels come first. Unless it `has_means`, those are zeros."""
    padding = [(0, 0), (0, 0), *map(energy.reach, x.shape[2:])]
    window = [low + 1 + high for low, high in padding]
    if not has_means:
        sums = lax.reduce_window(x * x, 0.0, lax.add, window, (1,) * x.ndim, padding)
        return energy.divide(x, sums, x.ndim - 2)
    inside = jnp.ones((1, 1, *x.shape[2:]), bool)
    padded, padded_inside = jnp.pad(x, padding), jnp.pad(inside, padding)

    @jax.checkpoint
    def add(total: Array, corner: Array) -> tuple[Array, None]:
        start = [np.int32(0), np.int32(0), *corner]
        counts = lax.dynamic_slice(padded_inside, start, inside.shape)
        distance = lax.dynamic_slice(padded, start, x.shape) - means
        return total + jnp.where(counts, distance, 0) ** 2, None

    xp: Any = np if math.prod(window) <= _LONGEST_TABLE else jnp
    corners = xp.indices(window[2:], np.int32).reshape(x.ndim - 2, -1).T
    total, _ = lax.scan(add, jnp.zeros_like(x), corners, unroll=_UNROLL)
    return energy.divide(x, total, x.ndim - 2)


def _divisive_forward(context: Context, *operands: Array, energy: _Energy, **_: Any) -> Any:
    return _call_divisive(list(operands), energy, backward=False)[0], None


def _divisive_backward(context: Context, saved: Saved, dy: Array, **params: Any) -> Any:
    if params["energy"].size % 2 == 0:  # cuDNN's gradient of x is wrong there.
        return jax.vjp(functools.partial(_divisive, **params), *saved.operands)[1](dy)
    return _call_divisive([*saved.operands, dy], params["energy"], backward=True)


def _call_divisive(operands: list[Array], energy: _Energy, *, backward: bool) -> list[Array]:
    parameters: Any = dataclasses.asdict(energy) | dict(backward=backward)
    if operands[0].ndim == 3:
        parameters["alpha"] *= energy.size  # cuDNN divides by the size on two axes.

    def kernel(*part: Array) -> list[Array]:
        types = [part[0]] * (3 + backward)  # Two are scratch.
        return legacy.layer("divisive_norm", part, types, channels_first=True, **parameters)[2:]

    return map_items(kernel, operands)


_lrn = CustomVjp("cudnn", "local_response_norm", _response, _response_forward, _response_backward)
_lcn = CustomVjp("cudnn", "divisive_norm", _divisive, _divisive_forward, _divisive_backward)
_CHECKED = "cuDNN's running sum needs a check, and is then slower than XLA"
RESPONSE_BACKENDS = (Backend("cudnn", _lrn, _Energy.unsupported, _CHECKED),)
DIVISIVE_BACKENDS = (Backend("cudnn", _lcn, _Energy.unsupported, "XLA is faster than cuDNN"),)
_response_norm = BatchOp("local_response_norm", _response, RESPONSE_BACKENDS)
_divisive_norm = BatchOp("divisive_norm", _divisive, DIVISIVE_BACKENDS)

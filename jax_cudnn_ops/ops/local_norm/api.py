"""Division by the energy of a neighbourhood: of channels, or in space."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments, sharding
from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.backend import dispatch
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common.shapes import type_of
from jax_cudnn_ops.runtime import legacy

_UNROLL = 9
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
    energy = _Energy.parse(op, size, alpha, beta, k)

    def compute(options: Options) -> Array:
        def normalise(x: Array, traced: dict[str, Any]) -> Array:
            routine = _AcrossChannels(dataclasses.replace(energy, **traced))
            wide = x.astype(accumulator(x.dtype))
            wide = wide.reshape(
                math.prod(x.shape[:band]), x.shape[band], math.prod(x.shape[band + 1 :])
            )
            (y,) = routine.reference(wide)
            if options.implementation != "xla":
                energy.check_limits()
                is_tame = jnp.all(
                    wide * wide * (energy.alpha / energy.size) <= _WIDEST_RANGE * energy.k,
                    axis=1,
                    keepdims=True,
                )
                (tame,) = reserve.run(routine, [jnp.where(is_tame, wide, 0)], options)
                y = jnp.where(is_tame, tame, y)
            return y.reshape(x.shape).astype(x.dtype)

        return sharding.keep_sharded(normalise, x, energy.traced)

    reason = "cuDNN's running sum needs a check, and is then slower than XLA"
    return dispatch(op, compute, [x], implementation, lambda: reason)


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
    energy = _Energy.parse(op, size, alpha, beta, k)

    def compute(options: Options) -> Array:
        if options.implementation != "xla":
            energy.check_limits()

        def normalise(x: Array, means: Array, traced: dict[str, Any]) -> Array:
            at = 1 if channels_first else -1
            operands = [
                jnp.moveaxis(jnp.broadcast_to(a, x.shape).astype(accumulator(x.dtype)), at, 1)
                for a in sharding.vary_together([x, means])
            ]
            routine = _AcrossSpace(dataclasses.replace(energy, **traced), has_means)
            (y,) = reserve.run(routine, operands, options)
            return jnp.moveaxis(y, 1, at).astype(x.dtype)

        return sharding.keep_sharded(normalise, x, means, energy.traced)

    return dispatch(op, compute, [x], implementation, lambda: "XLA is faster than cuDNN")


@dataclasses.dataclass(frozen=True)
class _Energy:
    """The checked parameters. They belong to a primitive only if none is traced."""

    size: int
    alpha: float | Array
    beta: float | Array
    k: float | Array

    @classmethod
    def parse(cls, op: str, size: Any, *factors: Any) -> "_Energy":
        named = zip(("alpha", "beta", "k"), factors, strict=True)
        size = arguments.integer(op, "size", size, minimum=1)
        return cls(size, *(arguments.coefficient(op, *pair) for pair in named))

    @property
    def traced(self) -> dict[str, Any]:
        return arguments.traced(alpha=self.alpha, beta=self.beta, k=self.k)

    def divide(self, x: Array, mean_square: Array) -> Array:
        return x * (self.k + self.alpha * mean_square) ** -self.beta

    def check_limits(self) -> None:
        if self.traced:
            raise UnsupportedError("cuDNN takes alpha, beta and k as constants")
        if self.size > 16 or self.beta < 0.01 or self.k < 1e-5:
            raise UnsupportedError("cuDNN takes sizes to 16, beta from 0.01 and k from 1e-5")


@dataclasses.dataclass(frozen=True)
class _AcrossChannels(reserve.Routine):
    """Over the middle of three axes."""

    energy: _Energy

    operand_axes = (0,)

    def reference(self, *operands: Array) -> list[Array]:
        (x,), size = operands, self.energy.size
        padding = [(0, 0), (size // 2, (size - 1) // 2), (0, 0)]
        sums = lax.reduce_window(x * x, 0.0, lax.add, (1, size, 1), (1, 1, 1), padding)
        return [self.energy.divide(x, sums / size)]

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        return [self._call(operands, backward=False)]

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> list[Array]:
        return [self._call([*saved.results, *cotangents, *saved.operands], backward=True)]

    def _call(self, operands: Arrays, *, backward: bool) -> Array:
        """cuDNN is fast only with the channels first, and its even windows lean the other way."""
        lean = slice(None, None, 1 if self.energy.size % 2 else -1)

        def kernel(*part: Array) -> Array:
            outer, channels, inner = part[0].shape
            images = [x.swapaxes(0, 1)[lean].reshape(1, channels, -1) for x in part]
            parameters: Any = dataclasses.asdict(self.energy) | dict(backward=backward)
            (y,) = legacy.layer(
                "lrn", images, [type_of(images[0])], channels_first=True, **parameters
            )
            return y.reshape(channels, outer, inner)[lean].swapaxes(0, 1)

        return sharding.map_items(kernel, operands, most_rows=sharding.MAX_ELEMENTS)


@dataclasses.dataclass(frozen=True)
class _AcrossSpace(reserve.Routine):
    """Its operands are `x` and the means, with their channels first."""

    energy: _Energy
    has_means: bool  # If not, they are zeros.

    operand_axes = (0, 0)

    def reference(self, *operands: Array) -> list[Array]:
        (x, means), size = operands, self.energy.size
        padding = [(0, 0)] * 2 + [((size - 1) // 2, size // 2)] * (x.ndim - 2)
        if not self.has_means:
            window = (1, 1, *[size] * (x.ndim - 2))
            sums = lax.reduce_window(x * x, 0.0, lax.add, window, (1,) * x.ndim, padding)
            return [self.energy.divide(x, sums / math.prod(window))]
        inside = jnp.ones((1, 1, *x.shape[2:]), bool)
        padded, padded_inside = jnp.pad(x, padding), jnp.pad(inside, padding)

        @jax.checkpoint
        def add(total: Array, corner: Array) -> tuple[Array, None]:
            start = [np.int32(0), np.int32(0), *corner]
            counts = lax.dynamic_slice(padded_inside, start, inside.shape)
            distance = lax.dynamic_slice(padded, start, x.shape) - means
            return total + jnp.where(counts, distance, 0) ** 2, None

        corners = np.array(list(itertools.product(range(size), repeat=x.ndim - 2)), np.int32)
        total, _ = lax.scan(add, jnp.zeros_like(x), corners, unroll=_UNROLL)
        return [self.energy.divide(x, total / len(corners))]

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        return self._call(operands, 1, backward=False)

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> Arrays:
        if self.energy.size % 2 == 0:  # cuDNN's gradient of x is wrong there.
            return jax.vjp(self.reference, *saved.operands)[1](list(cotangents))
        return self._call([*saved.operands, *cotangents], 2, backward=True)

    def _call(self, operands: Arrays, results: int, *, backward: bool) -> list[Array]:
        parameters: Any = dataclasses.asdict(self.energy) | dict(backward=backward)
        if operands[0].ndim == 3:
            parameters["alpha"] *= self.energy.size  # cuDNN divides by the size on two axes.

        def kernel(*part: Array) -> list[Array]:
            types = [type_of(part[0])] * (2 + results)  # Two are scratch.
            return legacy.layer("divisive_norm", part, types, channels_first=True, **parameters)[2:]

        return sharding.map_items(kernel, operands)

"""Norms as sums and elementwise ops. Under `"cudnn"` they also serve where it has no norm graph."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import XLA, Context, accumulator
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.common.shapes import with_rank
from jax_cudnn_ops.ops.norm.moments import LOCAL, Spread, centre, mean
from jax_cudnn_ops.ops.norm.rescale import rescale
from jax_cudnn_ops.ops.pointwise.activation import activate
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial


@dataclasses.dataclass(frozen=True)
class Norm:
    """A `"batch"` norm of a matrix's columns, or a `"layer"` or `"rms"` norm of its rows."""

    kind: str
    epsilon: float
    relu: bool = False
    # The height and width of a batch norm's images. cuDNN's choice of plan goes by them.
    image: tuple[int, int] = (1, 1)

    @property
    def axis(self) -> int:
        return 0 if self.kind == "batch" else 1


class Normalised(NamedTuple):
    """The statistics carry no gradient, and only a batch norm's variance is exact."""

    y: Array
    mean: Array
    inverse: Array  # Of the deviation.
    variance: Array


def matrix_norm(
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    *,
    norm: Norm,
    context: Context = XLA,
) -> Normalised:
    """`x` and `residual` are `(N, C)`, and `scale` and `bias` `(1, C)`."""
    centred, function = norm.kind != "rms", Activation.after("norm", "relu" if norm.relu else None)
    addends = jax.tree.leaves([bias if centred else None, residual])
    keywords: Any = dict(epsilon=norm.epsilon, function=function, context=context, centred=centred)
    y, middle, variance = normalise(x, (norm.axis,), scale, addends, **keywords)
    statistics = jnp.zeros_like(variance) + middle, lax.rsqrt(variance + norm.epsilon), variance
    return Normalised(y, *lax.stop_gradient(statistics))


def like_batch_norm(x: Array, scale: Array, *_: Any, norm: Norm) -> Normalised:
    return Normalised(x, scale, scale, scale)


def relu_mask(operands: Any, results: Normalised, *, norm: Norm) -> Array | None:
    """A batch norm's residuals, on every backend: a bit for each `y > 0`."""
    return jnp.packbits(results.y.ravel() > 0, bitorder="little") if norm.relu else None


def group_norm(*operands: Array, num_groups: int, **keywords: Any) -> Array:
    """Takes `x (N, pixels, C)`, and the scale and the bias as `(C,)`, in at least float32."""
    x, scale, bias = (with_rank(a, 3) for a in operands)
    return normalise(x, (1,), scale, [bias], spread=Spread(groups=(2, num_groups)), **keywords)[0]


def normalise(
    x: Array,
    axes: tuple[int, ...],
    scale: Array | None,
    addends: Sequence[Array],
    *,
    epsilon: float | Array,
    function: Activation,
    context: Context = XLA,
    centred: bool = True,
    spread: Spread = LOCAL,
) -> tuple[Array, Array, Array]:
    """Returns `y`, the mean and the variance, which keep their axes. Operands have one rank."""
    wide = accumulator(x.dtype)
    if centred:
        distance, (shift, offset, variance) = centre(x, axes, context, spread)
    else:
        distance, shift = x, jnp.zeros((1,) * x.ndim, wide)
        offset, variance = shift, mean(polynomial([[x, x]], wide, context), axes, context)
    factor = lax.rsqrt(variance + epsilon) * (1 if scale is None else scale)
    if context.backend == "xla" and axes != (x.ndim - 1,):
        # XLA takes only two sums along columns in one pass, so the gradient must need no more.
        whole = [a for a in addends if a.shape == x.shape]
        level = sum((a for a in addends if a.shape != x.shape), -offset * factor)
        y = activate(function, [distance * factor, level, *whole], x.dtype, XLA)
    else:
        y = rescale(distance, offset, factor, addends, function, x.dtype, context)
    return y, shift + offset, variance

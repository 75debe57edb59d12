"""Norms as sums and elementwise ops. Under `"cudnn"` they also serve where it has no norm graph."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import XLA, Context, accumulator
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.common.shapes import kept
from jax_cudnn_ops.ops.norm.moments import LOCAL, Spread, centre, mean, strip_axes, under_mask
from jax_cudnn_ops.ops.norm.rescale import rescale
from jax_cudnn_ops.ops.pointwise.activation import activate
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial

PIXELS = (0, 1, 2)  # The axes of images that a batch norm reduces.
_WIDEST_STRIP = 64


@dataclasses.dataclass(frozen=True)
class Norm:
    """A `"batch"` norm of a matrix's columns, or a `"layer"` or `"rms"` norm of its rows."""

    kind: str
    epsilon: float
    relu: bool = False
    ceiling: float | None = None  # Of the relu. Only our kernel takes one.
    # The height and width of a batch norm's images. cuDNN's choice of plan goes by them.
    image: tuple[int, int] = (1, 1)

    @property
    def axis(self) -> int:
        return 0 if self.kind == "batch" else 1

    @property
    def function(self) -> Activation:
        if self.ceiling is not None:
            return Activation("clipped_relu", self.ceiling)
        return Activation.after("norm", "relu" if self.relu else None)

    def passed(self, y: Array) -> Array:
        """A bit for each result at which the relu passes a gradient."""
        return pack_bits(y > 0 if self.ceiling is None else (y > 0) & (y < self.ceiling))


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
    centred, function = norm.kind != "rms", norm.function
    keywords: Any = dict(epsilon=norm.epsilon, function=function, context=context, centred=centred)

    def over(axes: tuple[int, ...], x: Array, scale: Array, addends: Sequence[Array]) -> Normalised:
        y, middle, variance = normalise(x, axes, scale, addends, **keywords)
        statistics = jnp.zeros_like(variance) + middle, lax.rsqrt(variance + norm.epsilon), variance
        return Normalised(y, *lax.stop_gradient(statistics))

    operands = x, scale, jax.tree.leaves([bias if centred else None, residual])
    if norm.kind == "batch" and context.backend == "xla":
        return on_images(functools.partial(over, PIXELS), norm, *operands)
    return over((norm.axis,), *operands)


def on_images(f: Callable[..., Any], norm: Norm, *operands: Any) -> Any:
    """`f(*operands)` with each matrix as `(N, H, W, C)`, which undoes the call's own reshape.

    XLA fuses less across that, and a sample needs an axis beside the batch.
    """

    def unfold(a: Array) -> Array:
        return (
            a.reshape(-1, *(norm.image if len(a) > 1 else (1, 1)), a.shape[1]) if a.ndim == 2 else a
        )

    results = f(*jax.tree.map(unfold, operands))
    return jax.tree.map(lambda a: lax.collapse(a, 0, 3) if a.ndim == 4 else a, results)


def like_batch_norm(x: Array, scale: Array, *_: Any, norm: Norm) -> Normalised:
    return Normalised(x, scale, scale, scale)


def relu_mask(operands: Any, results: Normalised, *, norm: Norm) -> Array | None:
    """A batch norm's residuals, on every backend."""
    return norm.passed(results.y) if norm.relu else None


def pack_bits(x: Array) -> Array:
    return jnp.packbits(x.ravel(), bitorder="little")


def group_norm(*operands: Array, num_groups: int, **keywords: Any) -> Array:
    """Takes `x (N, pixels, C)`, and a scale and a bias of `(N or 1, C)` in at least float32."""
    x, scale, bias = operands[0], *(a[:, None, None] for a in operands[1:])
    batch, pixels, channels = x.shape
    widths = range(1, _WIDEST_STRIP + 1) if isinstance(pixels, int) else [1]
    width = max(n for n in widths if pixels % n == 0)
    images = x.reshape(batch, pixels // width, width, channels)  # To be summed in strips.
    keywords["spread"] = Spread(groups=(3, num_groups))
    return normalise(images, (1, 2), scale, [bias], **keywords)[0].reshape(x.shape)


def sparing_padding(f: Callable[[Array], Array], x: Array, mask: Array | None) -> Array:
    """An elementwise `f(x)`, with no derivative at a NaN or an infinity where `mask` is false.

    Otherwise a zero cotangent there would make the gradient of all that `f` reads NaN.
    """
    if mask is None:
        return f(x)
    is_kept = mask | jnp.isfinite(x)
    return jnp.where(is_kept, f(jnp.where(is_kept, x, 0)), lax.stop_gradient(f(x)))


def normalise_under_mask(
    x: Array,
    axes: tuple[int, ...],
    scale: Array,
    bias: Array,
    residual: Array | None,
    mask: Array,
    *,
    epsilon: float | Array,
    function: Activation,
    context: Context,
    spread: Spread,
) -> tuple[Array, Array, Array]:
    """As `normalise`, by the statistics of the places where `mask` is true."""
    count, distance, found = under_mask(x, mask, axes, context, spread)
    shift, offset, variance = found.unless_empty(count)
    gain = lax.rsqrt(variance + epsilon) * scale
    lift = bias - offset * gain
    y = sparing_padding(lambda d: polynomial([[d, gain], [lift]], d.dtype, context), distance, mask)
    y = activate(function, jax.tree.leaves([y, residual]), x.dtype, context)
    return y, shift + offset, variance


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
    inverse = lax.rsqrt(variance + epsilon)
    if strip := strip_axes(x.shape, axes, context):
        inverse = jnp.broadcast_to(inverse, kept(x.shape, strip))  # Its transpose sums in strips.
    factor = inverse * (1 if scale is None else scale)
    if context.backend == "xla" and axes != (x.ndim - 1,):
        # XLA takes only two sums along columns in one pass, so the gradient must need no more.
        whole = [a for a in addends if a.shape == x.shape]
        level = sum((a for a in addends if a.shape != x.shape), -offset * factor)
        y = activate(function, [distance * factor, level, *whole], x.dtype, XLA)
    else:
        y = rescale(distance, offset, factor, addends, function, x.dtype, context)
    return y, shift + offset, variance

"""Ops on bands, which are channels."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import FLOAT64, Backend, Implementation, Need, arguments, choose
from jax_cudnn_ops.ops.common import elementwise
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.common.shapes import with_size
from jax_cudnn_ops.ops.layout.slices import Slice, copy_slices
from jax_cudnn_ops.ops.pointwise.activation import activate
from jax_cudnn_ops.ops.reduction.api import mean


def _slower_copy(operands: Sequence[Array], band: int, dtype: np.dtype) -> str | None:
    if dtype == FLOAT64:
        return "cuDNN's float64 routines are slower than XLA"
    if band < operands[0].ndim - 1:
        return "cuDNN only keeps pace with XLA along the last axis"
    if any(x.shape[band] % 8 for x in operands):
        return "cuDNN is slower than XLA unless rows hold a multiple of 8 elements"
    return None


_COPY_BACKENDS = (Backend("cudnn", slower=_slower_copy, needs=Need.EAGER_CALL),)


def band_bias(
    x: ArrayLike,
    bias: ArrayLike,
    *,
    axis: int = -1,
    activation: str | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Adds one value to each band of `x`, then applies an activation, in one pass.

    Args:
        x: an array with `C` bands along `axis`, such as `(N, H, W, C)`.
        bias: `(C,)`.
        axis: the band axis.
        activation: a name that `jco.activation` takes.

    Examples:
        >>> print(jco.band_bias(jnp.ones((1, 2)), jnp.array([1.0, -3.0]), activation="relu"))
        [[2. 0.]]
    """
    op = "band_bias"
    x, bias = arguments.array(op, "x", x), arguments.array(op, "bias", bias)
    band = arguments.axis(op, axis, x.shape)
    if bias.shape != (x.shape[band],):
        raise ValueError(
            f"{op}: bias must have shape ({x.shape[band]},) to match axis {axis} of x {x.shape}, "
            f"got {bias.shape}. {_bias_hint(x, bias, band)}"
        )
    function = Activation.after(op, activation)
    dtype = function.result_dtype(jnp.result_type(x, bias))
    addends = [x, jnp.expand_dims(bias, [i for i in range(x.ndim) if i != band])]
    context = choose(op, implementation, elementwise.BACKENDS, [x, bias], addends, dtype)
    return activate(function, addends, dtype, context)


def band_mean(
    x: ArrayLike,
    *,
    axis: int = -1,
    scale: ArrayLike = 1.0,
    keepdims: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `scale` times the mean of each band of each item: `(N, ..., C)` to `(N, C)`.

    Args:
        x: an array with the batch first and the bands along `axis`.
        axis: the band axis.
        scale: a differentiable scalar.
        keepdims: whether the averaged axes stay, with size 1.

    Examples:
        >>> jco.band_mean(jnp.ones((2, 4, 4, 8)), keepdims=True).shape
        (2, 1, 1, 8)
    """
    op = "band_mean"
    x = arguments.array(op, "x", x)
    band = arguments.axis(op, axis, x.shape)
    if band == 0:
        raise ValueError(
            f"{op}: the band axis must follow the batch axis, got axis {axis} of x {x.shape}. "
            "Add a batch axis with x[None], or pass another axis."
        )
    axes = tuple(i for i in range(1, x.ndim) if i != band)
    return mean(op, x, axes, arguments.scale(op, "scale", scale), keepdims, implementation)


def item_mean(
    x: ArrayLike, *, keepdims: bool = False, implementation: Implementation | None = None
) -> Array:
    """Returns the mean of each item in the batch: `(N, ...)` to `(N,)`.

    Examples:
        >>> print(jco.item_mean(jnp.arange(4.0).reshape(2, 2)))
        [0.5 2.5]
    """
    x = arguments.array("item_mean", "x", x)
    if x.ndim == 0:
        raise ValueError("item_mean: x must have a batch axis, got a scalar. Add one with x[None].")
    return mean("item_mean", x, tuple(range(1, x.ndim)), [], keepdims, implementation)


def band_concat(
    arrays: Sequence[ArrayLike],
    *,
    axis: int = -1,
    max_bands: int | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Joins `arrays` along the band axis.

    Args:
        arrays: one or more arrays whose shapes differ only along `axis`.
        axis: the band axis.
        max_bands: the result is cut after this many bands. Cut bands get zero gradient.

    Examples:
        >>> jco.band_concat([jnp.ones((2, 8)), jnp.ones((2, 16))], max_bands=20).shape
        (2, 20)
    """
    op = "band_concat"
    operands = arguments.arrays(op, arrays)
    first = operands[0]
    band = arguments.axis(op, axis, first.shape)
    for i, x in enumerate(operands):
        if x.ndim != first.ndim or with_size(x.shape, band, 0) != with_size(first.shape, band, 0):
            raise ValueError(
                f"{op}: arrays[{i}] must match arrays[0] {first.shape} on all but axis {axis}, "
                f"got {x.shape}. Check the shapes; for channels-first data pass axis=1."
            )
    if max_bands is not None:
        max_bands = arguments.integer(op, "max_bands", max_bands, minimum=0)
    slices, size = [], 0
    for x in operands:
        length = x.shape[band] if max_bands is None else min(x.shape[band], max_bands - size)
        slices.append(Slice(0, size, length))
        size += length
    dtype = jnp.result_type(*operands)
    context = choose(op, implementation, _COPY_BACKENDS, operands, operands, band, dtype)
    return copy_slices([x.astype(dtype) for x in operands], slices, band, size, context)


def band_select(
    x: ArrayLike,
    start: int,
    stop: int,
    *,
    axis: int = -1,
    implementation: Implementation | None = None,
) -> Array:
    """Returns bands `start` to `stop - 1` of `x`, which must lie inside it.

    Examples:
        >>> jco.band_select(jnp.ones((2, 4, 4, 16)), 8, 12).shape
        (2, 4, 4, 4)
    """
    op = "band_select"
    x = arguments.array(op, "x", x)
    band = arguments.axis(op, axis, x.shape)
    start, stop = arguments.integer(op, "start", start), arguments.integer(op, "stop", stop)
    if not 0 <= start <= stop <= x.shape[band]:
        raise ValueError(
            f"{op}: the range must satisfy 0 <= start <= stop <= {x.shape[band]} for axis {axis} "
            f"of x {x.shape}, got start={start}, stop={stop}. Count bands from 0, and check axis."
        )
    context = choose(op, implementation, _COPY_BACKENDS, [x], [x], band, x.dtype)
    return copy_slices([x], [Slice(start, 0, stop - start)], band, stop - start, context)


def _bias_hint(x: Array, bias: Array, band: int) -> str:
    if bias.ndim != 1:
        return "Pass a vector, or use gate_bias for other shapes."
    if band == x.ndim - 1 and x.ndim > 2 and bias.shape == x.shape[1:2]:
        return "For channels-first data pass axis=1."
    return "Pass one value for each band, or another axis."

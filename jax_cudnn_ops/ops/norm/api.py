"""Batch, layer, RMS, instance and group norm: the public functions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.core.dtypes import FLOAT32
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.ops.norm.call import NormCall
from jax_cudnn_ops.ops.norm.native_batch import BatchNorm
from jax_cudnn_ops.ops.pointwise import cudnn as elementwise


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    axis_name: Any = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array, Array]:
    """Normalises by the batch's statistics. Returns `y`, the mean and the biased variance.

    `y` is `activation((x - mean) / sqrt(var + epsilon) * scale + bias + residual)`, in the dtype
    of `x`. The statistics are in at least float32, and carry no gradient.

    Args:
        x: any array. Under a sharded `jit` the statistics are those of the whole.
        scale: of the statistics' shape: `(C,)`, the sizes of `axis` in their order in `x`.
        bias: likewise.
        axis: the axes that keep statistics of their own. Several give per-activation statistics.
        residual: of the shape of `x`.
        activation: a name that `jco.activation` takes.
        axis_name: axes of `shard_map` or `vmap` over which the batch is spread.

    Examples:
        >>> y, mean, var = jco.batch_norm(jnp.array([[1.0], [5.0]]), epsilon=0)
        >>> print(y[:, 0], mean, var)
        [-1.  1.] [3.] [4.]
    """
    call = NormCall.parse("batch_norm", x, axis, scale, bias, epsilon, residual, activation)
    axes = call.other_axes
    across_devices = None if axis_name is None else "statistics do not cross an axis_name"

    def results(y: Array, *statistics: Array) -> tuple[Array, Array, Array]:
        mean, variance = (lax.stop_gradient(s).reshape(call.feature_shape) for s in statistics)
        return y, mean, variance

    def compute(call: NormCall, options: Options) -> tuple[Array, Array, Array]:
        if axis_name is None and call.suits_a_routine(options):
            return results(*call.on_routine("batch", options))
        return results(*call.composed(axes, options, axis_name=axis_name))

    def on_kernel(call: NormCall, options: Options) -> tuple[Array, Array, Array]:
        if limit := call.kernel_limit() or across_devices:
            raise UnsupportedError(limit)
        if call.x.size == 0:
            return compute(call, options.using("xla"))
        return results(*call.on_routine("batch", options, BatchNorm))

    def objection() -> str | None:
        is_aligned = axes == tuple(range(len(axes))) and math.prod(call.feature_shape) % 8 == 0
        layout = None if is_aligned else "XLA is faster unless a multiple of 8 channels lie last"
        return across_devices or layout

    def against_kernel() -> str | None:
        is_wide = call.x.dtype.itemsize > 2
        return (
            call.kernel_limit()
            or objection()
            or ("our kernel gains only in 16 bits" if is_wide else None)
        )

    kernel = on_kernel, against_kernel
    return call.dispatch(compute, implementation, objection, kernel, replicated=2)


def batch_norm_inference(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """The `y` of `batch_norm`, from given statistics, which are differentiable here.

    Examples:
        >>> print(jco.batch_norm_inference(jnp.array([[7.0]]), [3.0], [4.0], epsilon=0))
        [[2.]]
    """
    call = NormCall.parse(
        "batch_norm_inference", x, axis, scale, bias, epsilon, residual, activation
    )
    call = call.with_parameters(mean=mean, var=var)

    def compute(call: NormCall, options: Options) -> Array:
        return call.rescale(call.x, call.mean, lax.rsqrt(call.var + call.epsilon), options)

    objection = functools.partial(elementwise.objection, [call.x, call.mean], call.x.dtype)
    return call.dispatch(compute, implementation, objection)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: ArrayLike = 1e-6,
    implementation: Implementation | None = None,
) -> Array:
    """Normalises each row of `x (..., C)`, then applies `scale (C,)` and `bias (C,)`.

    Examples:
        >>> print(jco.layer_norm(jnp.array([1000.0, 1001.0]), epsilon=0))
        [-1.  1.]
    """
    return _over_rows(
        "layer", NormCall.parse("layer_norm", x, -1, scale, bias, epsilon), implementation
    )


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: ArrayLike = 1e-6,
    implementation: Implementation | None = None,
) -> Array:
    """Divides each row of `x (..., C)` by its root mean square, then applies `scale (C,)`.

    Examples:
        >>> print(jco.rms_norm(jnp.array([2.0, -2.0]), epsilon=0))
        [ 1. -1.]
    """
    return _over_rows(
        "rms", NormCall.parse("rms_norm", x, -1, scale, None, epsilon), implementation
    )


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    epsilon: ArrayLike = 1e-6,
    implementation: Implementation | None = None,
) -> Array:
    """Normalises each channel of each item of `x (N, ..., C)`. `scale` and `bias` are `(C,)`.

    Examples:
        >>> print(jco.instance_norm(jnp.array([[[1.0], [5.0]]]), epsilon=0)[0, :, 0])
        [-1.  1.]
    """
    call = NormCall.parse_items("instance_norm", x, axis, scale, bias, epsilon)
    groups = jax.core.max_dim(1, *call.feature_shape)
    return call.dispatch_groups(NormCall.by_items, implementation, groups)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    epsilon: ArrayLike = 1e-6,
    activation: str | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Normalises each group of adjacent channels of each item of `x (N, ..., C)`.

    Then it applies `scale (C,)`, `bias (C,)` and the activation.

    Examples:
        >>> print(jco.group_norm(jnp.array([[1.0, 5.0, 8.0, 6.0]]), 2, epsilon=0))
        [[-1.  1.  1. -1.]]
    """
    op = "group_norm"
    call = NormCall.parse_items(op, x, axis, scale, bias, epsilon, activation=activation)
    groups, (band,) = arguments.integer(op, "num_groups", num_groups, minimum=1), call.features
    if call.x.shape[band] % groups:
        raise ValueError(
            f"{op}: num_groups must divide the {call.x.shape[band]} channels of x {call.x.shape}, "
            f"got {groups}. Pass a divisor, and check axis."
        )

    def split(x: Array) -> Array:
        return x.reshape(*x.shape[:band], groups, x.shape[band] // groups, *x.shape[band + 1 :])

    def compute(call: NormCall, options: Options) -> Array:
        return call.map(split).by_items(options).reshape(call.x.shape)

    return call.dispatch_groups(compute, implementation, groups)


def _over_rows(kind: str, call: NormCall, implementation: str | None) -> Array:
    def compute(call: NormCall, options: Options) -> Array:
        if call.suits_a_routine(options):
            return call.on_routine(kind, options)[0]
        return call.composed(call.features, options, centred=kind == "layer")[0]

    def objection() -> str | None:
        if call.x.dtype != FLOAT32:
            return "XLA is faster than cuDNN in 16 bits"
        return (
            None if call.x.shape[-1] % 8 == 0 else "cuDNN is slow unless rows hold a multiple of 8"
        )

    return call.dispatch(compute, implementation, objection)

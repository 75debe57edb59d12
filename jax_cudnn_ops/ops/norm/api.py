"""Batch, layer, RMS, instance and group norm: the public functions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import FLOAT32, BatchOp, Context, Implementation, arguments, choose
from jax_cudnn_ops.ops.common.activations import IDENTITY
from jax_cudnn_ops.ops.norm import backends
from jax_cudnn_ops.ops.norm.call import NormCall
from jax_cudnn_ops.ops.norm.moments import Spread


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
    mask: ArrayLike | None = None,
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
        mask: broadcasts to `x`. The statistics come from where it is true, and are NaN if it never
            is. All of `x` is normalised by them.

    Examples:
        >>> y, mean, var = jco.batch_norm(jnp.array([[1.0], [5.0]]), epsilon=0)
        >>> print(y[:, 0], mean, var)
        [-1.  1.] [3.] [4.]
        >>> x, mask = jnp.array([[1.0], [5.0], [9.0]]), [[True], [True], [False]]
        >>> print(jco.batch_norm(x, mask=mask, epsilon=0)[0][:, 0])
        [-1.  1.  3.]
    """
    call = NormCall.parse("batch_norm", x, axis, scale, bias, epsilon, residual, activation)
    call = call.with_mask(mask)
    context = choose(call.op, implementation, backends.BATCH, [call.x], call)
    can_run = context.backend == "native" or (axis_name is None and mask is None)

    def run(call: NormCall) -> tuple[Array, Array, Array]:
        if can_run and call.is_one_primitive(context):
            y, *statistics = call.as_matrix(backends.batch_norm, context, axis_name)
        else:
            y, *statistics = call.composed(call.other_axes, context, spread=Spread(axis_name))
        mean, variance = (lax.stop_gradient(s).reshape(call.feature_shape) for s in statistics)
        return y, mean, variance

    return call.keep_sharded(run, replicated=2)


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
    context = choose(call.op, implementation, backends.INFERENCE, [call.x], call)
    return call.keep_sharded(
        lambda c: c.rescale(c.x, c.mean, lax.rsqrt(c.var + c.epsilon), context)
    )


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
    call = NormCall.parse("layer_norm", x, -1, scale, bias, epsilon)
    context = choose(call.op, implementation, backends.LAYER, [call.x], call)
    return call.keep_sharded(functools.partial(_over_rows, backends.layer_norm, context))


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
    call = NormCall.parse("rms_norm", x, -1, scale, None, epsilon)
    context = choose(call.op, implementation, backends.RMS, [call.x], call)
    return call.keep_sharded(functools.partial(_over_rows, backends.rms_norm, context))


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    epsilon: ArrayLike = 1e-6,
    activation: str | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Normalises each channel of each item of `x (N, ..., C)`.

    Then it applies `scale`, `bias` and the activation. The first two are `(C,)`, or `(N, C)` to
    give every item its own.

    Examples:
        >>> print(jco.instance_norm(jnp.array([[[1.0], [5.0]]]), epsilon=0)[0, :, 0])
        [-1.  1.]
    """
    op = "instance_norm"
    call = NormCall.parse_items(op, x, axis, scale, bias, epsilon, activation=activation)
    groups = jax.core.max_dim(1, *call.feature_shape)
    return _over_groups(call, groups, implementation, lambda x: x)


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

    Then it applies `scale`, `bias` and the activation. The first two are `(C,)`, or `(N, C)` to
    give every item its own.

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

    return _over_groups(call, groups, implementation, split)


def _over_rows(op: BatchOp, context: Context, call: NormCall) -> Array:
    if call.is_one_primitive(context):
        return call.as_matrix(op, context)[0]
    return call.composed(call.features, context, centred=op is backends.layer_norm)[0]


def _over_groups(call: NormCall, groups: int, implementation: str | None, split: Any) -> Array:
    """`split` gives an array one axis for the groups, where the channels were."""
    context = choose(call.op, implementation, backends.GROUP, [call.x], call, groups)

    def by_items(call: NormCall) -> Array:
        """As a layer norm, since cuDNN's own instance norm gives wrong numbers."""
        axes = call.other_axes[1:]
        if not call.is_one_primitive(context):
            return call.composed(axes, context)[0]
        bare = NormCall(call.op, call.x, axes, call.epsilon, IDENTITY)
        one = jnp.ones((1,) * call.x.ndim, FLOAT32)
        return call.rescale(bare.as_matrix(backends.layer_norm, context)[0], 0 * one, one, context)

    if context.backend == "native":
        return call.keep_sharded(lambda c: c.as_pixels(backends.group_norm, context, groups))
    if context.backend == "xla":
        pixels, spread = call.other_axes[1:], Spread(groups=(call.features[0], groups))
        return call.keep_sharded(lambda c: c.composed(pixels, context, spread=spread)[0])
    return call.keep_sharded(lambda c: by_items(c.map(split)).reshape(c.x.shape))

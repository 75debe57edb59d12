"""One call of a norm: its checked arguments, and their way to a primitive or to the formulas."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.core import (
    FLOAT64,
    BatchAxes,
    BatchOp,
    Context,
    Shape,
    accumulator,
    arguments,
    sharding,
)
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.common.shapes import broadcasts_to, kept, with_rank
from jax_cudnn_ops.ops.norm import reference, stepwise
from jax_cudnn_ops.ops.norm.moments import Axes
from jax_cudnn_ops.ops.norm.reference import Norm
from jax_cudnn_ops.ops.norm.rescale import rescale
from jax_cudnn_ops.ops.pointwise.activation import activate

_ARRAYS = ("x", "scale", "bias", "residual", "mask", "mean", "var")


@dataclasses.dataclass(frozen=True)
class NormCall:
    """All its arrays have the rank of `x`. Parameters span the axes in `features`."""

    op: str
    x: Array
    features: Axes
    epsilon: float | Array
    function: Activation
    scale: Array | None = None
    bias: Array | None = None
    residual: Array | None = None
    mask: Array | None = None
    mean: Any = None
    var: Any = None

    @classmethod
    def parse(
        cls,
        op: str,
        x: Any,
        axis: Any,
        scale: Any,
        bias: Any,
        epsilon: Any,
        residual: Any = None,
        activation: Any = None,
        per_item: bool = False,
    ) -> "NormCall":
        x = arguments.inexact(arguments.real(op, "x", x))
        if residual is not None:
            residual = arguments.real(op, "residual", residual).astype(x.dtype)
            if residual.shape != x.shape:
                raise ValueError(
                    f"{op}: residual must have the shape of x {x.shape}, got {residual.shape}. "
                    "Broadcast it first."
                )
        features = tuple(sorted(arguments.axes(op, axis, x.shape)))
        epsilon = arguments.coefficient(op, "epsilon", epsilon)
        epsilon = epsilon if isinstance(epsilon, float) else epsilon.astype(accumulator(x.dtype))
        call = cls(op, x, features, epsilon, Activation.after(op, activation), residual=residual)
        given = {"scale": scale, "bias": bias}
        given = {name: value for name, value in given.items() if value is not None}
        return call.with_parameters(per_item=per_item, **given)

    @classmethod
    def parse_items(cls, op: str, x: Any, axis: Any, *rest: Any, **named: Any) -> "NormCall":
        """For a norm of each item, with one axis of channels."""
        shape = arguments.array(op, "x", x).shape
        if arguments.axis(op, axis, shape) == 0:
            raise ValueError(
                f"{op}: the channel axis must follow the batch axis, got axis {axis} of x {shape}. "
                "Add a batch axis with x[None], or pass another axis."
            )
        return cls.parse(op, x, axis, *rest, **named | {"per_item": True})

    @property
    def feature_shape(self) -> Shape:
        return tuple(self.x.shape[axis] for axis in self.features)

    @property
    def other_axes(self) -> Axes:
        return tuple(axis for axis in range(self.x.ndim) if axis not in self.features)

    @property
    def addends(self) -> list[Array]:
        return [a for a in (self.bias, self.residual) if a is not None]

    def with_parameters(self, *, per_item: bool = False, **values: Any) -> "NormCall":
        """If they may be `per_item`, they may also span the batch."""
        shapes = [self.feature_shape]
        shapes += [(items, *self.feature_shape) for items in (self.x.shape[0], 1) if per_item]
        for name, value in values.items():
            array = arguments.real(self.op, name, value)
            if array.shape not in shapes:
                raise ValueError(
                    f"{self.op}: {name} must have shape {' or '.join(map(str, shapes[:2]))} to "
                    f"match axes {self.features} of x {self.x.shape}, got {array.shape}. "
                    "Pass one value for each channel, and check where the channels lie."
                )
            missing = self.other_axes[array.ndim - len(self.features) :]
            values[name] = jnp.expand_dims(array.astype(accumulator(self.x.dtype)), missing)
        return dataclasses.replace(self, **values)

    def with_mask(self, value: Any) -> "NormCall":
        if value is None:
            return self
        mask = arguments.mask(self.op, "mask", value)
        if not broadcasts_to(mask.shape, self.x.shape):
            raise ValueError(
                f"{self.op}: mask must broadcast to the shape of x {self.x.shape}, got "
                f"{mask.shape}. Give it an axis of size 1 for the channels, as in mask[..., None]."
            )
        return dataclasses.replace(self, mask=with_rank(mask, self.x.ndim))

    def map(self, f: Callable[[Array], Array]) -> "NormCall":
        return dataclasses.replace(self, **jax.tree.map(f, self._arrays()))

    def keep_sharded(self, f: Callable[["NormCall"], Any], replicated: int = 0) -> Any:
        """`f(self)`, for a result sharded as `x`, and so many more that are not."""

        def on_arrays(x: Array, arrays: dict[str, Any]) -> Any:
            return f(dataclasses.replace(self, **arrays))

        arrays = self._arrays() | arguments.traced(epsilon=self.epsilon)
        return sharding.keep_sharded(on_arrays, self.x, arrays, replicated=replicated)

    def why_no_graph(self) -> str | None:
        """Why cuDNN's norm graphs cannot serve. Under `"cudnn"` the formulas then run on cuDNN."""
        if self.x.dtype == FLOAT64:
            return "cuDNN's norms take no float64"
        return None if isinstance(self.epsilon, float) else "cuDNN takes epsilon as a constant"

    def is_one_primitive(self, context: Context) -> bool:
        has_graph = context.backend == "cudnn" and self.why_no_graph() is None
        return self.x.size > 0 and (context.backend == "native" or has_graph)

    def composed(self, axes: Axes, context: Context, **keywords: Any) -> tuple[Array, Array, Array]:
        context = context.if_cudnn_is_required
        keywords |= dict(epsilon=self.epsilon, function=self.function, context=context)
        if self.mask is not None:
            scale, bias = self._scale_and_bias()
            operands = scale, bias, self.residual, self.mask
            y, mean, variance = reference.normalise_under_mask(self.x, axes, *operands, **keywords)
        else:
            y, mean, variance = reference.normalise(
                self.x, axes, self.scale, self.addends, **keywords
            )
        # The moments of nothing are NaN, which must not reach the gradient of `scale`.
        return self.x if self.x.size == 0 else y, mean, variance

    def rescale(self, x: Array, mean: Array, factor: Array, context: Context) -> Array:
        factor = factor if self.scale is None else factor * self.scale
        return rescale(x, mean, factor, self.addends, self.function, x.dtype, context)

    def as_matrix(
        self, op: BatchOp, context: Context, axis_name: Any = None
    ) -> tuple[Array, Array, Array]:
        """Returns `y`, the mean and the variance, by way of a matrix with a column a feature."""
        order, channels = [*self.other_axes, *self.features], math.prod(self.feature_shape)
        kind = op.name.removesuffix("_norm")
        spare = -channels % 8 if kind == "batch" else 0

        def arrange(x: Array, filler: bool = False) -> Array:
            matrix = x.transpose(order).reshape(-1, channels)
            return (
                jnp.pad(matrix, [(0, 0), (0, spare)], constant_values=filler) if spare else matrix
            )

        def arrange_mask(mask: Array) -> Array:
            if any(mask.shape[axis] > 1 for axis in self.features):
                return arrange(jnp.broadcast_to(mask, self.x.shape), True)
            return jnp.broadcast_to(mask, kept(self.x.shape, self.features)).reshape(-1, 1)

        is_clipped = self.function.kind == "clipped_relu" and context.backend == "native"
        relu = kind == "batch" and (self.function.kind == "relu" or is_clipped)
        residual = self.residual if relu else None  # Only a relu takes it into the kernel.
        operands = jax.tree.map(arrange, (self.x, *self._scale_and_bias(), residual))
        sizes = [self.x.shape[axis] for axis in self.other_axes[1:] if kind == "batch"]
        ceiling = float(self.function.coef) if is_clipped else None
        image = math.prod(sizes[:-1]), math.prod(sizes[-1:])
        norm = Norm(kind, float(self.epsilon), relu, ceiling, image)
        if self.mask is None and axis_name is None:
            rows = None if kind == "batch" else 0
            axes = BatchAxes((rows, None, None, None), rows)
            results = op(*operands, context=context, axes=axes, norm=norm)
        else:
            operands += (jax.tree.map(arrange_mask, self.mask),)
            results = stepwise.batch_norm(
                *operands, context=context, norm=norm, axis_name=axis_name
            )
        y, mean, _, variance = (a[..., :channels] for a in results)
        y = y.reshape([self.x.shape[axis] for axis in order]).transpose(np.argsort(order))
        if not relu:
            addends = jax.tree.leaves([y, self.residual])
            y = activate(self.function, addends, y.dtype, context.if_cudnn_is_required)
        return y, mean, variance

    def as_pixels(self, op: BatchOp, context: Context, num_groups: int) -> Array:
        """Returns `y`, by way of `(N, pixels, C)`."""
        (band,) = self.features
        x = jnp.moveaxis(self.x, band, -1)
        pixels = x.reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1])
        parameters = [a.reshape(len(a), x.shape[-1]) for a in self._scale_and_bias()]
        axes = BatchAxes((0, *(None if len(a) == 1 else 0 for a in parameters)))
        params = dict(num_groups=num_groups, epsilon=self.epsilon, function=self.function)
        y = op(pixels, *parameters, context=context, axes=axes, **params)
        return jnp.moveaxis(y.reshape(x.shape), -1, band)

    def _scale_and_bias(self) -> list[Array]:
        shape, wide = kept(self.x.shape, self.other_axes), accumulator(self.x.dtype)
        pairs = (self.scale, 1), (self.bias, 0)
        return [
            jnp.full(shape, default, wide) if given is None else given for given, default in pairs
        ]

    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARRAYS}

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
from jax_cudnn_ops.ops.common.shapes import kept
from jax_cudnn_ops.ops.norm import reference
from jax_cudnn_ops.ops.norm.moments import Axes
from jax_cudnn_ops.ops.norm.reference import Norm
from jax_cudnn_ops.ops.norm.rescale import rescale
from jax_cudnn_ops.ops.pointwise.activation import activate

_ARRAYS = ("x", "scale", "bias", "residual", "mean", "var")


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
        return call.with_parameters(**{k: value for k, value in given.items() if value is not None})

    @classmethod
    def parse_items(cls, op: str, x: Any, axis: Any, *rest: Any, **named: Any) -> "NormCall":
        """For a norm of each item, with one axis of channels."""
        shape = arguments.array(op, "x", x).shape
        if arguments.axis(op, axis, shape) == 0:
            raise ValueError(
                f"{op}: the channel axis must follow the batch axis, got axis {axis} of x {shape}. "
                "Add a batch axis with x[None], or pass another axis."
            )
        return cls.parse(op, x, axis, *rest, **named)

    @property
    def feature_shape(self) -> Shape:
        return tuple(self.x.shape[axis] for axis in self.features)

    @property
    def other_axes(self) -> Axes:
        return tuple(axis for axis in range(self.x.ndim) if axis not in self.features)

    @property
    def addends(self) -> list[Array]:
        return [a for a in (self.bias, self.residual) if a is not None]

    def with_parameters(self, **values: Any) -> "NormCall":
        for name, value in values.items():
            array = arguments.real(self.op, name, value)
            if array.shape != self.feature_shape:
                raise ValueError(
                    f"{self.op}: {name} must have shape {self.feature_shape} to match axes "
                    f"{self.features} of x {self.x.shape}, got {array.shape}. "
                    "Pass one value for each channel, and check where the channels lie."
                )
            values[name] = jnp.expand_dims(array.astype(accumulator(self.x.dtype)), self.other_axes)
        return dataclasses.replace(self, **values)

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
        return reference.normalise(self.x, axes, self.scale, self.addends, **keywords)

    def rescale(self, x: Array, mean: Array, factor: Array, context: Context) -> Array:
        factor = factor if self.scale is None else factor * self.scale
        return rescale(x, mean, factor, self.addends, self.function, x.dtype, context)

    def as_matrix(self, op: BatchOp, context: Context) -> tuple[Array, Array, Array]:
        """Returns `y`, the mean and the variance, by way of a matrix with a column a feature."""
        order, channels = [*self.other_axes, *self.features], math.prod(self.feature_shape)
        kind = op.name.removesuffix("_norm")
        spare = -channels % 8 if kind == "batch" else 0

        def arrange(x: Array) -> Array:
            matrix = x.transpose(order).reshape(-1, channels)
            return jnp.pad(matrix, [(0, 0), (0, spare)]) if spare else matrix

        relu = kind == "batch" and self.function.kind == "relu"
        residual = self.residual if relu else None  # Only a relu takes it into the kernel.
        operands = jax.tree.map(arrange, (self.x, *self._scale_and_bias(), residual))
        sizes = [self.x.shape[axis] for axis in self.other_axes[1:] if kind == "batch"]
        norm = Norm(kind, float(self.epsilon), relu, (math.prod(sizes[:-1]), math.prod(sizes[-1:])))
        rows = None if kind == "batch" else 0
        axes = BatchAxes((rows, None, None, None), rows)
        results = op(*operands, context=context, axes=axes, norm=norm)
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
        operands = pixels, *(a.ravel() for a in self._scale_and_bias())
        params = dict(num_groups=num_groups, epsilon=self.epsilon, function=self.function)
        y = op(*operands, context=context, axes=BatchAxes((0, None, None)), **params)
        return jnp.moveaxis(y.reshape(x.shape), -1, band)

    def _scale_and_bias(self) -> list[Array]:
        shape, wide = kept(self.x.shape, self.other_axes), accumulator(self.x.dtype)
        pairs = (self.scale, 1), (self.bias, 0)
        return [
            jnp.full(shape, default, wide) if given is None else given for given, default in pairs
        ]

    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARRAYS}

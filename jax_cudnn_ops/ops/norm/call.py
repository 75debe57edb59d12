"""One call of a norm: its checked arguments, and their way to a routine or to the formulas."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.core import arguments, sharding
from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.backend import Kernel, Objection, dispatch
from jax_cudnn_ops.core.dtypes import FLOAT32, FLOAT64, accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.ops.common.shapes import kept
from jax_cudnn_ops.ops.norm import native_group as group_norm_kernel
from jax_cudnn_ops.ops.norm import reference as norm_formulas
from jax_cudnn_ops.ops.norm.cudnn import Norm
from jax_cudnn_ops.ops.pointwise.activation import Activation

Axes = tuple[int, ...]
Compute = Callable[["NormCall", Options], Any]
_BY_LAYER_NORM = "XLA is faster than a layer norm between transposes"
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

    def dispatch(
        self,
        compute: Compute,
        implementation: str | None,
        objection: Objection,
        kernel: tuple[Compute, Objection] | None = None,
        *,
        replicated: int = 0,
    ) -> Any:
        def run(compute: Compute, options: Options) -> Any:
            def on_arrays(x: Array, arrays: dict[str, Any]) -> Any:
                return compute(dataclasses.replace(self, **arrays), options)

            arrays = self._arrays() | arguments.traced(epsilon=self.epsilon)
            return sharding.keep_sharded(on_arrays, self.x, arrays, replicated=replicated)

        return dispatch(
            self.op,
            functools.partial(run, compute),
            [self.x],
            implementation,
            lambda: self._limit() or objection(),
            kernel and Kernel(functools.partial(run, kernel[0]), kernel[1]),
        )

    def dispatch_groups(self, compute: Compute, implementation: str | None, groups: int) -> Any:
        """For a group norm."""

        def against_kernel() -> str | None:
            is_last = self.features == (self.x.ndim - 1,)
            layout = None if is_last else "the kernel wants the channels last"
            return self._group_limit(groups) or layout

        kernel = functools.partial(NormCall._on_group_kernel, groups=groups), against_kernel
        return self.dispatch(compute, implementation, lambda: _BY_LAYER_NORM, kernel)

    def kernel_limit(self) -> str | None:
        return None if isinstance(self.epsilon, float) else "the kernel takes epsilon as a constant"

    def suits_a_routine(self, options: Options) -> bool:
        return options.implementation != "xla" and self.x.size > 0 and self._limit() is None

    def composed(self, axes: Axes, options: Options, **keywords: Any) -> tuple[Array, Array, Array]:
        return norm_formulas.normalise(
            self.x,
            axes,
            self.scale,
            self.addends,
            epsilon=self.epsilon,
            function=self.function,
            options=options,
            **keywords,
        )

    def rescale(self, x: Array, mean: Array, factor: Array, options: Options) -> Array:
        factor = factor if self.scale is None else factor * self.scale
        return norm_formulas.rescale(x, mean, factor, self.addends, self.function, x.dtype, options)

    def by_items(self, options: Options) -> Array:
        """Keeps the batch and the features apart. cuDNN's own instance norm gives wrong numbers."""
        axes = self.other_axes[1:]
        if not self.suits_a_routine(options):
            return self.composed(axes, options)[0]
        bare = NormCall(self.op, self.x, axes, self.epsilon, Activation.after(self.op, None))
        one = jnp.ones((1,) * self.x.ndim, FLOAT32)
        return self.rescale(bare.on_routine("layer", options)[0], 0 * one, one, options)

    def on_routine(self, kind: str, options: Options, cls: type[Norm] = Norm) -> list[Array]:
        """Returns `y`, the mean and the variance, by way of a matrix with a column a feature."""
        order, channels = [*self.other_axes, *self.features], math.prod(self.feature_shape)
        spare = -channels % 8 if kind == "batch" else 0

        def arrange(x: Array) -> Array:
            matrix = x.transpose(order).reshape(-1, channels)
            return jnp.pad(matrix, [(0, 0), (0, spare)]) if spare else matrix

        def parameter(given: Array | None, default: float) -> Array:
            shape = kept(self.x.shape, self.other_axes)
            wide = accumulator(self.x.dtype)
            return arrange(jnp.full(shape, default, wide) if given is None else given)

        relu = kind == "batch" and self.function.kind == "relu"
        residual = [] if self.residual is None else [self.residual]
        operands = [arrange(self.x), parameter(self.scale, 1), parameter(self.bias, 0)]
        if relu:  # Only a relu takes the residual into the routine.
            operands += map(arrange, residual)
        sizes = [self.x.shape[axis] for axis in self.other_axes[1:] if kind == "batch"]
        image = math.prod(sizes[:-1]), math.prod(sizes[-1:])
        routine = cls(kind, float(self.epsilon), relu, len(operands) == 4, image)
        y, mean, _, variance = (a[..., :channels] for a in reserve.run(routine, operands, options))
        y = y.reshape([self.x.shape[axis] for axis in order]).transpose(np.argsort(order))
        if not relu:
            on_cudnn = options.implementation == "cudnn"
            y = self.function.apply(
                [y, *residual], y.dtype, options if on_cudnn else Options("xla")
            )
        return [y, mean, variance]

    def _on_group_kernel(self, options: Options, groups: int) -> Array:
        if limit := self._group_limit(groups):
            raise UnsupportedError(limit)
        (band,), (channels,) = self.features, self.feature_shape
        x = jnp.moveaxis(self.x, band, -1)
        parameters = [
            jnp.full(channels, default, accumulator(x.dtype)) if given is None else given.ravel()
            for given, default in [(self.scale, 1), (self.bias, 0)]
        ]
        routine = group_norm_kernel.GroupNorm(groups, float(self.epsilon), self.function)
        pixels = x.reshape(len(x), math.prod(x.shape[1:-1]), channels)
        (y,) = reserve.run(routine, [pixels, *parameters], options)
        return jnp.moveaxis(y.reshape(x.shape), -1, band)

    def _group_limit(self, groups: int) -> str | None:
        (channels,) = self.feature_shape
        return self.kernel_limit() or group_norm_kernel.limit(self.x.dtype, channels, groups)

    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARRAYS}

    def _limit(self) -> str | None:
        """Why the norm routines cannot serve. Under `"cudnn"` the formulas then run on cuDNN."""
        if self.x.dtype == FLOAT64:
            return "cuDNN's norms take no float64"
        return None if isinstance(self.epsilon, float) else "cuDNN takes epsilon as a constant"

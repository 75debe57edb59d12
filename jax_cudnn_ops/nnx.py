"""Flax NNX layers on this library's ops.

`Conv`, `ConvTranspose`, `BatchNorm`, `LayerNorm` and `GroupNorm` are subclasses of their namesakes,
with the same constructors and variables. An option that no op covers runs Flax's own code.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

import jax_cudnn_ops as jco
from jax_cudnn_ops.core import arguments, patches
from jax_cudnn_ops.core.dtypes import FLOATS
from jax_cudnn_ops.ops.common.windows import SAME
from jax_cudnn_ops.ops.recurrent.weights import Layer, LSTMState, RNNWeights, as_layers, with_biases

__all__ = [
    "GRU",
    "LSTM",
    "BandBias",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "GroupNorm",
    "LayerNorm",
]


class Conv(nnx.Conv):
    """`flax.nnx.Conv`, on `conv`.

    Examples:
        >>> layer = jco.nnx.Conv(3, 16, (3, 3), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 8, 8, 3)), activation="relu").shape
        (2, 8, 8, 16)
    """

    def __call__(
        self,
        inputs: Array,
        out_sharding: Any = None,
        *,
        residual: Array | None = None,
        activation: str | None = None,
    ) -> Array:
        """`activation(conv(inputs) + residual)`, for `inputs (*batch, *spatial, in_features)`."""
        names = (*SAME, "VALID", *["CAUSAL"] * (len(self.kernel_size) == 1))
        is_plain = (
            self.conv_general_dilated is lax.conv_general_dilated
            and not patches.of_products()
            and self.preferred_element_type is None
            and out_sharding is None
            and np.all(np.equal(self.input_dilation or 1, 1))
            and (not isinstance(self.padding, str) or self.padding in names)
            and 1 <= len(self.kernel_size) <= 3
            and (self.mask is None or self.mask.shape == self.kernel.shape)
        )
        if is_plain:
            kernel = self.kernel[...] if self.mask is None else self.kernel[...] * self.mask
            arrays = inputs, kernel, _value(self.bias)
            promoted: Any = self.promote_dtype(arrays, dtype=self.dtype)
        if not (is_plain and _are_floats(*promoted)):
            more = () if out_sharding is None else (out_sharding,)
            return _finish(jco.accelerate(super().__call__)(inputs, *more), residual, activation)
        return jco.conv(
            *promoted,
            strides=1 if self.strides is None else self.strides,
            padding=self.padding,
            dilation=1 if self.kernel_dilation is None else self.kernel_dilation,
            groups=self.feature_group_count,
            residual=None if residual is None else jnp.astype(residual, promoted[0].dtype),
            activation=activation,
            precision=self.precision,
        )


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, under `accelerate`.

    Examples:
        >>> layer = jco.nnx.ConvTranspose(8, 3, (4, 4), (2, 2), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 5, 5, 8))).shape
        (2, 10, 10, 3)
    """

    def __call__(self, inputs: Array) -> Array:
        """For `inputs (*batch, *spatial, in_features)`."""
        return jco.accelerate(super().__call__)(inputs)


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, on `batch_norm` and `batch_norm_inference`.

    Examples:
        >>> layer = jco.nnx.BatchNorm(1, momentum=0.5, epsilon=0, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[1.0], [5.0]]), activation="relu")[:, 0], layer.mean[...])
        [0. 1.] [1.5]
    """

    def __call__(
        self,
        x: Array,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
        residual: Array | None = None,
        activation: str | None = None,
    ) -> Array:
        """`activation(norm(x) + residual)`, for `x` with `num_features` along `axis`."""
        is_frozen = self.use_running_average if use_running_average is None else use_running_average
        promoted, dtype = _promote(self, x, self.mean[...], self.var[...])
        is_plain = (
            is_frozen is not None
            and isinstance(self.axis, int)
            and (is_frozen or self.axis_index_groups is None)
            # Flax gives the devices' masked means equal weights, whatever their counts.
            and (is_frozen or mask is None or self.axis_name is None)
        )
        if not (is_plain and _are_floats(*promoted)):
            y = super().__call__(x, use_running_average, mask=mask)
            return _finish(y, residual, activation)
        x, mean, var, scale, bias = promoted
        options: dict[str, Any] = dict(
            axis=self.axis, epsilon=self.epsilon, residual=residual, activation=activation
        )
        if is_frozen:
            return jco.batch_norm_inference(x, mean, var, scale, bias, **options).astype(dtype)
        y, mean, var = jco.batch_norm(
            x, scale, bias, axis_name=self.axis_name, mask=mask, **options
        )
        for running, found in [(self.mean, mean), (self.var, var)]:
            average = self.momentum * running[...] + (1 - self.momentum) * found
            running[...] = lax.stop_gradient(average)
        return y.astype(dtype)


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, on `layer_norm`.

    Examples:
        >>> print(jco.nnx.LayerNorm(2, epsilon=0, rngs=nnx.Rngs(0))(jnp.array([1.0, 5.0])))
        [-1.  1.]
    """

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """For `x (..., num_features)`."""
        promoted, dtype = _promote(self, x)
        is_over_rows = all(
            np.ravel(axes).tolist() in ([-1], [jnp.ndim(x) - 1])
            for axes in (self.reduction_axes, self.feature_axes)
        )
        if not (
            is_over_rows and mask is None and self.axis_name is None and _are_floats(*promoted)
        ):
            return super().__call__(x, mask=mask)
        return jco.layer_norm(*promoted, epsilon=self.epsilon).astype(dtype)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, on `group_norm`.

    Examples:
        >>> layer = jco.nnx.GroupNorm(4, 2, epsilon=0, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[1.0, 5.0, 8.0, 6.0]]), activation="relu"))
        [[0. 1. 1. 0.]]
    """

    def __call__(
        self, x: Array, *, mask: Array | None = None, activation: str | None = None
    ) -> Array:
        """`activation(norm(x))`, for `x (N, ..., num_features)`."""
        promoted, dtype = _promote(self, x)
        is_plain = all(
            option is None for option in (self.reduction_axes, self.axis_name, mask)
        ) and jnp.shape(x)[1:][-1:] == (self.num_groups * self.group_size,)
        if not (is_plain and _are_floats(*promoted)):
            return _finish(super().__call__(x, mask=mask), None, activation)
        x, scale, bias = promoted
        y = jco.group_norm(
            x, self.num_groups, scale, bias, epsilon=self.epsilon, activation=activation
        )
        return y.astype(dtype)


class BandBias(nnx.Module):
    """`band_bias`, with a parameter `bias (num_features,)`.

    Args:
        num_features: the size of the band axis.
        axis: the band axis.
        activation: a name that `jco.activation` takes.
        dtype: of the result. By default the input and the bias promote.
        param_dtype: of the bias.
        bias_init: its initializer.
        rngs: for that.

    Examples:
        >>> layer = jco.nnx.BandBias(2, activation="relu", rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[-1.0, 2.0]])))
        [[0. 2.]]
    """

    def __init__(
        self,
        num_features: int,
        *,
        axis: int = -1,
        activation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        size = arguments.integer("BandBias", "num_features", num_features, minimum=0)
        self.bias = nnx.Param(bias_init(rngs.params(), (size,), param_dtype))
        self.axis, self.activation, self.dtype = axis, activation, dtype

    def __call__(self, x: Array) -> Array:
        """For `x` with `num_features` along `axis`."""
        x, bias = _cast((x, self.bias[...]), self.dtype)
        return jco.band_bias(x, bias, axis=self.axis, activation=self.activation)


class _Direction(nnx.Module):
    """An `RNNWeights` as parameters."""

    def __init__(self, weights: RNNWeights) -> None:
        for name, array in weights._asdict().items():
            setattr(self, name, nnx.data(None) if array is None else nnx.Param(array))

    def read(self) -> RNNWeights:
        arrays: list[Any] = [_value(getattr(self, name)) for name in RNNWeights._fields]
        return RNNWeights(*arrays)


class _Recurrent(nnx.Module):
    _cell: str

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        proj_size: int | None = None,
        use_bias: bool = True,
        dropout_rate: float = 0.0,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        weights = jco.init_rnn(
            rngs.params(),
            self._cell,
            in_features,
            hidden_features,
            num_layers=num_layers,
            bidirectional=bidirectional,
            proj_size=proj_size,
            use_bias=use_bias,
            dtype=param_dtype,
        )
        self.layers = nnx.List(
            [nnx.List(list(map(_Direction, layer))) for layer in as_layers(self._cell, weights)]
        )
        self.dropout_rate = arguments.bounded(self._cell, "dropout_rate", dropout_rate, most=1)
        self.rngs = rngs.dropout.fork() if self.dropout_rate else nnx.data(None)
        self.deterministic = False
        self.time_major, self.dtype, self.precision = time_major, dtype, precision

    @property
    def weights(self) -> list[Layer]:
        """The parameters, as the functions and `jco.convert` take them."""
        layers: Any = [tuple(direction.read() for direction in layer) for layer in self.layers]
        return [layer if len(layer) == 2 else layer[0] for layer in layers]

    def load_weights(self, weights: Sequence[Layer]) -> None:
        """Sets the parameters, from `weights` of their own shapes. A bias left out is zero."""
        given, own = (as_layers("load_weights", each) for each in (weights, self.weights))
        if own[0][0].b_ih is not None:
            given = [tuple(map(with_biases, layer)) for layer in given]
        found, expected = (jax.tree.map(jnp.shape, each) for each in (given, own))
        if found != expected:
            raise ValueError(
                f"load_weights: weights must have the layer's shapes {expected}, got {found}. "
                "Build the layer with the same sizes, layers, directions and biases."
            )
        for layer, directions in zip(self.layers, given, strict=True):
            for direction, arrays in zip(layer, directions, strict=True):
                for name, array in arrays._asdict().items():
                    if (parameter := getattr(direction, name)) is not None:
                        parameter[...] = jnp.asarray(array, parameter.dtype)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            deterministic: if True, there is no dropout.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _run(self, x: ArrayLike, state: Any, **keywords: Any) -> Any:
        if self.rngs is not None and not self.deterministic:
            keywords |= dict(dropout_rate=self.dropout_rate, key=self.rngs())
        # An LSTM's `c` and a GRU's state accumulate, so they keep their own dtype.
        if isinstance(state, LSTMState):
            state = state._replace(h=_cast(state.h, self.dtype))
        return getattr(jco, self._cell)(
            *_cast((arguments.array(self._cell, "x", x), self.weights), self.dtype),
            state,
            time_major=self.time_major,
            precision=self.precision,
            **keywords,
        )


class LSTM(_Recurrent):
    """`lstm`, with its weights as parameters. `eval()` turns its dropout off.

    It takes the keywords of `init_rnn` and `lstm`. `dtype` is that of the computation, and
    `param_dtype` that of the weights.

    Examples:
        >>> layer = jco.nnx.LSTM(8, 16, bidirectional=True, rngs=nnx.Rngs(0))
        >>> y, state = layer(jnp.ones((2, 5, 8)), lengths=[5, 3])
        >>> y.shape, state.h.shape
        ((2, 5, 32), (2, 2, 16))
    """

    _cell = "lstm"

    def __call__(
        self,
        x: ArrayLike,
        state: LSTMState | None = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
    ) -> tuple[Array, LSTMState]:
        """The outputs and the last state, for `x (B, T, in_features)`."""
        return self._run(x, state, lengths=lengths, resets=resets)


class GRU(_Recurrent):
    """`gru`, with its weights as parameters. Its constructor is `LSTM`'s.

    Examples:
        >>> y, h = jco.nnx.GRU(8, 16, num_layers=3, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 8)))
        >>> y.shape, h.shape
        ((2, 5, 16), (3, 2, 16))
    """

    _cell = "gru"

    def __call__(
        self,
        x: ArrayLike,
        state: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """The outputs and the last `h`, for `x (B, T, in_features)`."""
        return self._run(x, state, lengths=lengths, resets=resets)


def _value(parameter: nnx.Param | None) -> Array | None:
    return None if parameter is None else parameter[...]


def _cast(arrays: Any, dtype: DTypeLike | None) -> Any:
    return arrays if dtype is None else jax.tree.map(lambda x: jnp.asarray(x, dtype), arrays)


def _are_floats(*arrays: Array | None) -> bool:
    return all(x is None or x.dtype in FLOATS for x in arrays)


def _promote(norm: Any, x: Array, *statistics: Array) -> tuple[list[Any], np.dtype]:
    """`x`, the statistics, the scale and the bias as Flax takes them, and its result's dtype."""
    parameters = _value(norm.scale), _value(norm.bias)
    x, *rest = norm.promote_dtype((x, *statistics, *parameters), dtype=norm.dtype)
    dtype = jnp.dtype(norm.dtype or jnp.result_type(x, *(p for p in rest[-2:] if p is not None)))
    return [x.astype(jnp.promote_types(x.dtype, dtype)), *rest], dtype


def _finish(y: Array, residual: Array | None, activation: str | None) -> Array:
    """What the ops would have fused."""
    if residual is not None:
        if jnp.shape(residual) != y.shape:
            raise ValueError(
                f"residual must have the result's shape {y.shape}, got {jnp.shape(residual)}. "
                "Broadcast it first."
            )
        y += jnp.astype(residual, y.dtype)
    return y if activation is None else jco.activation(y, activation, implementation="xla")

"""Equinox layers on this library's ops. They take one sequence, so `jax.vmap` them over a batch."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

import jax_cudnn_ops as jco
from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.ops.recurrent.weights import Layer, LSTMState

__all__ = ["GRU", "LSTM"]


class _Recurrent(eqx.Module):
    _cell: ClassVar[str]

    weights: list[Layer]
    inference: bool | None
    dropout_rate: float = eqx.field(static=True)
    precision: PrecisionLike = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        proj_size: int | None = None,
        use_bias: bool = True,
        dropout_rate: float = 0.0,
        inference: bool = False,
        dtype: DTypeLike | None = None,
        precision: PrecisionLike = None,
        key: Array,
    ) -> None:
        self.weights = jco.init_rnn(
            key,
            self._cell,
            input_size,
            hidden_size,
            num_layers=num_layers,
            bidirectional=bidirectional,
            proj_size=proj_size,
            use_bias=use_bias,
            dtype=jnp.result_type(float) if dtype is None else dtype,
        )
        self.dropout_rate = arguments.bounded(self._cell, "dropout_rate", dropout_rate, most=1)
        # Without dropout all leaves are arrays, so plain `jax.grad` takes the layer.
        self.inference = inference if self.dropout_rate else None
        self.precision = precision

    def _run(self, x: ArrayLike, state: Any, **keywords: Any) -> Any:
        x = arguments.array(self._cell, "x", x)
        if x.ndim != 2:
            raise ValueError(
                f"{type(self).__name__}: x must have shape (T, input_size), got {x.shape}. "
                "For a batch, use jax.vmap(layer)."
            )
        rate = 0.0 if self.inference else self.dropout_rate
        return getattr(jco, self._cell)(
            x, self.weights, state, dropout_rate=rate, precision=self.precision, **keywords
        )


class LSTM(_Recurrent):
    """`lstm`, holding its `weights`. `eqx.nn.inference_mode` turns its dropout off.

    It takes the keywords of `init_rnn` and `lstm`.

    Examples:
        >>> layer = jco.equinox.LSTM(8, 16, key=jax.random.key(0))
        >>> y, state = jax.vmap(layer)(jnp.ones((2, 5, 8)))
        >>> y.shape, state.h.shape
        ((2, 5, 16), (2, 1, 16))
    """

    _cell = "lstm"

    def __call__(
        self,
        x: ArrayLike,
        state: LSTMState | None = None,
        *,
        length: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[Array, LSTMState]:
        """The outputs and the last state, for `x (T, input_size)`. `key` is for dropout."""
        return self._run(x, state, lengths=length, resets=resets, key=key)


class GRU(_Recurrent):
    """`gru`, holding its `weights`. Its constructor is `LSTM`'s.

    Examples:
        >>> y, h = jco.equinox.GRU(8, 16, key=jax.random.key(0))(jnp.ones((5, 8)), length=3)
        >>> y.shape, h.shape
        ((5, 16), (1, 16))
    """

    _cell = "gru"

    def __call__(
        self,
        x: ArrayLike,
        state: ArrayLike | None = None,
        *,
        length: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[Array, Array]:
        """The outputs and the last `h`, for `x (T, input_size)`. `key` is for dropout."""
        return self._run(x, state, lengths=length, resets=resets, key=key)

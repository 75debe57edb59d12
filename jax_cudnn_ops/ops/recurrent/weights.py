"""The weights and states of recurrent networks: their types, initialisation and checks."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_cudnn_ops.core import arguments

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
_MAX_LAYERS = 4096  # Each one is drawn, and later traced, on its own.
_MAX_WEIGHTS = 2**35  # 128 GiB of float32.


class RNNWeights(NamedTuple):
    """One direction of one layer, in PyTorch's shapes and gate order.

    An LSTM has the gates i, f, g, o, a GRU has r, z, n, and a plain RNN has one.

    Attributes:
        w_ih: `(gates * hidden, input)`. With None, the input is added to every gate as it is.
        w_hh: `(gates * hidden, output)`, where `output` is `hidden` unless there is a projection.
        b_ih: `(gates * hidden,)`, or None.
        b_hh: likewise.
        w_hr: an LSTM's projection, `(output, hidden)`, or None.
    """

    w_ih: Array | None
    w_hh: Array
    b_ih: Array | None = None
    b_hh: Array | None = None
    w_hr: Array | None = None


class LSTMState(NamedTuple):
    """`h` is `(layers * directions, B, output)` and `c` is `(layers * directions, B, hidden)`."""

    h: Array
    c: Array


# Pickles and exported pytrees hold these names, so they must not follow the files.
for _type in (RNNWeights, LSTMState):
    _type.__module__ = "jax_cudnn_ops"
    jax.export.register_namedtuple_serialization(
        _type, serialized_name=f"jax_cudnn_ops.{_type.__name__}"
    )

Layer = RNNWeights | tuple[RNNWeights, RNNWeights]


def init_rnn(
    key: Array,
    cell: str,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    proj_size: int | None = None,
    use_bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> list[Layer]:
    """Draws weights for `lstm`, `gru` or `rnn`, uniform within `1 / sqrt(hidden_size)` of zero.

    The sizes may come to at most `2 ** 35` weights in all.

    Args:
        key: a random key.
        cell: `"lstm"`, `"gru"` or `"rnn"`.
        input_size: the features of the input.
        hidden_size: those of each gate.
        num_layers: the length of the list returned, at most 4,096.
        bidirectional: whether each entry is a `(forward, backward)` pair of `RNNWeights`.
        proj_size: for an LSTM, the size that `h` is projected to.
        use_bias: whether there are `b_ih` and `b_hh`.
        dtype: a float type.

    Examples:
        >>> (layer,) = jco.init_rnn(jax.random.key(0), "gru", 8, 16)
        >>> layer.w_ih.shape, layer.w_hh.shape
        ((48, 8), (48, 16))
    """
    op = "init_rnn"
    key = arguments.key(op, key)
    gates = GATES[arguments.choice(op, "cell", cell, GATES)]
    features = arguments.integer(op, "input_size", input_size, minimum=0)
    hidden = output = arguments.integer(op, "hidden_size", hidden_size, minimum=1)
    layers = arguments.integer(op, "num_layers", num_layers, minimum=1)
    if proj_size is not None:
        output = arguments.integer(op, "proj_size", proj_size, minimum=1)
        if cell != "lstm":
            raise ValueError(f'{op}: proj_size must go with "lstm", got {cell!r}. Leave it out.')
    if dtype is not None:  # None is JAX's default float.
        arguments.float_dtype(op, dtype)
    if layers > _MAX_LAYERS:
        raise ValueError(
            f"{op}: num_layers must be at most {_MAX_LAYERS}, got {layers}. Pass fewer, or join "
            "the lists of several calls."
        )
    bidirectional = arguments.flag(op, "bidirectional", bidirectional)
    use_bias = arguments.flag(op, "use_bias", use_bias)
    directions, rows = 2 if bidirectional else 1, gates * hidden

    def shapes(layer: int) -> list[tuple[int, ...] | None]:
        inputs, bias = directions * output if layer else features, (rows,) if use_bias else None
        projection = None if proj_size is None else (output, hidden)
        return [(rows, inputs), (rows, output), bias, bias, projection]

    count = directions * sum(
        math.prod(shape) for i in range(layers) for shape in shapes(i) if shape
    )
    if count > _MAX_WEIGHTS:
        raise ValueError(
            f"{op}: the network must have at most 2**35 = {_MAX_WEIGHTS:,} weights, got {count:,}. "
            "Pass a smaller input_size, hidden_size, proj_size or num_layers."
        )
    bound = 1 / math.sqrt(hidden)

    def draw(layer: int, direction: int) -> RNNWeights:
        keys = jax.random.split(jax.random.fold_in(key, 2 * layer + direction), len(shapes(layer)))
        drawn: list[Any] = [
            shape and jax.random.uniform(k, shape, dtype, -bound, bound)
            for k, shape in zip(keys, shapes(layer), strict=True)
        ]
        return RNNWeights(*drawn)

    return [(draw(i, 0), draw(i, 1)) if bidirectional else draw(i, 0) for i in range(layers)]


def as_layers(op: str, weights: Any) -> list[tuple[RNNWeights, ...]]:
    """One tuple of directions for each layer. A lone `RNNWeights` is one layer.

    A checkpoint restored with no target has lost its types, so a dict may stand for an `RNNWeights`
    or a list, and the whole may be the state of one of our NNX or Equinox layers.
    """
    if isinstance(weights, Mapping):
        for name, setting in (("layers", "rngs"), ("weights", "inference")):
            if _present(weights).keys() - {setting} == {name}:
                return as_layers(op, weights[name])
    layers = [weights] if _is_direction(weights) else _as_list(weights)
    if not layers:
        raise TypeError(
            f"{op}: weights must be a list with an entry for each layer, got {_outline(weights)}. "
            "Make one with init_rnn or jax_cudnn_ops.convert."
        )
    result = []
    for index, layer in enumerate(layers):
        directions = [layer] if _is_direction(layer) else _as_list(layer)
        if len(directions) not in (1, 2) or not all(map(_is_direction, directions)):
            raise TypeError(
                f"{op}: weights[{index}] must be an RNNWeights or a (forward, backward) pair of "
                f"them, got {_outline(layer)}. Wrap the arrays in RNNWeights."
            )
        result.append(tuple(_as_direction(op, index, direction) for direction in directions))
    return result


def unbox(value: Any) -> Any:
    """What a Linen box or an NNX variable holds, also once a checkpoint has made it a dict."""
    if isinstance(value, Mapping):
        return unbox(value["value"]) if list(value) == ["value"] else value
    for method in ("unbox", "get_value"):
        if hasattr(type(value), method):
            return unbox(getattr(value, method)())
    return value


def _is_direction(value: Any) -> bool:
    is_restored = isinstance(value, Mapping) and any(name in value for name in RNNWeights._fields)
    return is_restored or isinstance(value, RNNWeights)


def _as_direction(op: str, layer: int, value: Any) -> RNNWeights:
    if isinstance(value, RNNWeights):
        return value
    given = _present(value)
    if "w_hh" not in given or given.keys() - RNNWeights._fields:
        raise ValueError(
            f"{op}: weights[{layer}] must have w_hh, and no entries but {RNNWeights._fields}, got "
            f"{list(given)}. Fold any others into those, or remove them."
        )
    fields: list[Any] = [given.get(name) for name in RNNWeights._fields]
    return RNNWeights(*fields)


def _as_list(value: Any) -> list[Any]:
    """The items of a sequence or of a dict with the keys 0, 1, and so on. Otherwise none."""
    if not isinstance(value, Mapping):
        return list(value) if isinstance(value, Sequence) else []
    items = {str(key): item for key, item in value.items()}
    indices = [str(index) for index in range(len(value))]
    return [items[index] for index in indices] if items.keys() == set(indices) else []


def _present(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """The unboxed entries that are not None, which some checkpoints store as an empty container."""
    unboxed = {name: unbox(value) for name, value in entries.items()}
    return {
        name: value
        for name, value in unboxed.items()
        if value is not None and (not isinstance(value, Mapping | list | tuple) or value)
    }


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a mapping with the keys {list(value)!r:.200}"
    name = type(value).__name__
    return f"a {name} of length {len(value)}" if isinstance(value, Sequence) else name


def _describe(field: str, layer: int, direction: int | None) -> str:
    return f"weights[{layer}]{'' if direction is None else [direction]}.{field}"


@dataclasses.dataclass(frozen=True)
class Network:
    """Checked weights, as arrays."""

    layers: list[tuple[RNNWeights, ...]]
    hidden: int
    output: int

    @property
    def directions(self) -> int:
        return len(self.layers[0])

    @classmethod
    def parse(
        cls,
        op: str,
        cell: str,
        weights: Any,
        features: int,
        describe: Callable[..., str] = _describe,
    ) -> "Network":
        """`describe(field, layer, direction)` names an entry in errors."""
        layers = as_layers(op, weights)
        first, gates = layers[0][0], GATES[cell]
        sides = [0, 1] if len(layers[0]) == 2 else [None]
        name = describe("w_hh", 0, sides[0])
        w_hh = arguments.real(op, name, first.w_hh)
        if w_hh.ndim != 2 or w_hh.shape[0] % gates or not w_hh.size:
            raise ValueError(
                f"{op}: {name} must have shape ({gates} * hidden, hidden), got "
                f"{w_hh.shape}. Check that the weights are for {cell!r}, and not transposed."
            )
        hidden, is_projected = w_hh.shape[0] // gates, cell == "lstm" and first.w_hr is not None
        output = w_hh.shape[1] if is_projected else hidden

        def check(direction: RNNWeights, layer: int, side: int | None) -> RNNWeights:
            inputs = len(sides) * output if layer else features
            if direction.w_ih is None and inputs != hidden:
                raise ValueError(
                    f"{op}: without w_ih, the input of layer {layer} must have the hidden size "
                    f"{hidden}, got {inputs}. Pass a w_ih of shape {(gates * hidden, inputs)}."
                )
            if (direction.w_hr is not None) != is_projected:
                raise ValueError(
                    f"{op}: w_hr must be in every layer of an LSTM or in none, and layer {layer} "
                    f"{'lacks' if is_projected else 'has'} one. Make the layers alike."
                )
            rows = gates * hidden
            shapes = [(rows, inputs), (rows, output), (rows,), (rows,), (output, hidden)]
            arrays: list[Any] = [
                None
                if value is None and field != "w_hh"
                else _check_array(op, describe(field, layer, side), value, shape)
                for field, value, shape in zip(RNNWeights._fields, direction, shapes, strict=True)
            ]
            return RNNWeights(*arrays)

        checked = []
        for index, layer in enumerate(layers):
            if len(layer) != len(layers[0]):
                raise ValueError(
                    f"{op}: all layers must have the same directions, got {len(layers[0])} in "
                    f"weights[0] and {len(layer)} in weights[{index}]. Make one call of each kind."
                )
            checked.append(
                tuple(check(w, index, side) for w, side in zip(layer, sides, strict=True))
            )
        return cls(checked, hidden, output)

    def complete(self, weights: RNNWeights) -> RNNWeights:
        """With zeros for a missing bias and identities for a skipped input."""
        rows, dtype = len(weights.w_hh), weights.w_hh.dtype
        if weights.w_ih is None:
            identity = jnp.eye(self.hidden, dtype=dtype)
            weights = weights._replace(w_ih=jnp.tile(identity, (rows // self.hidden, 1)))
        return with_biases(weights, dtype)


def with_biases(weights: RNNWeights, dtype: DTypeLike | None = None) -> RNNWeights:
    """A missing bias becomes zeros of `dtype`."""
    zeros = jnp.zeros(jnp.shape(weights.w_hh)[:1], dtype)
    b_ih, b_hh = (zeros if bias is None else bias for bias in (weights.b_ih, weights.b_hh))
    return weights._replace(b_ih=b_ih, b_hh=b_hh)


def _check_array(op: str, name: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = arguments.real(op, name, value)
    if array.shape != shape:
        raise ValueError(
            f"{op}: {name} must have shape {shape}, got {array.shape}. Check that the weights are "
            f"for this cell and input size, in PyTorch's layout, as init_rnn makes them."
        )
    return array

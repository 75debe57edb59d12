"""Recurrent weights from and to other libraries. None of those is imported."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.ops.recurrent.weights import GATES, Layer, Network, RNNWeights, as_layers

__all__ = ["rnn_from_equinox", "rnn_from_flax", "rnn_from_torch", "rnn_to_torch"]

_TORCH_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
_TORCH_KEY = re.compile(rf"({'|'.join(_TORCH_NAMES)})_l(\d+)(_reverse)?")

# The names of a Flax cell's dense layers on the input and on the state, gate by gate.
_FLAX_LAYOUTS = (
    (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")),
    (("ir", "iz", "in"), ("hr", "hz", "hn")),
    (("dense_i",), ("dense_h",)),
    (("i",), ("h",)),
)


def rnn_from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> list[Layer]:
    """Reads the weights of a `torch.nn.LSTM`, `GRU` or `RNN`.

    Args:
        state_dict: tensors or arrays, under names such as `weight_ih_l0`. Others are ignored.
        prefix: what comes before those names, such as `"encoder.rnn."`.

    Examples:
        >>> saved = {"rnn.weight_ih_l0": np.ones((12, 2)), "rnn.weight_hh_l0": np.ones((12, 3))}
        >>> (layer,) = jco.convert.rnn_from_torch(saved, "rnn.")
        >>> layer.w_hh.shape, layer.b_hh
        ((12, 3), None)
    """
    op = "rnn_from_torch"
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"{op}: state_dict must be a mapping, got {type(state_dict).__name__}. "
            "Pass module.state_dict()."
        )
    if prefix and f"{prefix}.weight_ih_l0" in state_dict:
        prefix += "."
    keys = (key.removeprefix(prefix) for key in state_dict if key.startswith(prefix))
    found = [match.groups("") for match in map(_TORCH_KEY.fullmatch, keys) if match]
    names = {"weight_ih", "weight_hh", *(name for name, _, _ in found)}
    names |= {"bias_ih", "bias_hh"} if names & {"bias_ih", "bias_hh"} else set()
    suffixes = sorted({"", *(suffix for _, _, suffix in found)})
    depth = 1 + max((int(layer) for _, layer, _ in found), default=0)

    def read(key: str) -> Array:
        if key not in state_dict:
            others = [
                k.removesuffix("weight_ih_l0") for k in state_dict if k.endswith("weight_ih_l0")
            ]
            raise ValueError(
                f"{op}: state_dict must hold {key!r}, and does not. Check prefix={prefix!r}: "
                f"the prefixes of its recurrent modules are {others}."
            )
        return _from_tensor(state_dict[key])

    def direction(layer: int, suffix: str) -> RNNWeights:
        keys = {name: f"{prefix}{name}_l{layer}{suffix}" for name in names}
        arrays: list[Any] = [read(keys[name]) if name in names else None for name in _TORCH_NAMES]
        return RNNWeights(*arrays)

    layers = [tuple(direction(layer, suffix) for suffix in suffixes) for layer in range(depth)]
    result: list[Any] = [layer if len(layer) == 2 else layer[0] for layer in layers]

    def describe(field: str, layer: int, direction: int | None) -> str:
        return repr(prefix + _torch_key(field, layer, direction))

    _check(op, result, describe)
    return result


def rnn_to_torch(weights: Sequence[Layer]) -> dict[str, np.ndarray]:
    """Returns NumPy arrays under PyTorch's names. Load them with
    `module.load_state_dict({k: torch.from_numpy(v) for k, v in arrays.items()})`.

    PyTorch has both biases everywhere or nowhere, so a missing one becomes zeros. A skipped input
    becomes identities, and bfloat16, which NumPy lacks, becomes float32.

    Examples:
        >>> list(jco.convert.rnn_to_torch(jco.init_rnn(jax.random.key(0), "gru", 2, 3)))
        ['weight_ih_l0', 'weight_hh_l0', 'bias_ih_l0', 'bias_hh_l0']
    """
    network = _check("rnn_to_torch", weights)
    directions = [direction for layer in network.layers for direction in layer]
    has_bias = any(w.b_ih is not None or w.b_hh is not None for w in directions)
    arrays = {}
    for index, layer in enumerate(network.layers):
        for side, direction in enumerate(layer):
            for field, array in network.complete(direction)._asdict().items():
                if array is not None and (has_bias or not field.startswith("b_")):
                    dtype = np.float32 if array.dtype == jnp.bfloat16 else None
                    arrays[_torch_key(field, index, side)] = np.array(array, dtype)
    return arrays


def rnn_from_flax(cell: Any) -> RNNWeights:
    """Reads a Flax `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`.

    Args:
        cell: an NNX cell, a bound Linen cell, or the parameters of either.

    Examples:
        >>> dense = {"kernel": jnp.ones((3, 3))}
        >>> jco.convert.rnn_from_flax({"params": {"i": dense, "h": dense}}).w_hh.shape
        (3, 3)
    """
    op = "rnn_from_flax"
    _check_flax_options(op, cell)
    if hasattr(cell, "is_initializing"):
        cell = cell.variables
    if isinstance(cell, Mapping) and "params" in cell:
        cell = cell["params"]

    def dense(name: str) -> Any:
        return _first(_entry(cell, name), _entry(cell, f"{name}_"))  # NNX spells `if` as `if_`.

    layout = max(
        _FLAX_LAYOUTS, key=lambda sides: sum(dense(n) is not None for n in (*sides[0], *sides[1]))
    )

    def side(names: Sequence[str]) -> tuple[Array, Array | None]:
        kernels = [_required(op, f"{name}.kernel", _entry(dense(name), "kernel")) for name in names]
        biases = [_entry(dense(name), "bias") for name in names]
        filled = []
        for name, kernel, bias in zip(names, kernels, biases, strict=True):
            _check_shape(op, f"{name}.kernel", kernel, (*kernels[0].shape, 0, 0)[:2])
            filled.append(jnp.zeros_like(kernel[0]) if bias is None else jnp.asarray(bias[...]))
            _check_shape(op, f"{name}.bias", filled[-1], kernel.shape[1:])
        has_bias = any(bias is not None for bias in biases)
        return jnp.concatenate(kernels, 1).T, jnp.concatenate(filled) if has_bias else None

    (w_ih, b_ih), (w_hh, b_hh) = map(side, layout)
    weights = RNNWeights(w_ih, w_hh, b_ih, b_hh)
    _check(op, weights, lambda field, *_: f"{field}, from {layout[field.endswith('hh')]},")
    return weights


def rnn_from_equinox(cell: Any) -> RNNWeights:
    """Reads an `equinox.nn.LSTMCell` or `GRUCell`.

    Examples:
        >>> cell = {"weight_ih": jnp.ones((12, 2)), "weight_hh": jnp.ones((12, 3))}
        >>> jco.convert.rnn_from_equinox(cell).w_ih.shape
        (12, 2)
    """
    op = "rnn_from_equinox"
    w_ih, w_hh = (_required(op, name, _entry(cell, name)) for name in ("weight_ih", "weight_hh"))
    names = dict(w_ih="weight_ih", w_hh="weight_hh", b_ih="bias")
    weights = RNNWeights(w_ih, w_hh, _entry(cell, "bias"))
    hidden = _check(op, weights, lambda field, *_: names[field]).hidden
    if (bias_n := _entry(cell, "bias_n")) is None:
        return weights
    _check_shape(op, "bias_n", bias_n, (hidden,))
    return weights._replace(b_hh=jnp.pad(bias_n, (2 * hidden, 0)))


def _check(op: str, weights: Any, *describe: Any) -> Network:
    """Checks all shapes against the cell and the sizes that the first layer implies."""
    first = as_layers(op, weights)[0][0]
    rows, output = (*np.shape(first.w_hh), 0, 0)[:2]
    cells = [cell for cell, gates in GATES.items() if rows == gates * output]
    cell = cells[0] if cells and first.w_hr is None else "lstm"
    features = output if first.w_ih is None else (0, *np.shape(first.w_ih))[-1]
    if first.w_ih is None and first.w_hr is not None:
        features = rows // GATES[cell]
    return Network.parse(op, cell, weights, features, *describe)


def _check_flax_options(op: str, cell: Any) -> None:
    is_simple = hasattr(cell, "residual")
    allowed: dict[str, list[Any]] = {
        "gate_fn": [jax.nn.sigmoid],
        "activation_fn": [jnp.tanh, jax.nn.tanh, *[jax.nn.relu] * is_simple],
        "residual": [False],
    }
    for name, values in allowed.items():
        if getattr(cell, name, values[0]) not in values:
            raise ValueError(
                f"{op}: the cell must have Flax's default {name}, got {getattr(cell, name)!r}. "
                "Keep this cell in Flax: no op here computes it."
            )


def _check_shape(op: str, name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(
            f"{op}: {name} must have shape {shape}, got {array.shape}. "
            "Check that all entries come from one cell."
        )


def _torch_key(field: str, layer: int, direction: int | None) -> str:
    name = _TORCH_NAMES[RNNWeights._fields.index(field)]
    return f"{name}_l{layer}{'_reverse' if direction else ''}"


def _from_tensor(value: Any) -> Array:
    if not hasattr(value, "detach"):
        return jnp.array(value)
    tensor = value.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return jnp.array(tensor.float().numpy(), jnp.bfloat16)
    return jnp.array(tensor.numpy())


def _entry(container: Any, name: str) -> Any:
    return container.get(name) if isinstance(container, Mapping) else getattr(container, name, None)


def _first(value: Any, otherwise: Any) -> Any:
    return otherwise if value is None else value


def _required(op: str, name: str, value: Any) -> Array:
    if value is None:
        raise ValueError(
            f"{op}: the cell must have {name}, and does not. Pass the cell alone, not its model."
        )
    return jnp.asarray(value[...])  # Indexing unwraps an NNX variable.

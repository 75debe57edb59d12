"""PyTorch's state dicts, in both directions."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.convert._entries import FLOATS, check_network, listing, read
from jax_cudnn_ops.convert._torch_parametrizations import fold
from jax_cudnn_ops.ops.recurrent.weights import Layer, RNNWeights

_NAMES = dict(w_ih="weight_ih", w_hh="weight_hh", b_ih="bias_ih", b_hh="bias_hh", w_hr="weight_hr")
_STEM = "|".join(_NAMES.values())
_LAYER_KEY = re.compile(rf"({_STEM})_l(\d+)(_reverse)?")
# Where a recurrent module's own part of a key starts, also if it is parametrized or quantised.
_OWN = re.compile(rf"(parametrizations\.|_packed_)?({_STEM})(?![a-z])|_all_weight_values")
# What `DataParallel`, `DistributedDataParallel` and `torch.compile` add to a path.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_FIX = (
    "Dequantise the module and remove its parametrizations in PyTorch. Leave an entry out of "
    "state_dict if the module's output does not depend on it."
)


def rnn_from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> list[Layer]:
    """Reads the weights of a `torch.nn.LSTM`, `GRU` or `RNN`, or of one of their cells.

    Pruning, weight norm and spectral norm give the weights that the module uses in `eval()` mode.

    Args:
        state_dict: tensors or arrays, under names such as `weight_ih_l0`. It may be a whole
            model's: the entries of other modules are left alone.
        prefix: the module's path, such as `"encoder.rnn."`. Any `module.` or `_orig_mod.` in the
            path may be left out.

    Raises:
        ValueError: if an entry of the module is unknown, quantised, missing or of the wrong shape.

    Examples:
        >>> saved = {"rnn.weight_ih_l0": np.ones((12, 2)), "rnn.weight_hh_l0": np.ones((12, 3))}
        >>> (layer,) = jco.convert.rnn_from_torch(saved, "rnn.")
        >>> layer.w_hh.shape, layer.b_hh
        ((12, 3), None)
    """
    op = "rnn_from_torch"
    if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
        raise TypeError(
            f"{op}: state_dict must be a mapping with strings as keys, got "
            f"{type(state_dict).__name__}. Pass module.state_dict()."
        )
    if not isinstance(prefix, str):
        raise TypeError(f'{op}: prefix must be a string, got {prefix!r}. Pass one such as "rnn.".')
    path = _find_module(op, state_dict, prefix)
    entries = {key: _from_tensor(state_dict[key]) for key in _own_keys(state_dict, prefix, path)}
    entries = fold(entries, path)
    layout = _layout([key.removeprefix(path) for key in entries])
    required = [path + key for layer in layout for keys in layer for key in keys.values()]
    arrays = read(op, entries, required, fix=_FIX)

    def direction(keys: dict[str, str]) -> RNNWeights:
        return RNNWeights(**{field: arrays[path + key] for field, key in keys.items()})

    layers: list[Any] = [tuple(map(direction, layer)) for layer in layout]
    check_network(op, layers, lambda field, i, side: repr(path + layout[i][side or 0][field]))
    return [layer if len(layer) == 2 else layer[0] for layer in layers]


def rnn_to_torch(weights: Sequence[Layer]) -> dict[str, np.ndarray]:
    """Returns NumPy arrays under PyTorch's names. Load them with
    `module.load_state_dict({k: torch.from_numpy(v) for k, v in arrays.items()})`.

    PyTorch has both biases everywhere or nowhere, so a missing one becomes zeros. A skipped input
    becomes identities, and bfloat16, which NumPy lacks, becomes float32.

    Examples:
        >>> list(jco.convert.rnn_to_torch(jco.init_rnn(jax.random.key(0), "gru", 2, 3)))
        ['weight_ih_l0', 'weight_hh_l0', 'bias_ih_l0', 'bias_hh_l0']
    """
    op = "rnn_to_torch"
    network = check_network(op, weights)
    directions = [direction for layer in network.layers for direction in layer]
    has_bias = any(w.b_ih is not None or w.b_hh is not None for w in directions)
    entries = {
        _key(field, index, side): array
        for index, layer in enumerate(network.layers)
        for side, direction in enumerate(layer)
        for field, array in network.complete(direction)._asdict().items()
        if array is not None and (has_bias or not field.startswith("b_"))
    }
    arrays = read(op, entries, entries, fix="Dequantise the weights first.")
    return {
        k: np.array(v, "float32" if v.dtype == jnp.bfloat16 else None) for k, v in arrays.items()
    }


def _find_module(op: str, keys: Collection[str], prefix: str) -> str:
    """The path, as `keys` spell it, of the recurrent module that `prefix` means."""
    paths = list(dict.fromkeys(key[: own.start()] for key in keys if (own := _OWN.search(key))))
    spellings = prefix, f"{prefix}."
    found = [path for path in spellings if path in paths][:1]
    found = found or [path for path in paths if _unwrap(path) in map(_unwrap, spellings)]
    if len(found) != 1:
        others = f"those are {paths}" if paths else f"it has only {listing(list(map(repr, keys)))}"
        raise ValueError(
            f"{op}: prefix must lead to one module with weights such as 'weight_ih_l0', got "
            f"{prefix!r}. Pass the path of such a module in state_dict: {others}."
        )
    return found[0]


def _own_keys(keys: Collection[str], prefix: str, path: str) -> list[str]:
    """The keys of the module at `path`, and of any wrappers that `prefix` leaves out."""
    spell: Callable[[str], str] = str if path in (prefix, f"{prefix}.") else _unwrap
    start = spell(path)
    tails = {key: spell(key).removeprefix(start) for key in keys if spell(key).startswith(start)}
    # The submodules of a named module are part of it. So are those of a cell, which people extend
    # with norms. Otherwise a key such as `head.weight` is that of a module beside this one.
    is_named = _unwrap(path).endswith(".")
    is_cell = not any(_LAYER_KEY.match(t.removeprefix("parametrizations.")) for t in tails.values())
    return [k for k, t in tails.items() if is_named or is_cell or "." not in t or _OWN.match(t)]


def _unwrap(path: str) -> str:
    return _WRAPPER.sub("", path)


def _layout(keys: Collection[str]) -> list[list[dict[str, str]]]:
    """For each layer and direction that `keys` imply, the key of each field of `RNNWeights`."""
    found = [match for match in map(_LAYER_KEY.match, keys) if match]
    names = {match[1] for match in found} if found else set(keys) - {"weight_hr"}
    fields = ["w_ih", "w_hh"]
    fields += ["b_ih", "b_hh"] if names & {"bias_ih", "bias_hh"} else []
    fields += ["w_hr"] if "weight_hr" in names else []
    if not found:
        return [[{field: _NAMES[field] for field in fields}]]
    depth = 1 + min(max(int(match[2]) for match in found), len(found))  # Despite a stray `_l99999`.
    sides = range(1 + any(match[3] for match in found))
    return [[{f: _key(f, layer, side) for f in fields} for side in sides] for layer in range(depth)]


def _key(field: str, layer: int, side: int) -> str:
    return f"{_NAMES[field]}_l{layer}{'_reverse' if side else ''}"


def _from_tensor(value: Any) -> Any:
    """An array, or `value` itself if it is quantised or nothing like an array."""
    if not hasattr(value, "detach"):
        is_array_like = isinstance(value, list | tuple) or hasattr(value, "__array__")
        return np.asarray(value) if is_array_like and not isinstance(value, Array) else value
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in (*FLOATS, "bool", "uint8", "int8", "int32", "int64"):
        return value
    tensor = value.detach().cpu().to_dense()
    return tensor.float().numpy().astype(jnp.bfloat16) if dtype == "bfloat16" else tensor.numpy()

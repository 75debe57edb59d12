"""What the converters share: a module as named entries, and the checks on those."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.ops.recurrent.weights import GATES, Network, as_layers, unbox

# Narrower floats, like integers, mean something only together with their scales.
FLOATS = ("bfloat16", "float16", "float32", "float64")
_MOST_NAMED = 12


def flatten(module: Any) -> dict[str, Any]:
    """The unboxed leaves of a module or of its state, under paths such as `"hi.kernel"`."""
    if jax.tree_util.all_leaves([module]) and not isinstance(module, Mapping):
        attributes = getattr(module, "__dict__", {}).items()
        module = {k: v for k, v in attributes if any(map(_is_array, jax.tree.leaves(v)))}
    return {".".join(path): leaf for path, leaf in _walk(module, ())}


def _walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    node = unbox(node)
    if isinstance(node, Mapping):  # Not every mapping is a pytree.
        for key, child in node.items():
            yield from _walk(child, (*path, str(key)))
    elif jax.tree_util.all_leaves([node]):
        yield path, node
    else:
        for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            yield from _walk(child, (*path, jax.tree_util.keystr(keys, simple=True)))


def is_float(value: Any) -> bool:
    return _is_array(value) and value.dtype.name in FLOATS


def read(
    op: str,
    entries: Mapping[str, Any],
    required: Collection[str],
    optional: Collection[str] = (),
    *,
    fix: str,
) -> dict[str, Array]:
    """Returns all of `entries` as arrays, if each one is known and none is missing."""
    refused = [
        _describe(name, value)
        for name, value in entries.items()
        if not (is_float(value) and (name in required or name in optional))
    ]
    if refused:
        raise ValueError(
            f"{op}: every entry must be a known weight, as an array of floats with 16 bits or "
            f"more, got {listing(refused)}. {fix}"
        )
    if missing := [repr(name) for name in required if name not in entries]:
        raise ValueError(
            f"{op}: the module must have {listing(missing)}, got only "
            f"{listing(list(map(repr, entries)))}. Pass all the weights of one recurrent module."
        )
    return {name: jnp.array(value) for name, value in entries.items()}


def check_shape(op: str, name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(
            f"{op}: {name} must have shape {shape}, got {array.shape}. "
            "Check that all entries come from one cell."
        )


def check_network(op: str, weights: Any, *describe: Any) -> Network:
    """Checks all shapes against the cell and the sizes that the first layer implies."""
    first = as_layers(op, weights)[0][0]
    rows, output = (*np.shape(first.w_hh), 0, 0)[:2]
    cells = [cell for cell, gates in GATES.items() if rows == gates * output]
    cell = cells[0] if cells and first.w_hr is None else "lstm"
    features = output if first.w_ih is None else (0, *np.shape(first.w_ih))[-1]
    if first.w_ih is None and first.w_hr is not None:
        features = rows // GATES[cell]
    return Network.parse(op, cell, weights, features, *describe)


def listing(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return f"[{', '.join(items[:_MOST_NAMED])}]{more}"


def _describe(name: str, value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{name!r} of {value.dtype}{list(value.shape)}"
    return f"{name!r} of type {type(value).__name__}"


def _is_array(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray | np.generic)

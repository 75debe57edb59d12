"""Weights that PyTorch computes from several entries: pruning, weight norm and spectral norm."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.convert._entries import is_float


def _pruned(weight: Array, mask: Array) -> Array | None:
    return weight * mask if mask.shape == weight.shape else None


def _weight_norm(v: Array, g: Array) -> Array | None:
    """`g * v / |v|`. The norm is over the axes that `g` does not keep."""
    shape = g.shape or (1,) * v.ndim
    if len(shape) != v.ndim or any(n not in (1, m) for n, m in zip(shape, v.shape, strict=True)):
        return None
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return v * (g / jnp.sqrt(jnp.sum(v * v, axes, keepdims=True)))


def _spectral_norm(weight: Array, u: Array, v: Array) -> Array | None:
    """`weight / (u @ weight @ v)`, as in `eval()` mode, which leaves `u` and `v` as they are.

    `dim=1` swaps `u` and `v`. It is not saved, so a square matrix could be either.
    """
    fits = [
        (a, b)
        for a, b in ((u, v), (v, u))
        if (a.shape, b.shape) == (weight.shape[:1], weight.shape[1:])
    ]
    if weight.ndim != 2 or len(fits) != 1:
        return None
    return weight / jnp.sum(weight * jnp.outer(*fits[0]))


# Each function, which gives None for shapes that do not fit, and the names of its arguments.
# Pruning is first, because it may apply to an argument of the others.
_FORMS: tuple[tuple[Callable[..., Array | None], str, tuple[str, ...]], ...] = (
    (_pruned, "", ("_orig", "_mask")),
    (_weight_norm, "", ("_v", "_g")),
    (_weight_norm, "parametrizations.", (".original1", ".original0")),
    (_spectral_norm, "", ("_orig", "_u", "_v")),
    (_spectral_norm, "parametrizations.", (".original", ".0._u", ".0._v")),
)


def fold(entries: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Replaces each complete group under `path` by the weight it stands for. Other entries stay."""
    folded = dict(entries)
    for function, start, ends in _FORMS:
        pattern = re.compile(f"{re.escape(path + start)}(.+){re.escape(ends[0])}")
        for name in [match[1] for match in map(pattern.fullmatch, folded) if match]:
            keys = [path + start + name + end for end in ends]
            weight = _compute(function, *map(folded.get, keys))
            if weight is not None and path + name not in folded:
                folded = {k: v for k, v in folded.items() if k not in keys} | {path + name: weight}
    return folded


def _compute(function: Callable[..., Array | None], *parts: Any) -> Array | None:
    """Calls `function` in at least float32. The result has the dtype of the first part."""
    if function is _pruned and hasattr(parts[1], "astype"):
        parts = parts[0], parts[1].astype("float32")  # A mask may have any dtype.
    if not all(map(is_float, parts)):
        return None
    arrays = [jnp.asarray(part) for part in parts]
    dtype = arrays[0].dtype
    result = function(*(a.astype(dtype if dtype.itemsize > 4 else "float32") for a in arrays))
    return None if result is None else result.astype(dtype)

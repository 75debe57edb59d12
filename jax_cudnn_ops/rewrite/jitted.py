"""Accelerating a jitted function: the same `jit`, around the accelerated function."""

import weakref
from typing import Any

import jax
from jax.experimental.layout import Format

from jax_cudnn_ops.rewrite import models, tracing

_JITTED: Any = type(jax.jit(id))

# So that `accelerate(step)(x)` in a loop compiles once.
_known: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_jitted(f: Any) -> bool:
    """Also for `nnx.jit` and `eqx.filter_jit`, whose results hold a jitted function."""
    held = getattr(f, "__dict__", {}).values() if hasattr(type(f), "lower") else ()
    return any(type(x) is _JITTED for x in (f, *held))


def rejit(f: Any) -> Any:
    try:
        return _rejit(f)
    except (AttributeError, KeyError):  # A later JAX may store the options elsewhere.
        return models.Accelerated(f)


def _rejit(f: Any) -> Any:
    if type(f) is _JITTED:
        return _known.get(f) or _known.setdefault(f, _jit_like(f, _function(f)))
    new = models.view(type(f), dict(vars(f)))
    for name, held in vars(f).items():
        if type(held) is not _JITTED:
            continue
        inner = _function(held)
        # The function that `nnx.jit` compiles finds its arguments under its holder.
        if tags := {key: new for key, x in getattr(inner, "__dict__", {}).items() if x is f}:
            vars(new)[name] = _jit_like(held, models.view(type(inner), vars(inner) | tags))
            return _known.setdefault(f, new)
        vars(new)[name] = _rejit(held)
    return new


def _function(jitted: Any) -> Any:
    return jitted.__getstate__()["fun"]  # `functools.wraps` overwrites `__wrapped__`.


def _jit_like(jitted: Any, f: Any) -> Any:
    new = jax.jit(tracing.wrap(f), **_options(jitted))
    vars(new).update(vars(jitted) | vars(new))
    return new


def _options(f: Any) -> dict[str, Any]:
    """The keywords that `jax.jit` was given. It shows them only in the state that it pickles."""
    key = (state := f.__getstate__())["global_cache_key"]
    options: dict[str, Any] = {name: state[name] for name in ("static_argnums", "static_argnames")}
    for name in ("donate_argnums", "donate_argnames", "keep_unused", "device", "backend"):
        if hasattr(key, name):  # JAX 0.10 omits `keep_unused`, which changes no result.
            options[name] = getattr(key, name)
    for side in ("in", "out"):
        tree, shardings, layouts = (
            getattr(key, f"{side}_{name}")
            for name in ("shardings_treedef", "shardings_leaves", "layouts_leaves")
        )
        options[f"{side}_shardings"] = tree.unflatten(
            sharding if layout is None else Format(layout, sharding)
            for sharding, layout in zip(shardings, layouts, strict=True)
        )
    return options | {"compiler_options": dict(key.compiler_options_kvs)}

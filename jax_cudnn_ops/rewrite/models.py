"""Accelerated objects that keep their interface: models, their classes, and other callables."""

import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jax_cudnn_ops.rewrite import frameworks, tracing

# The methods through which a framework runs a model, where that is not `__call__` alone.
_ENTRIES = {"flax.linen": ("__call__", "apply", "init_with_output"), "keras": ("call",)}

_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def subclass(plain: type, framework: str) -> type:
    """A class of the same name, since variables are named after it, with accelerated methods."""
    if plain in _subclasses.values():
        return plain
    if (known := _subclasses.get(plain)) is not None:
        return known
    names = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    is_opaque = framework == "flax.nnx" and not jax.tree_util.is_tree_node(plain)
    keywords = {"pytree": False} if is_opaque else {}
    new = types.new_class(plain.__name__, (plain,), keywords, lambda body: body.update(names))

    def reduce(self: Any, protocol: int) -> Any:
        """Pickle finds a class by its name, which is the plain one's unless it was decorated."""
        named = getattr(sys.modules.get(plain.__module__), plain.__qualname__, None)
        if type(self) is not new or named is new:
            return plain.__reduce_ex__(self, protocol)  # type: ignore[call-arg, arg-type]
        return instance, (view(plain, dict(vars(self))), framework)

    methods = {
        name: tracing.wrap(f) if inspect.isfunction(f) else Accelerated(f)
        for name, f in _methods(plain, framework).items()
    }
    if framework == "keras":
        keras = frameworks.support(framework)
        keras.save_as(plain, new)
        methods |= keras.overrides(plain, lambda self: view(plain, self.__dict__))
    # Only now, or the framework would wrap each in a second scope of names.
    for name, method in (methods | {"__reduce_ex__": reduce}).items():
        type.__setattr__(new, name, method)
    return _subclasses.setdefault(plain, new)


def instance(model: Any, framework: str) -> Any:
    """The same model, with all its attributes shared, as an instance of that class."""
    return view(subclass(type(model), framework), vars(model))


def view(kind: type, attributes: dict[str, Any]) -> Any:
    new: Any = object.__new__(kind)
    object.__setattr__(new, "__dict__", attributes)
    return new


def _methods(kind: type, framework: str) -> dict[str, Callable[..., Any]]:
    """The framework's ways in, and public methods that it does not know, such as `encode`.

    Those of a Keras model are left alone, since they may run `fit` or `predict`.
    """
    package = framework.partition(".")[0]
    bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == package]
    known = {"setup", *(name for base in bases for name in vars(base))}
    own = [name for name in dir(kind) if not name.startswith("_") and name not in known]
    names = (*_ENTRIES.get(framework, ("__call__",)), *(() if framework == "keras" else own))
    found = {name: inspect.getattr_static(kind, name, None) for name in names}
    return {name: f for name, f in found.items() if _is_method(f)}


def _is_method(f: Any) -> bool:
    """Jitted ones too."""
    return callable(f) and hasattr(type(f), "__get__") and not isinstance(f, staticmethod)


@jax.tree_util.register_pytree_node_class
class Accelerated:
    """Any other callable object, with its attributes, and with its leaves if it is a pytree."""

    __slots__ = ("__weakref__", "__wrapped__")

    def __init__(self, f: Callable[..., Any]) -> None:
        object.__setattr__(self, "__wrapped__", f)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return tracing.run(self.__wrapped__, *args, **kwargs)

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        f = self.__wrapped__
        return Accelerated(f.__get__(owner, kind)) if hasattr(type(f), "__get__") else self

    def __getattr__(self, name: str) -> Any:
        if name in tracing.STAGES:
            raise AttributeError(f"accelerate: only a jitted function has {name}. Use jax.jit.")
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> Any:
        return Accelerated, (self.__wrapped__,)

    def tree_flatten(self) -> Any:
        return (self.__wrapped__,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Accelerated":
        return cls(*children)

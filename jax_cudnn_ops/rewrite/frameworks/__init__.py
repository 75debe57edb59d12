"""What `accelerate` must know of each framework. One that the user has not imported is skipped."""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Iterable
from typing import Any

# Each framework's module, and the name of its base class.
_MODELS = {
    "flax.linen": "Module",
    "flax.nnx": "Module",
    "equinox": "Module",
    "haiku": "Module",
    "keras": "Layer",
}
_SUPPORT = {"flax.nnx": "nnx", "keras": "keras"}
_WITH_AMBIENT_STATE = ("flax.linen", "haiku", "keras")


def of(kind: type) -> str | None:
    """The framework that has models of this type, if any."""
    for name, base in _MODELS.items():
        if issubclass(kind, getattr(sys.modules.get(name), base, ())):
            return name
    return None


def support(framework: str) -> Any:
    """Our module for a framework, if it needs one and is in use."""
    if framework not in _SUPPORT or framework not in sys.modules:
        return None
    return importlib.import_module(f"{__name__}.{_SUPPORT[framework]}")


def sharing(objects: Iterable[Any], outer: Any) -> contextlib.AbstractContextManager[None]:
    """Lets the current trace change whichever of `objects` the `outer` one could."""
    nnx = support("flax.nnx")
    return nnx.sharing(objects, outer) if nnx else contextlib.nullcontext()


def models(objects: Iterable[Any]) -> Iterable[set[int]]:
    """For each model that may build itself in a call, the ids of the containers that make it up."""
    nnx = support("flax.nnx")
    return nnx.models(objects) if nnx else ()


def ambient_state() -> list[Any]:
    """The thread-local objects where frameworks keep the variables of the model being run."""
    return [namespace.get(name) for namespace, name in _thread_locals(len(sys.modules))]


@functools.lru_cache(maxsize=1)
def _thread_locals(modules_imported: int) -> list[tuple[dict[str, Any], str]]:
    """By name, since Keras replaces its own when a session is cleared."""
    return [
        (vars(module), name)
        for path, module in sys.modules.copy().items()
        if path.startswith(_WITH_AMBIENT_STATE) and module is not None
        for name, value in vars(module).copy().items()
        if issubclass(type(value), threading.local)
    ]

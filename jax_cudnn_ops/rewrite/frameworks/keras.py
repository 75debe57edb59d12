"""A Keras model keeps its compiled steps among its attributes, which an accelerated one shares."""

from collections.abc import Callable
from typing import Any


def overrides(plain: type) -> dict[str, Any]:
    """Methods for an accelerated model, so that it reuses no step that the plain one compiled."""
    names = ("train_function", "test_function", "predict_function")
    return {f"make_{name}": _maker(plain, name) for name in names if hasattr(plain, f"make_{name}")}


def _maker(plain: type, name: str) -> Callable[..., None]:
    def make(self: Any, force: bool = False) -> None:
        is_ours = getattr(getattr(self, name), "is_accelerated", False)
        getattr(plain, f"make_{name}")(self, force=force or not is_ours)
        getattr(self, name).is_accelerated = True

    return make

"""Where Keras would tell an accelerated model from the plain one, or mix up their steps."""

from collections.abc import Callable
from typing import Any

import keras  # type: ignore[import-untyped]


def save_as(plain: type, new: type) -> None:
    """Gives `new` the registered name of `plain`, which still loads as `plain`."""
    if ">" in (name := keras.saving.get_registered_name(plain)):
        keras.saving.register_keras_serializable(*name.split(">", 1))(new)
        keras.saving.get_custom_objects()[name] = plain


def overrides(plain: type, as_plain: Callable[[Any], Any]) -> dict[str, Any]:
    def quantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        return as_plain(self).quantize(*args, **kwargs)  # It refuses a layer's subclasses.

    names = ("train_function", "test_function", "predict_function")
    makers = {f"make_{n}": _maker(plain, n) for n in names if hasattr(plain, f"make_{n}")}
    return makers | {"quantize": quantize}


def _maker(plain: type, name: str) -> Callable[..., None]:
    """The two models share their attributes, and among them the steps that either has compiled."""

    def make(self: Any, force: bool = False) -> None:
        is_ours = getattr(getattr(self, name), "is_accelerated", False)
        getattr(plain, f"make_{name}")(self, force=force or not is_ours)
        getattr(self, name).is_accelerated = True

    return make

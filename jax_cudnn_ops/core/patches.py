"""Whether something, such as the quantizer Qwix, has patched JAX's products."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_JAX = os.path.dirname(jax.__file__) + os.sep


def of_products(*_: Any) -> str | None:
    """A backend's `unsupported`. A kernel would ignore the patch, and a cached trace outlive it."""
    for module, name in [(lax, "conv_general_dilated"), (lax, "dot_general"), (jnp, "einsum")]:
        code = getattr(getattr(module, name), "__code__", None)  # Qwix swaps only that.
        if code is None or not code.co_filename.startswith(_JAX):
            return f"{module.__name__}.{name} is patched, which no kernel can follow"
    return None

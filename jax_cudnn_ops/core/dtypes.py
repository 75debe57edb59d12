"""The float types that cuDNN takes, and the types that ops compute in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = FLOATS = tuple(
    map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64))
)


def accumulator(dtype: np.dtype) -> np.dtype:
    """float32 for narrower floats, and any other type as it is."""
    return FLOAT32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def promote(*arrays_or_dtypes: Any) -> np.dtype:
    """`jnp.result_type` for types that an op is meant to mix, even under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays_or_dtypes)

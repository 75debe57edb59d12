"""Data in int8 and FP8, and the right results of convolving it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import oracles
from support.harness import assert_close, normal, wide

FP8 = "float8_e4m3fn"
eight_bits = pytest.mark.parametrize("narrow", ["int8", FP8])
assert_equal = partial(np.testing.assert_array_equal, strict=True)


def draw(shape, narrow="int8", seed=0):
    if narrow == FP8:
        return normal(shape, FP8, seed)
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


def sums(x, kernel, **geometry):
    exact = np.int64 if x.dtype == "int8" else np.float64
    return oracles.conv(x.astype(exact), kernel.astype(exact), **geometry)


def rounded(y, dtype):
    y = wide(y)
    if dtype in ("int8", "int32"):
        return np.clip(np.rint(np.nan_to_num(y)), np.iinfo(dtype).min, np.iinfo(dtype).max)
    largest = float(jnp.finfo(dtype).max) if dtype in (FP8, "float16") else np.inf
    return wide(np.clip(y, -largest, largest).astype("float32").astype(dtype))


def check_sums(found, expected):
    if expected.dtype == np.int64:
        assert found.dtype == "int32"
        assert_equal(np.asarray(found, np.int64), expected)
    else:  # Hopper's tensor cores add FP8 products with fewer digits than float32 has.
        assert found.dtype == "float32"
        assert_close(found, expected, 2e-3 if jax.default_backend() == "gpu" else None)

"""Checks that bring arguments to canonical form, or say what is wrong and how to mend it."""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core.dtypes import accumulator

Shape = tuple[int, ...]

_INT32 = np.iinfo(np.int32)
LARGEST_SIZE = _INT32.max  # Indices are 32-bit, in JAX by default and in cuDNN.


def array(op: str, name: str, value: Any) -> Array:
    """Converts to a JAX array. A Python scalar stays weakly typed."""
    try:
        converted = value if value is None or isinstance(value, Array) else jnp.asarray(value)
    except (OverflowError, TypeError, ValueError):
        converted = None
    if converted is None or not is_numeric(converted.dtype):
        raise TypeError(
            f"{op}: {name} must be an array of numbers, got {_describe(value)}. "
            "Pass a JAX or NumPy array."
        )
    return converted


def arrays(op: str, values: Any) -> list[Array]:
    if not isinstance(values, Sequence):
        raise TypeError(
            f"{op}: arrays must be a list or tuple of arrays, got {_describe(values)}. "
            "Write [x, y], or list(x) for the rows of one array."
        )
    if not values:
        raise ValueError(f"{op}: arrays must hold at least one array, got none. Pass one or more.")
    return [array(op, f"arrays[{i}]", value) for i, value in enumerate(values)]


def scalar(op: str, name: str, value: Any) -> Array:
    converted = array(op, name, value)
    if converted.shape:
        raise ValueError(
            f"{op}: {name} must be a scalar, got shape {converted.shape}. "
            'To multiply by an array use binary(x, y, "mul").'
        )
    return converted


def numbers(op: str, name: str, value: Any) -> Array | np.ndarray:
    """As `real`, but NumPy arrays and lists stay on the host, with all their 64 bits."""
    known = None if isinstance(value, Array) else _on_host(value)
    return real(op, name, value) if known is None else known


def integers(op: str, name: str, value: Any, *, most: Any = 2**24, paddings: Any = 0) -> Array:
    """Converts whole numbers of any type to int32. Those past its range go to its ends.

    A traced float cannot be checked. It is rounded up, so that `i < length` keeps its meaning, and
    NaN becomes 0.

    Args:
        op: the function's name.
        name: the argument's.
        value: lengths or labels.
        most: the caller treats all values from this one up alike, so their type may round them.
        paddings: non-zero at the places that may hold anything.
    """
    given = numbers(op, name, value)
    xp: Any = jnp if isinstance(given, Array) else np
    if jnp.issubdtype(given.dtype, jnp.floating):
        known, skipped = _on_host(given), _on_host(paddings)
        checked = None if known is None or skipped is None else known[skipped == 0]
        _check_whole(op, name, checked, given.dtype, most)
        whole = xp.nan_to_num(xp.ceil(given.astype(accumulator(given.dtype))))
        given = xp.clip(whole, -(2.0**31), 2.0**31 - 128)  # The last float32 inside int32.
    elif given.dtype == jnp.uint32 or given.dtype.itemsize == 8:
        given = xp.clip(given, 0 if given.dtype.kind == "u" else _INT32.min, _INT32.max)
    return jnp.asarray(given.astype(np.int32))


def mask(op: str, name: str, value: Any) -> Array:
    """Where an array of any dtype is not zero."""
    return jnp.asarray(numbers(op, name, value).astype(bool))


def flag(op: str, name: str, value: Any) -> bool:
    """A static bool. None, 0 and 1 will do, but not a string, whose truth says nothing."""
    known = _on_host(False if value is None else value)
    if known is None or known.shape or known not in (0, 1):
        raise TypeError(
            f"{op}: {name} must be a static bool, got {_describe(value)}. "
            "Pass True or False, and under jit mark it static."
        )
    return bool(known)


def real(op: str, name: str, value: Any) -> Array:
    converted = array(op, name, value)
    if jnp.issubdtype(converted.dtype, jnp.complexfloating):
        raise TypeError(f"{op}: {name} must be real, got {converted.dtype}. Pass its .real part.")
    return converted


def number(op: str, name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer) or not _is_real_scalar(value):
        raise TypeError(
            f"{op}: {name} must be a static number, got {_describe(value)}. "
            "Pass a Python float, and under jit mark it static."
        )
    return float(value)


def bounded(op: str, name: str, value: Any, *, most: float = math.inf) -> float:
    """A finite number from 0 to `most`."""
    result = number(op, name, value)
    if not 0 <= result <= most or result == math.inf:
        rule = "be finite and not negative" if most == math.inf else f"lie in [0, {most}]"
        raise ValueError(f"{op}: {name} must {rule}, got {result}. Pass such a number.")
    return result


def coefficient(op: str, name: str, value: Any, *, most: float = math.inf) -> float | Array:
    """As `bounded`, or a traced scalar, which cannot be checked."""
    if isinstance(value, jax.core.Tracer):
        return scalar(op, name, real(op, name, value))
    return bounded(op, name, value, most=most)


def traced(**coefficients: float | Array) -> dict[str, Any]:
    """Those that a function must take as operands."""
    return {name: value for name, value in coefficients.items() if not isinstance(value, float)}


def key(op: str, value: Any) -> Array:
    """One random key, typed or as `jax.random.PRNGKey` makes it."""
    dtype, rank = getattr(value, "dtype", None), getattr(value, "ndim", None)
    if dtype is not None and (jnp.issubdtype(dtype, jax.dtypes.prng_key), rank) == (True, 0):
        return value
    if (dtype, rank) == (np.uint32, 1):
        return jax.random.wrap_key_data(value)
    raise TypeError(
        f"{op}: key must be one random key, got {_describe(value)}. Pass jax.random.key(seed)."
    )


def precision(op: str, value: Any) -> lax.Precision:
    """Resolves `value`, or else `jax.default_matmul_precision`, to whether TF32 will do."""
    if value is None:
        default = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        value = default or "default"
    if isinstance(value, tuple) and len(value) == 2:
        return max((precision(op, item) for item in value), key=lambda p: p.value)
    name = getattr(value, "name", value)
    if isinstance(name, str) and name in lax.DotAlgorithmPreset.__members__ and name != "DEFAULT":
        coarse = ("TF32_TF32_F32", "BF16_BF16_F32", "BF16_BF16_BF16", "F16_F16_F32", "F16_F16_F16")
        return lax.Precision.HIGH if name in coarse else lax.Precision.HIGHEST
    try:
        return lax.Precision(name.lower())
    except (AttributeError, ValueError):
        raise ValueError(
            f"{op}: precision must be a jax.lax.Precision or its name, got {value!r}. "
            'Pass "default", "high" or "highest".'
        ) from None


def scale(op: str, name: str, value: Any) -> list[Array]:
    """Returns the factors to multiply by: none for a Python 1, so that integers stay integers."""
    return [] if type(value) in (int, float) and value == 1 else [scalar(op, name, value)]


def integer(op: str, name: str, value: Any, *, minimum: int | None = None) -> int:
    try:
        result = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        result = None
    if result is None:
        raise TypeError(
            f"{op}: {name} must be a static integer, got {_describe(value)}. "
            "Pass a Python int, and under jit mark it static."
        )
    if minimum is not None and result < minimum:
        raise ValueError(
            f"{op}: {name} must be at least {minimum}, got {result}. Pass a larger one."
        )
    return result


def size(op: str, name: str, value: Any, *, minimum: int = 0) -> Any:
    """An integer under 2^31, or a symbolic size."""
    if jax.export.is_symbolic_dim(value):
        return value
    result = integer(op, name, value, minimum=minimum)
    if result > LARGEST_SIZE:
        raise ValueError(f"{op}: {name} must be under 2^31, got {result}. Pass a smaller one.")
    return result


def axis(op: str, value: Any, shape: Shape, *, name: str = "axis") -> int:
    index, rank = integer(op, name, value), len(shape)
    if not -rank <= index < rank:
        fix = f"Pass one from {-rank} to {rank - 1}." if rank else "A scalar has none: add one."
        raise ValueError(f"{op}: {name} must be an axis of shape {shape}, got {index}. {fix}")
    return index % rank


def axes(op: str, value: Any, shape: Shape, *, name: str = "axis") -> tuple[int, ...]:
    """One axis or several, in the order given."""
    values = value if is_sequence(value) else [value]
    indices = tuple(axis(op, item, shape, name=name) for item in values)
    if len(set(indices)) < len(indices):
        raise ValueError(
            f"{op}: {name} must not repeat an axis of shape {shape}, got {tuple(values)}. "
            "Name each axis once."
        )
    return indices


def choice(op: str, name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{op}: {name} must be a known name, got {value!r}. "
            f"Pass one of {', '.join(map(repr, choices))}."
        )
    return value


def dtype(op: str, value: Any, choices: Collection[np.dtype]) -> np.dtype:
    """One of `choices`. Without x64, JAX narrows float64 and warns."""
    if (known := _as_dtype(value)) is None or known not in choices:
        raise TypeError(
            f"{op}: dtype must be one of {', '.join(map(str, choices))}, got {_describe(value)}. "
            "Pass such a type or its name."
        )
    return jax.eval_shape(lambda: jnp.zeros((), value)).dtype


def float_dtype(op: str, value: Any) -> None:
    if (known := _as_dtype(value)) is None or not jnp.issubdtype(known, jnp.floating):
        raise TypeError(
            f"{op}: dtype must be a float type, got {_describe(value)}. Pass jnp.float32."
        )


def broadcast_shape(op: str, operands: Sequence[Array]) -> Shape:
    shapes = [operand.shape for operand in operands]
    try:
        return jnp.broadcast_shapes(*shapes)
    except (TypeError, ValueError):
        raise ValueError(
            f"{op}: the arrays must broadcast together, got shapes {', '.join(map(str, shapes))}. "
            "Shapes align at their last axis: insert axes of size 1 where they differ."
        ) from None


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def is_numeric(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.number) or jnp.issubdtype(dtype, jnp.bool_)


def inexact(x: Array) -> Array:
    """Converts integers and booleans to the float type that `jnp.mean` and `jnp.sqrt` give them."""
    return x.astype(inexact_dtype(x.dtype))


@functools.cache
def inexact_dtype(dtype: np.dtype) -> np.dtype:
    return jax.eval_shape(jnp.sqrt, jax.ShapeDtypeStruct((), dtype)).dtype


def _as_dtype(value: Any) -> np.dtype | None:
    try:
        return None if value is None or isinstance(value, Array) else np.dtype(value)
    except (TypeError, ValueError):
        return None


def _on_host(value: Any) -> np.ndarray | None:
    """The real numbers that `value` holds, if they are known while tracing."""
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return None
    try:
        known = np.asarray(value)
    except (TypeError, ValueError):
        return None
    return known if is_numeric(known.dtype) and known.dtype.kind != "c" else None


def _check_whole(op: str, name: str, values: np.ndarray | None, dtype: np.dtype, most: Any) -> None:
    """Of floats. With no `values`, their type must hold every whole number that matters."""
    exact = 2 ** (jnp.finfo(dtype).nmant + 1)
    may_be_rounded = exact < (most if isinstance(most, int) else 2**24)
    if values is not None:
        values = values.astype(np.float64)
        if (wrong := values[~np.isfinite(values) | (values != np.floor(values))]).size:
            raise ValueError(
                f"{op}: {name} must hold whole numbers, got {wrong[0]}. Round them first."
            )
        may_be_rounded &= bool(np.any(values >= exact))
    if may_be_rounded:
        raise TypeError(
            f"{op}: {name} must have a type that holds them exactly, got {dtype}, which rounds "
            f"whole numbers over {exact}. Make them int32 from the start."
        )


def _is_real_scalar(value: Any) -> bool:
    dtype = np.asarray(value).dtype
    is_real = jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
    return is_real and np.ndim(value) == 0


def _describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        return f"an array of {value.dtype} with shape {value.shape}"
    return f"{value!r:.60}"

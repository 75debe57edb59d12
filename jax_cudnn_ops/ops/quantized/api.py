"""`quantize` and `quantized_conv`: the public functions and their arguments."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn_ops.core import (
    FLOAT32,
    FLOATS,
    Backend,
    Context,
    Implementation,
    Shape,
    arguments,
    choose,
    sharding,
)
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.common.shapes import broadcasts_to, with_rank
from jax_cudnn_ops.ops.common.windows import Images, Padding, PerAxis
from jax_cudnn_ops.ops.convolution import checks
from jax_cudnn_ops.ops.convolution.reference import Convolution
from jax_cudnn_ops.ops.quantized import cudnn, native, primitives
from jax_cudnn_ops.ops.quantized.reference import EIGHT_BITS, INT8, INT32, MOST_TERMS, Terms

_OP = "quantized_conv"
_NATIVE = Backend("native", unsupported=native.unsupported, slower=native.slower)
_CUDNN = Backend("cudnn", unsupported=cudnn.unsupported, slower=cudnn.slower)
_QUANTIZE_BACKENDS = (
    Backend("cudnn", unsupported=cudnn.unsupported_quantize, slower="XLA does it in one pass too"),
)


def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    dtype: DTypeLike = jnp.int8,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `x / scale`, rounded to the nearest even value of `dtype` and saturated.

    NaN becomes 0 in int8, and stays NaN in FP8.

    Args:
        x: a real array.
        scale: broadcasts to the shape of `x`.
        dtype: `jnp.int8` or `jnp.float8_e4m3fn`.

    Examples:
        >>> print(jco.quantize(jnp.array([0.25, 0.75, -100.0, jnp.nan]), 0.5))
        [   0    2 -128    0]
    """
    op = "quantize"
    x, scale = arguments.real(op, "x", x), arguments.real(op, "scale", scale)
    dtype = arguments.dtype(op, dtype, EIGHT_BITS)
    if not broadcasts_to(scale.shape, x.shape):
        raise ValueError(
            f"{op}: scale must broadcast to the shape {x.shape} of x, got {scale.shape}. "
            "Pass a scalar, or one value for each band of the last axis."
        )
    backends = _QUANTIZE_BACKENDS
    context = choose(op, implementation, backends, [x], x, dtype, takes_any_dtype=True)

    def divide(x: Array, scale: Array) -> Array:
        return primitives.quantize(x, with_rank(scale, x.ndim), dtype=dtype, context=context)

    return sharding.keep_sharded(divide, x, scale)


def quantized_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    residual_scale: ArrayLike = 1.0,
    activation: str | None = None,
    dtype: DTypeLike | None = None,
    channels_first: bool = False,
    vector_size: int | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `activation(conv(x, kernel) * scale + bias + residual * residual_scale)`.

    int8 products are summed exactly in int32, and FP8 products in float32. The rest is computed in
    float32, and then rounded and saturated into `dtype`.

    Args:
        x: `(*batch, *spatial, C_in)`, in int8 or float8_e4m3fn.
        kernel: `(*window, C_in / groups, C_out)`, in the dtype of `x`.
        scale: a scalar or `(C_out,)`, as are `bias` and `residual_scale`.
        residual: a real array of the result's shape.
        dtype: one of those two, int32, or a float type of 16 bits or more. By default it is int32
            for an int8 convolution with nothing after it, and otherwise float32.
        vector_size: 4 or 32 makes `x`, `residual` and the result `(*batch, C / v, *spatial, v)`.

    The other arguments are those of `conv`.

    Examples:
        >>> x, kernel = jnp.full((1, 4, 2), 100, jnp.int8), jnp.ones((3, 2, 1), jnp.int8)
        >>> print(jco.quantized_conv(x, kernel)[0, :, 0])
        [400 600 600 400]
        >>> print(jco.quantized_conv(x, kernel, 0.25, dtype=jnp.int8)[0, :, 0])
        [100 127 127 100]
    """
    x, kernel, images, groups = checks.operands(_OP, x, kernel, groups, channels_first)
    if x.dtype != kernel.dtype or x.dtype not in EIGHT_BITS:
        raise TypeError(
            f"{_OP}: x and kernel must both be int8 or both float8_e4m3fn, got {x.dtype} and "
            f"{kernel.dtype}. Make them with quantize, or use conv for floats."
        )
    if vector_size is not None:
        images = _Vectors.of(x, kernel.shape, groups, vector_size)
    window = checks.window(_OP, x, kernel, images, groups, strides, padding, dilation)
    count = math.prod(kernel.shape[:-1])
    if x.dtype == INT8 and jax.export.is_symbolic_dim(count):
        raise ValueError(
            f"{_OP}: an int8 kernel's window and input channels must be static, or a sum could "
            f"overflow int32, got {kernel.shape}. Export it for each of those sizes."
        )
    if x.dtype == INT8 and count > MOST_TERMS:
        raise ValueError(
            f"{_OP}: a sum may have at most {MOST_TERMS:,} int8 products, or it could overflow "
            f"int32, got {count:,} from kernel {kernel.shape}. Split the input channels."
        )
    features = kernel.shape[-1]
    residual = None if residual is None else arguments.real(_OP, "residual", residual)
    terms = Terms(
        _per_band("scale", scale, features),
        _per_band("bias", bias, features),
        checks.residual(_OP, residual, images.shape(window.output_sizes, features)),
        _check_residual_scale(residual_scale, residual, features),
    )
    function = Activation.after(_OP, activation)
    if dtype is None:
        is_bare = not jax.tree.leaves(terms) and function.kind == "identity"
        dtype = INT32 if is_bare and x.dtype == INT8 else FLOAT32
    dtype = arguments.dtype(_OP, dtype, (*EIGHT_BITS, INT32, *FLOATS))
    conv = Convolution(window, groups, lax.Precision.DEFAULT)  # TF32 holds every FP8 value.
    context = choose_for(implementation, x, kernel, conv, dtype)

    def convolve(x: Array, kernel: Array, terms: Terms) -> Array:
        if terms.residual is not None:
            terms = terms._replace(residual=images.canonical(terms.residual))
        terms = jax.tree.map(lambda a: with_rank(a, x.ndim), terms)
        params = dict(conv=conv, function=function, dtype=dtype)
        return primitives.convolve(x, kernel, terms, context=context, **params)

    return images.apply(convolve, x, kernel, terms)


def choose_for(
    implementation: str | None, x: Array, kernel: Array, conv: Convolution, dtype: np.dtype
) -> Context:
    """Under an ambient `"native"`, a case that our kernel does not take is an op with none."""
    case = conv, kernel, dtype
    has_kernel = implementation == "native" or not native.unsupported(*case)
    backends = (_NATIVE, _CUDNN) if has_kernel else (_CUDNN,)
    return choose(_OP, implementation, backends, [x, kernel], *case, takes_any_dtype=True)


@dataclasses.dataclass(frozen=True)
class _Vectors(Images):
    """`(*batch, channels / size, *sizes, size)`"""

    size: int

    @classmethod
    def of(cls, x: Array, kernel: Shape, groups: int, size: Any) -> "_Vectors":
        if (size := arguments.integer(_OP, "vector_size", size)) not in (4, 32):
            raise ValueError(
                f"{_OP}: vector_size must be 4 or 32, got {size}. Pass None for a plain layout."
            )
        *window, per_group, features = kernel
        if per_group * groups % size or features % size:
            raise ValueError(
                f"{_OP}: both channel counts must fill vectors of {size}, got {per_group * groups} "
                f"and {features} from kernel {kernel}. Pad them with zeros, or use a plain layout."
            )
        at, vectors = x.ndim - len(window) - 2, per_group * groups // size
        if at < 0 or (x.shape[at], x.shape[-1]) != (vectors, size):
            raise ValueError(
                f"{_OP}: x must have shape (*batch, {vectors}, *spatial, {size}) to match kernel "
                f"{kernel} and vector_size, got {x.shape}. Split its channels into vectors."
            )
        return cls(x.shape[:at], x.shape[at + 1 : -1], vectors * size, True, size)

    def shape(self, sizes: Shape, channels: int) -> Shape:
        return *self.batch, channels // self.size, *sizes, self.size

    def canonical(self, x: Array) -> Array:
        return lax.collapse(super().canonical(x).swapaxes(-1, -2), -2)

    def restored(self, y: Array) -> Array:
        split = y.reshape(*y.shape[:-1], y.shape[-1] // self.size, self.size)
        return super().restored(split.swapaxes(-1, -2))


def _per_band(name: str, value: Any, features: int) -> Array | None:
    array = None if value is None else arguments.real(_OP, name, value)
    if array is not None and array.shape not in ((), (features,)):
        raise ValueError(
            f"{_OP}: {name} must be a scalar or have shape ({features},), got {array.shape}. "
            "Pass one value for each output channel, with no other axes."
        )
    return array


def _check_residual_scale(value: Any, residual: Any, features: int) -> Array | None:
    if value is None or (isinstance(value, int | float | np.generic) and value == 1):
        return None
    if residual is None:
        raise ValueError(
            f"{_OP}: residual_scale must go with a residual, got none. Pass one, or leave it out."
        )
    return _per_band("residual_scale", value, features)

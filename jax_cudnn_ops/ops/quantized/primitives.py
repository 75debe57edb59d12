"""The eight-bit primitives. Under `grad` the sums come apart from the float steps after them."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import (
    FLOAT32,
    XLA,
    AnyDtypeOp,
    Backend,
    Context,
    Op,
    UnsupportedError,
    jvp_of,
    saveable,
    spread,
)
from jax_cudnn_ops.ops.common.activations import IDENTITY
from jax_cudnn_ops.ops.convolution import primitives as floats
from jax_cudnn_ops.ops.convolution.reference import Convolution, by_role
from jax_cudnn_ops.ops.quantized import cudnn, native, reference
from jax_cudnn_ops.ops.quantized.operands import STORED, storable_terms
from jax_cudnn_ops.ops.quantized.reference import Terms


def _has_tangents(op: Op, expansion: Any) -> None:
    """Those of `expansion(context, *operands, **params)`, unless the result holds integers."""

    @op.def_value_and_jvp
    def _(operands: Any, tangents: Any, *, context: Context, **params: Any) -> Any:
        if jnp.issubdtype(params["dtype"], jnp.integer):
            return op(*operands, context=context, **params), None
        return jvp_of(functools.partial(expansion, context, **params), operands, tangents)


quantize = AnyDtypeOp("quantize", reference.quantize, [Backend("cudnn", cudnn.quantize)])
_has_tangents(quantize, quantize.fallback.run)


@functools.partial(quantize.def_batch, broadcasts=True)
def _(x: Array, scale: Array, **params: Any) -> Array:
    return quantize(spread(x, *jnp.broadcast_shapes(x.shape[:1], scale.shape[:1])), scale, **params)


def _bare(module: Any, context: Context, x: Array, w: Array, *, conv: Convolution) -> Array:
    dtype = reference.sum_dtype(x.dtype)
    # `vmap` may have made groups since the backend was chosen.
    if not context.is_required and (reason := module.slower(conv, w, dtype)):
        raise UnsupportedError(reason)
    return module.convolve(context, x, w, Terms(), conv=conv, function=IDENTITY, dtype=dtype)


def _fused(
    module: Any, context: Context, x: Array, w: Array, terms: Terms, **params: Any
) -> Array | None:
    if params["dtype"] not in STORED:
        return None
    return module.convolve(context, x, w, storable_terms(terms), **params)


def _on_each_backend(run: Any) -> list[Backend]:
    modules = dict(native=native, cudnn=cudnn)
    return [Backend(name, functools.partial(run, module)) for name, module in modules.items()]


_sums = AnyDtypeOp("quantized_convolution", reference.sums, _on_each_backend(_bare))


def _solve(conv: Convolution, known: Mapping[str, Array], context: Context) -> Array:
    return _sums(known["x"], known["w"], conv=conv, context=context)


_sums.def_batch(functools.partial(floats.batch, _solve, wanted="y"), broadcasts=True)


@_sums.def_jvp
def _(result: Array, operands: Any, tangents: Any, *, conv: Convolution, context: Context) -> Array:
    """Only FP8 has tangents."""
    operands, tangents = jax.tree.map(lambda a: a.astype(FLOAT32), (operands, tangents))
    known = by_role("y", operands)
    terms = floats.product_rule(conv, known, tangents, context.if_cudnn_is_required)
    return functools.reduce(operator.add, terms)


def _unfused(
    context: Context, x: Array, w: Array, terms: Terms, *, conv: Convolution, **params: Any
) -> Array:
    sums = _sums(x, w, conv=conv, context=context)
    sums = sums if context.backend == "xla" else saveable(sums, context)
    return reference.finish(sums, terms, **params)


convolve = AnyDtypeOp(
    "fused_quantized_convolution",
    functools.partial(_unfused, XLA),
    [*_on_each_backend(_fused), Backend("native", _unfused), Backend("cudnn", _unfused)],
)
"""Of `x (N, *sizes, C_in)`, `w (*window, C_in / groups, C_out)` and `Terms`."""
_has_tangents(convolve, _unfused)
convolve.def_transpose_through(_unfused)


@functools.partial(convolve.def_batch, broadcasts=True)
def _(x: Array, w: Array, terms: Terms, *, context: Context, **params: Any) -> Array:
    """With shared weights, a mapped axis is more batch."""
    operands, residual = (x, w, terms), terms.residual
    weights = jax.tree.leaves((w, terms._replace(residual=None)))
    are_shared = all(a.shape[0] == 1 for a in weights)
    if are_shared and (residual is None or residual.shape[0] == x.shape[0]):
        images, terms = jax.tree.map(lambda a: lax.collapse(a, 0, 2), (x, terms))
        y = convolve(images, w[0], terms, context=context, **params)
        return y.reshape(*x.shape[:2], *y.shape[1:])
    axes = jax.tree.map(lambda a: None if a.shape[0] == 1 else 0, operands)
    mapped = jax.tree.map(lambda a: a[0] if a.shape[0] == 1 else a, operands)
    return jax.vmap(functools.partial(_unfused, context, **params), axes)(*mapped)

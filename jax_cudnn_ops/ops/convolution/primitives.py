"""The convolution's primitives.

`y = conv(x, w)` is linear in each operand. `solve` gives any one of `x`, `w` and `y` from the other
two: the forward pass, or a gradient. So it is closed under JVP and transposition.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import (
    XLA,
    Backend,
    Context,
    Op,
    is_linear,
    jvp_of,
    saveable,
    sharding,
    spread,
)
from jax_cudnn_ops.ops.common.activations import IDENTITY, Activation
from jax_cudnn_ops.ops.common.shapes import with_rank
from jax_cudnn_ops.ops.convolution import cudnn, native, reference
from jax_cudnn_ops.ops.convolution.reference import ROLES, Convolution, by_role
from jax_cudnn_ops.ops.pointwise.activation import activate, activation_tangent


def solve(conv: Convolution, known: Mapping[str, Array], context: Context) -> Array:
    """Of `x (N, *sizes, C_in)`, `w (*window, C_in / groups, C_out)` and `y`, the missing one."""
    (wanted,) = set(ROLES) - set(known)
    operands = sharding.vary_together([known[role] for role in ROLES if role in known])
    return _solve(*operands, conv=conv, wanted=wanted, context=context)


def fused(
    conv: Convolution, function: Activation, operands: Sequence[Array], context: Context
) -> Array:
    """`function(conv(x, w) + addends)`. An addend has the result's shape, or is a bias."""
    if context.backend == "xla" or (len(operands) == 2 and function.kind == "identity"):
        return _unfused(context, *operands, conv=conv, function=function)
    operands = [with_rank(a, operands[0].ndim) for a in operands]
    return _fused(*operands, conv=conv, function=function, context=context)


_SOLVERS = [Backend("cudnn", run) for run in (cudnn.solve_stem, cudnn.solve)]
_solve = Op("convolution", reference.solve, [Backend("native", native.solve), *_SOLVERS])


def product_rule(
    conv: Convolution, known: Mapping[str, Array], tangents: Any, context: Context
) -> list[Array]:
    """The terms of `d solve(a, b) = solve(da, b) + solve(a, db)`."""
    moving = [(role, t) for role, t in zip(known, tangents, strict=True) if t is not None]
    return [solve(conv, {**known, role: tangent}, context) for role, tangent in moving]


@_solve.def_jvp
def _jvp(
    result: Array, operands: Any, tangents: Any, *, conv: Convolution, wanted: str, context: Context
) -> Array:
    terms = product_rule(conv, by_role(wanted, operands), tangents, context)
    return functools.reduce(operator.add, terms)


@_solve.def_transpose
def _transpose(
    cotangent: Array, operands: Any, *, conv: Convolution, wanted: str, context: Context
) -> Array:
    """`<y, conv(x, w)>` is linear in all three, and `solve` is its gradient in the missing one."""
    known = {role: x for role, x in by_role(wanted, operands).items() if not is_linear(x)}
    if not known:
        raise ValueError(
            "Only a linear function has a transpose, and this one convolves its inputs."
        )
    return solve(conv, {**known, wanted: cotangent}, context)


def batch(solve: Any, *operands: Array, conv: Convolution, wanted: str, context: Context) -> Array:
    """For `solve`: with a shared kernel a mapped axis is more batch, and otherwise more groups."""
    (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in operands))
    known = by_role(wanted, operands)
    if size == 0:
        empty = {role: spread(x, 0) for role, x in known.items()}
        return jax.vmap(lambda known: solve(conv, known, XLA))(empty)
    if "w" in known and known["w"].shape[0] == 1:
        items = known["y" if wanted == "x" else "x"].shape[1]
        result = solve(conv, {role: lax.collapse(x, 0, 2) for role, x in known.items()}, context)
        return result.reshape(size, items, *result.shape[1:])
    joined = {
        role: lax.collapse(jnp.moveaxis(spread(x, size), 0, -2), x.ndim - 2)
        for role, x in known.items()
    }
    result = solve(dataclasses.replace(conv, groups=size * conv.groups), joined, context)
    return jnp.moveaxis(result.reshape(*result.shape[:-1], size, result.shape[-1] // size), -2, 0)


_solve.def_batch(functools.partial(batch, solve), broadcasts=True)


def _unfused(
    context: Context, x: Array, w: Array, *addends: Array, conv: Convolution, function: Activation
) -> Array:
    y = solve(conv, dict(x=x, w=w), context)
    terms = [with_rank(a, y.ndim) for a in (y, *addends)]
    return activate(function, terms, y.dtype, context.if_cudnn_is_required)


_FUSERS = [Backend("cudnn", run) for run in (cudnn.solve_stem, cudnn.solve_fused, _unfused)]
_NATIVE = Backend("native", native.solve_fused)
_fused = Op("fused_convolution", functools.partial(_unfused, XLA), [_NATIVE, *_FUSERS])
_fused.def_transpose_through(_unfused)


def _and_argument(context: Context, *operands: Array, function: Activation, **params: Any) -> Any:
    argument = _unfused(context, *operands, function=IDENTITY, **params)
    return activate(function, [argument], argument.dtype, XLA), argument


# Our kernel can also store the activation's argument, which the slope needs.
_fused_and_argument = Op(
    "fused_convolution_and_argument",
    functools.partial(_and_argument, XLA),
    [
        Backend("native", functools.partial(native.solve_fused, keeps_argument=True)),
        Backend("cudnn", _and_argument),
    ],
)


def _tangent(y: Array, at: Array, operands: Any, tangents: Any, **params: Any) -> Array:
    """dy = f'(at) (conv(dx, w) + conv(x, dw) + db)."""
    context = params["context"]
    terms = product_rule(params["conv"], by_role("y", operands[:2]), tangents[:2], context)
    terms += tangents[2:]
    return activation_tangent(params["function"], y, [at], terms, context.if_cudnn_is_required)


@_fused.def_value_and_jvp
def _fused_jvp(operands: Any, tangents: Any, *, context: Context, **params: Any) -> Any:
    if params["function"].is_read_off_its_result:
        y = at = saveable(_fused(*operands, context=context, **params), context)
    elif context.backend == "native":
        y, at = saveable(_fused_and_argument(*operands, context=context, **params), context)
    else:
        return jvp_of(functools.partial(_unfused, context, **params), operands, tangents)
    return y, _tangent(y, at, operands, tangents, context=context, **params)


@_fused_and_argument.def_value_and_jvp
def _and_argument_jvp(operands: Any, tangents: Any, *, context: Context, **params: Any) -> Any:
    return jvp_of(functools.partial(_and_argument, context, **params), operands, tangents)


def _fused_batch(
    op: Op, unfused: Any, x: Array, w: Array, *addends: Array, context: Context, **params: Any
) -> Any:
    operands = (x, w, *addends)
    (size,) = jnp.broadcast_shapes(*(a.shape[:1] for a in operands))
    residual = (*x.shape[:2], *params["conv"].window.output_sizes, w.shape[-1])
    if w.shape[0] == 1 and all(a.shape == residual or a.size == w.shape[-1] for a in addends):
        results = op(*(lax.collapse(a, 0, 2) for a in operands), context=context, **params)
        return jax.tree.map(lambda y: y.reshape(*x.shape[:2], *y.shape[1:]), results)
    axes = [0 if a.shape[0] == size else None for a in operands]
    mapped = (a[0] if axis is None else a for a, axis in zip(operands, axes, strict=True))
    return jax.vmap(functools.partial(unfused, context, **params), axes)(*mapped)


for _op, _expansion in [(_fused, _unfused), (_fused_and_argument, _and_argument)]:
    _op.def_batch(functools.partial(_fused_batch, _op, _expansion), broadcasts=True)

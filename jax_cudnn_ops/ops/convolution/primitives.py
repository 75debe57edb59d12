"""The convolution's primitives.

`y = conv(x, w)` is linear in each operand. `solve` gives any one of `x`, `w` and `y` from the other
two: the forward pass, or a gradient. So it is closed under JVP and transposition.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import sharding
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context, Op, is_linear, jvp_of, spread
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.ops.common import windows
from jax_cudnn_ops.ops.convolution import cudnn as convolution_route
from jax_cudnn_ops.ops.convolution.cudnn import ROLES, Convolution, by_role
from jax_cudnn_ops.ops.pointwise.activation import Activation
from jax_cudnn_ops.runtime import custom_call


def solve(conv: Convolution, known: Mapping[str, Array], options: Options) -> Array:
    """Of `x (N, *sizes, C_in)`, `w (*window, C_in / groups, C_out)` and `y`, the missing one."""
    (wanted,) = set(ROLES) - set(known)
    operands = sharding.vary_together([known[role] for role in ROLES if role in known])
    return _solve(*operands, conv=conv, wanted=wanted, options=options)


def fused(
    conv: Convolution, function: Activation, operands: Sequence[Array], options: Options
) -> Array:
    """`function(conv(x, w) + addends)`. An addend has the result's shape, or is a bias."""
    if len(operands) == 2 and function.kind == "identity":
        return _unfused(*operands, conv=conv, function=function, options=options)
    return _fused(*operands, conv=conv, function=function, options=options)


def _convolve(x: Array, w: Array, *, conv: Convolution) -> Array:
    window = conv.window
    shape = conv.shape_of("y", dict(x=x, w=w))
    if 0 in (*shape, x.size):
        return jnp.zeros_like(x, shape=shape)
    padding = window.padding
    if any(jax.export.is_symbolic_dim(n) for pair in padding for n in pair):
        x, padding = windows.pad(x, padding), ((0, 0),) * len(padding)
    spatial = "DHW"[-len(window.shape) :]
    return lax.conv_general_dilated(
        x,
        w,
        window.strides,
        padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=conv.groups,
        precision=conv.precision,
    )


def _reference(*operands: Array, conv: Convolution, wanted: str) -> Array:
    known = by_role(wanted, operands)
    if wanted == "y":
        return _convolve(**known, conv=conv)
    like, y = jnp.zeros_like(operands[0], shape=conv.shape_of(wanted, known)), known.pop("y")
    return jax.linear_transpose(lambda a: _convolve(**known, **{wanted: a}, conv=conv), like)(y)[0]


_solve = Op("convolution", _reference, convolution_route.solve)


def _product_rule(
    conv: Convolution,
    known: Mapping[str, Array],
    tangents: Sequence[Array | None],
    options: Options,
) -> list[Array]:
    moving = [(role, t) for role, t in zip(known, tangents, strict=True) if t is not None]
    return [solve(conv, {**known, role: tangent}, options) for role, tangent in moving]


@_solve.def_jvp
def _jvp(
    result: Array, operands: Any, tangents: Any, *, conv: Convolution, wanted: str, options: Options
) -> Array:
    terms = _product_rule(conv, by_role(wanted, operands), tangents, options)
    return functools.reduce(operator.add, terms)


@_solve.def_transpose
def _transpose(
    cotangent: Array, operands: Any, index: int, *, conv: Convolution, wanted: str, options: Options
) -> Array:
    known = {role: x for role, x in by_role(wanted, operands).items() if not is_linear(x)}
    if not known:
        raise ValueError(
            "Only a linear function has a transpose, and this one convolves its inputs."
        )
    return solve(conv, {**known, wanted: cotangent}, options)


def _batch(*operands: Array, conv: Convolution, wanted: str, options: Options) -> Array:
    """With a shared kernel a mapped axis is more batch, and otherwise more groups."""
    (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in operands))
    known = by_role(wanted, operands)
    if size == 0:
        return jax.vmap(functools.partial(_reference, conv=conv, wanted=wanted))(
            *(spread(x, 0) for x in operands)
        )
    if "w" in known and len(known["w"]) == 1:
        batch = known["y" if wanted == "x" else "x"].shape[1]
        result = solve(conv, {role: lax.collapse(x, 0, 2) for role, x in known.items()}, options)
        return result.reshape(size, batch, *result.shape[1:])
    joined = {
        role: lax.collapse(jnp.moveaxis(spread(x, size), 0, -2), x.ndim - 2)
        for role, x in known.items()
    }
    result = solve(dataclasses.replace(conv, groups=size * conv.groups), joined, options)
    return jnp.moveaxis(result.reshape(*result.shape[:-1], size, result.shape[-1] // size), -2, 0)


_solve.def_batch(_batch, broadcasts=True)


def _unfused(
    x: Array, w: Array, *addends: Array, conv: Convolution, function: Activation, options: Options
) -> Array:
    y = solve(conv, dict(x=x, w=w), options)
    return function.apply([y, *addends], y.dtype, options.unless_auto())


def _fused_route(
    context: Context, x: Array, w: Array, *addends: Array, conv: Convolution, function: Activation
) -> Array:
    route = functools.partial(convolution_route.solve, context, conv=conv, wanted="y")
    if conv.is_aligned(w) or conv.is_stem(w):
        with contextlib.suppress(UnsupportedError):
            return custom_call.follow(functools.partial(route, function=function), x, w, *addends)
    return function.apply([route(x, w), *addends], x.dtype, context.options.unless_auto())


_fused = Op("fused_convolution", functools.partial(_unfused, options=Options("xla")), _fused_route)
_fused.def_transpose_through(_unfused)


@_fused.def_value_and_jvp
def _fused_jvp(
    operands: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Array, Array]:
    conv, function, options = params["conv"], params["function"], params["options"]
    if not function.is_read_off_its_result:
        return jvp_of(functools.partial(_unfused, **params), operands, tangents)
    y = _fused(*operands, **params)
    terms = _product_rule(conv, by_role("y", operands[:2]), tangents[:2], options)
    return y, function.tangent(y, [*terms, *tangents[2:]], options.unless_auto())


def _fused_batch(x: Array, w: Array, *addends: Array, **params: Any) -> Array:
    operands = (x, w, *addends)
    (size,) = jnp.broadcast_shapes(*(a.shape[:1] for a in operands))
    residual = (*x.shape[:2], *params["conv"].window.output_sizes, w.shape[-1])
    if len(w) == 1 and all(a.shape == residual or a.size == w.shape[-1] for a in addends):
        y = _fused(*(lax.collapse(a, 0, 2) for a in operands), **params)
        return y.reshape(*x.shape[:2], *y.shape[1:])
    axes = [0 if len(a) == size else None for a in operands]
    mapped = (a[0] if axis is None else a for a, axis in zip(operands, axes, strict=True))
    return jax.vmap(functools.partial(_unfused, **params), axes)(*mapped)


_fused.def_batch(_fused_batch, broadcasts=True)

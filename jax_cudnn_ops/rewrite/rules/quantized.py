"""An int8 convolution, with the float steps after it and the rounding back to int8.

On a GPU, XLA refuses most of these, so the replacement is made even if it runs on the reference.
"""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_ops.core import BFLOAT16, FLOAT32, XLA, Context
from jax_cudnn_ops.ops.common.activations import IDENTITY, Activation
from jax_cudnn_ops.ops.quantized import primitives
from jax_cudnn_ops.ops.quantized.api import choose_for
from jax_cudnn_ops.ops.quantized.reference import INT8, INT32, MOST_TERMS, Terms
from jax_cudnn_ops.rewrite import layouts
from jax_cudnn_ops.rewrite.graph import CAST, Graph, Mismatch, dtype_of, require, shape_of
from jax_cudnn_ops.rewrite.layouts import Factors, Layout, Origin
from jax_cudnn_ops.rewrite.matches import Match, NearMiss
from jax_cudnn_ops.rewrite.rules.convolution import Call, unpadded
from jax_cudnn_ops.rewrite.rules.epilogue import Epilogue

_OP = "quantized_conv"
_RANGE = (-128, 127)


def match(graph: Graph, eqn: JaxprEqn) -> Match:
    bare, (y,) = _alone(graph, eqn), eqn.outvars
    if dtype_of(y) not in (INT32, FLOAT32):
        return bare
    call, space = bare.params["call"], bare.params["result"]
    try:
        end, terms = _float_steps(graph, Epilogue(y, space), space[call.orders[2][-1]])
    except Mismatch:
        return bare
    last, bounds = _to_int8(graph, end.result) or (end.result, _RANGE)
    params = dict(
        bare.params,
        factors=tuple((name, term.factors) for name, term in terms.items()),
        activation=end.activation,
        result=end.layout,
        dtype=dtype_of(last),
        bounds=bounds,
    )
    operands = [*bare.operands, *(term.array for term in terms.values())]
    return Match(
        _OP, operands, [last], _fused, params, FLOAT32, is_needed=bare.is_needed, fallback=bare
    )


def _alone(graph: Graph, eqn: JaxprEqn) -> Match:
    (x, w), (y,) = eqn.invars, eqn.outvars
    require(dtype_of(x) == INT8)
    if not 3 <= len(shape_of(x)) <= 5 or eqn.params["batch_group_count"] > 1:
        raise NearMiss(_OP, "ours has 1 to 3 spatial axes, and no groups in the batch", x, w)
    _, kernel, space = (layouts.dense(shape_of(a)) for a in (x, w, y))
    call, dtype = Call.of(eqn), dtype_of(y)
    if layouts.size(*layouts.pick(kernel, call.orders[1][:-1])) > MOST_TERMS:
        raise NearMiss(_OP, "its sums could overflow int32", x, w)
    if max(call.lhs_dilation) == 1:
        x, call = unpadded(graph, x, call)
    params = dict(call=call, space=layouts.pick(space, call.orders[2]), result=space, dtype=dtype)
    return Match(_OP, [x, w], [y], _cast, params, is_needed=dtype not in (INT8, FLOAT32))


def _float_steps(
    graph: Graph, sums: Epilogue, bands: Factors
) -> tuple[Epilogue, dict[str, Origin]]:
    """And the arrays that they read, by their names in `Terms`."""

    def cast(end: Epilogue, *dtypes: np.dtype) -> Epilogue:
        eqn = graph.only_reader(end.result, CAST)
        is_wanted = eqn and dtype_of(eqn.outvars[0]) in dtypes
        return end._replace(result=eqn.outvars[0]) if eqn and is_wanted else end

    end = cast(sums, FLOAT32, BFLOAT16)
    if dtype_of(end.result) == INT32:
        return sums, {}
    end = end.with_scale(graph, bands, ())
    end = cast(end, dtype_of(end.result))  # A product with a Python scalar is weakly typed.
    end = end.with_bias_and_residual(graph, bands).with_activation(graph).with_views(graph)
    end = cast(end, BFLOAT16)
    terms = dict(scale=end.scale) if end.scale else {}
    for addend in end.addends:
        is_bias = layouts.union(addend.factors) == bands and "bias" not in terms
        terms["bias" if is_bias else "residual"] = addend
    return end, terms


def _to_int8(graph: Graph, y: Var) -> tuple[Var, tuple[int, int]] | None:
    """Follows a rounding and a clipping, in either order, to a cast that can then lose nothing."""
    if dtype_of(y) not in (INT32, FLOAT32):
        return None
    is_whole, low, high = dtype_of(y) == INT32, -np.inf, np.inf
    while eqn := graph.only_reader(y, "round", "max", "min", "clamp"):
        name, limits = eqn.primitive.name, [graph.constant(a) for a in eqn.invars if a is not y]
        if name == "round":
            if eqn.params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
                return None
            is_whole = True
        elif len(limits) < len(eqn.invars) - 1 or None in limits or not layouts.keeps_size(eqn, y):
            return None
        else:
            floor = -np.inf if name == "min" else limits[0]
            ceiling = np.inf if name == "max" else limits[-1]
            # With zero inside the bounds, NaN gives zero before them and after them alike.
            if not floor <= 0 <= ceiling or (name == "clamp" and eqn.invars[1] is not y):
                return None
            low, high = max(low, floor), min(high, ceiling)
        y = eqn.outvars[0]
    cast = graph.only_reader(y, CAST)
    fits = _RANGE[0] <= low and high <= _RANGE[1] and low % 1 == high % 1 == 0
    if cast and dtype_of(cast.outvars[0]) == INT8 and is_whole and fits:
        return cast.outvars[0], (int(low), int(high))
    return None


def _operands(lhs: Array, rhs: Array, call: Call, dtype: np.dtype) -> tuple[Array, Array, Context]:
    x, w = lhs.transpose(call.orders[0]), rhs.transpose(call.orders[1])
    if max(call.lhs_dilation) > 1:
        gaps = [(0, 0, step - 1) for step in (1, *call.lhs_dilation, 1)]
        x = lax.pad(x, jnp.zeros_like(x, shape=()), gaps)
    return x, w, choose_for(None, x, w, call.forward, dtype)


def _fused(
    lhs: Array,
    rhs: Array,
    *arrays: Array,
    call: Call,
    factors: Sequence[tuple[str, Factors]],
    activation: str | None,
    space: Layout,
    result: Layout,
    dtype: np.dtype,
    bounds: tuple[int, int],
) -> Array:
    x, w, context = _operands(lhs, rhs, call, dtype)
    pairs = zip(arrays, factors, strict=True)
    terms = Terms(**{name: layouts.rearrange(a, held, space) for a, (name, held) in pairs})
    low, high = bounds
    if low == 0 and activation in (None, "relu"):
        low, activation = _RANGE[0], "relu"
    params = dict(conv=call.forward, function=Activation.after(_OP, activation), dtype=dtype)
    y = primitives.convolve(x, w, terms, context=context, **params)
    y = y if (low, high) == _RANGE else jnp.clip(y, low, high)
    return layouts.spread(y, layouts.joined(*space), result)


def _cast(
    lhs: Array, rhs: Array, *, call: Call, space: Layout, result: Layout, dtype: np.dtype
) -> Array:
    """XLA's int8 result saturates on a GPU, where cuDNN writes it, and wraps around elsewhere."""
    stored = INT8 if dtype == INT8 else INT32
    x, w, context = _operands(lhs, rhs, call, stored)

    def convolve(stored: np.dtype, context: Context, x: Array, w: Array) -> Array:
        params = dict(conv=call.forward, function=IDENTITY, dtype=stored)
        return primitives.convolve(x, w, Terms(), context=context, **params).astype(dtype)

    ours, wrapping = partial(convolve, stored, context), partial(convolve, INT32, XLA)
    y = lax.platform_dependent(x, w, cuda=ours, default=wrapping) if dtype == INT8 else ours(x, w)
    return layouts.spread(y, layouts.joined(*space), result)

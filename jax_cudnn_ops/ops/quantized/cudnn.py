"""An eight-bit convolution and all that follows it as one cuDNN graph, and `quantize` as one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import FLOAT16, FLOAT32, FLOAT64, Context, Options, patches
from jax_cudnn_ops.ops.common import elementwise, windows
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.convolution.cudnn import INEXACT
from jax_cudnn_ops.ops.convolution.reference import Convolution
from jax_cudnn_ops.ops.quantized import operands
from jax_cudnn_ops.ops.quantized.reference import FLOAT8, INT8, INT32, Terms
from jax_cudnn_ops.runtime import (
    MAX_BATCH,
    Graph,
    Value,
    View,
    check_size,
    custom_call,
    map_groups,
    where,
)

_LONGEST_WINDOW = 32
_WORKSPACE = 2**22  # Bytes.


def unsupported(conv: Convolution, w: Any, dtype: np.dtype) -> str | None:
    if max(conv.window.shape) > _LONGEST_WINDOW:
        return f"in eight bits, cuDNN takes windows of up to {_LONGEST_WINDOW} places along an axis"
    return operands.lacks(w.dtype) or operands.lacks(dtype) or patches.of_products()


def slower(conv: Convolution, w: Any, dtype: np.dtype) -> str | None:
    if operands.has_thin_groups(conv, w):
        return f"cuDNN is slow on groups of under {operands.TILE} channels"
    return None


def convolve(
    context: Context, x: Array, w: Array, terms: Terms, *, conv: Convolution, **ending: Any
) -> Array:
    """Divides the batch among devices, and to stay within cuDNN's limits."""
    shape, (leaves, tree) = conv.shape_of("y", dict(x=x, w=w)), jax.tree.flatten(terms)

    def call(x: Array, w: Array, *leaves: Array) -> Array:
        arranged = operands.arrange(x, w[0], conv)
        return _call(context.options, *arranged, jax.tree.unflatten(tree, leaves), **ending)

    largest = jax.eval_shape(lambda x, w: operands.arrange(x, w, conv)[0], x, w).shape
    largest = max(map(math.prod, (largest, shape)))
    limits = dict(shards=context.shards(len(x)), elements=largest, most_rows=MAX_BATCH)
    return map_groups(call, [x, w[None], *leaves], **limits).reshape(shape)


def _call(
    options: Options,
    x: Array,
    w: Array,
    conv: Convolution,
    terms: Terms,
    function: Activation,
    dtype: np.dtype,
) -> Array:
    geometry, padding = conv.window.for_cudnn()
    del geometry["window"]
    result = ShapeDtypeStruct(conv.shape_of("y", dict(x=x, w=w)), dtype)
    inputs = [windows.pad(x, padding), jnp.moveaxis(w, -1, 0), *jax.tree.leaves(terms)]
    tensors: list[Any] = [*inputs, result]
    check_size(*tensors)
    *views, output = (View.image(i, a.shape) for i, a in enumerate(tensors))

    graph, exact = Graph(*views), dict(compute=INT32.name) if x.dtype == INT8 else {}
    sums = graph.add("convolution", graph.inputs[:2], wanted="y", **geometry, **exact)
    terms = jax.tree.unflatten(jax.tree.structure(terms), graph.inputs[2:])
    y = function.on_graph(terms.applied_to(sums))
    if dtype == FLOAT16:
        y = _clamp(y, dtype)  # A store saturates only in eight bits.
    if y is sums:  # Alone, a convolution gets engines that are not made for the tensor cores.
        y = sums.apply("IDENTITY", **exact if dtype == INT32 else {})
    tune = custom_call.is_worth_timing(options, max(a.size for a in tensors))
    step = graph.step([y], [output], options, tune=tune, exclude=INEXACT)
    workspace_bytes = custom_call.optional_workspace(options, _WORKSPACE)
    return custom_call.run([step], inputs, result, workspace_bytes=workspace_bytes)


def _clamp(x: Value, dtype: np.dtype) -> Value:
    """cuDNN's `MIN` and `MAX` drop NaN."""
    largest = float(jnp.finfo(dtype).max)
    return where(x.apply("CMP_NEQ", x), x, x.apply("MIN", largest).apply("MAX", -largest))


def unsupported_quantize(x: Array, dtype: np.dtype) -> str | None:
    return "cuDNN's graphs take no float64" if x.dtype == FLOAT64 else operands.lacks(dtype)


def quantize(context: Context, x: Array, scale: Array, *, dtype: np.dtype) -> Array:
    def divide(x: Value, scale: Value) -> Value:
        quotient = x.apply("DIV", scale)
        # With no convolution before it, a store makes NaN of what FP8 cannot hold.
        return _clamp(quotient, dtype) if dtype == FLOAT8 else quotient

    inputs = [operands.storable(x), scale.astype(FLOAT32)]
    return elementwise.run(context, elementwise.Formula(divide), inputs, dtype)

"""A convolution or one of its gradients, on the graph API."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import FLOAT32, Context, Options, Shape, accumulator
from jax_cudnn_ops.ops.common import windows
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.convolution import stem
from jax_cudnn_ops.ops.convolution.reference import ROLES, Convolution, by_role
from jax_cudnn_ops.runtime import MAX_BATCH, Graph, View, check_size, custom_call, map_groups

# These lose digits, or carry a NaN beyond its window.
INEXACT = ("DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD")
_WRONG_3D_DATA_GRADIENT = 23  # An engine that PyTorch blocks for its wrong results.
_SCRATCH, _SPLIT_SUMS = 2**22, 2**26  # Bytes.


def _uses_tensor_cores(conv: Convolution, dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 or (dtype == FLOAT32 and conv.precision != lax.Precision.HIGHEST)


def is_aligned(conv: Convolution, kernel: Shape, dtype: np.dtype) -> bool:
    """Whether the tensor cores take the arrays as they are. Those engines also fuse."""
    has_whole_tiles = kernel[-2] % 8 == kernel[-1] % 8 == 0
    return has_whole_tiles and conv.groups == 1 and _uses_tensor_cores(conv, dtype)


def solve_stem(
    context: Context, *operands: Array, conv: Convolution, wanted: str = "y", **fused: Any
) -> Array | None:
    """`solve` on the unfolded image, for the forward pass and the kernel's gradient."""
    known = by_role(wanted, operands[:2])
    shape = known["w"].shape if "w" in known else conv.shape_of("w", known)
    if wanted == "x" or conv.groups > 1 or not stem.is_stem(conv.window, shape, operands[0].dtype):
        return None
    return solve(context, *operands, conv=conv, wanted=wanted, is_stem=True, **fused)


def solve_fused(
    context: Context, x: Array, w: Array, *addends: Array, conv: Convolution, function: Activation
) -> Array | None:
    if not is_aligned(conv, w.shape, w.dtype):
        return None
    return solve(context, x, w, *addends, conv=conv, wanted="y", function=function)


def solve(
    context: Context,
    *operands: Array,
    conv: Convolution,
    wanted: str,
    function: Activation | None = None,
    is_stem: bool = False,
) -> Array:
    """With a `function`, further operands are added to `y` before it."""
    known = by_role(wanted, operands[:2])
    shapes = {role: x.shape for role, x in known.items()} | {wanted: conv.shape_of(wanted, known)}
    _, padding = conv.window.for_cudnn()
    x_shape = stem.unfolded_shape(shapes["x"], conv.window) if is_stem else shapes["x"]

    def kernel(first: Array, second: Array, *addends: Array) -> Array:
        part = by_role(wanted, [first, second])
        if "w" in part:
            part["w"] = part["w"][0]
        if not is_stem:
            return _call(context.options, conv, wanted, part, addends, function)
        part["x"] = stem.unfold_image(part["x"], conv.window)
        if wanted == "y":
            part["w"] = stem.unfold_kernel(part["w"])
        unfolded = dataclasses.replace(conv, window=stem.unfold_window(conv.window))
        found = _call(context.options, unfolded, wanted, part, addends, function)
        return found if wanted == "y" else stem.fold_kernel(found, shapes["w"])

    parts = map_groups(
        kernel,
        [*(x[None] if role == "w" else x for role, x in known.items()), *operands[2:]],
        shards=context.shards(shapes["x"][0]),
        elements=max(map(math.prod, (windows.padded_shape(x_shape, padding), shapes["y"]))),
        most_rows=MAX_BATCH,
    )
    if wanted == "w":
        return parts.sum(0, accumulator(parts.dtype)).astype(parts.dtype)
    return parts.reshape(shapes[wanted])


def _call(
    options: Options,
    conv: Convolution,
    wanted: str,
    known: dict[str, Array],
    addends: Sequence[Array],
    function: Activation | None,
) -> Array:
    geometry, padding = conv.window.for_cudnn()
    del geometry["window"]
    shape, dtype = conv.shape_of(wanted, known), next(iter(known.values())).dtype
    if wanted == "x":
        shape = windows.padded_shape(shape, padding)
    else:
        known = known | {"x": windows.pad(known["x"], padding)}

    # Tensor cores want channels last, and the other kernels first.
    channels_first = not _uses_tensor_cores(conv, dtype)
    orders = {role: _order(role, len(shape), channels_first) for role in ROLES}
    inputs = [*(x.transpose(orders[role]) for role, x in known.items()), *addends]
    result = ShapeDtypeStruct([shape[axis] for axis in orders[wanted]], dtype)
    tensors: list[Any] = [*inputs, result]
    check_size(*tensors)
    *views, output = (
        View.image(i, x.shape, channels_first=channels_first) for i, x in enumerate(tensors)
    )

    graph = Graph(*views)
    value = graph.add("convolution", graph.inputs[:2], wanted=wanted, **geometry)
    if function is not None:
        value = function.on_graph(functools.reduce(operator.add, graph.inputs[2:], value))
    step = graph.step(
        [value],
        [output],
        options,
        tune=custom_call.is_worth_timing(options, max(x.size for x in tensors)),
        exclude=[*INEXACT, "TENSOR_CORE"] if channels_first else INEXACT,
        avoid=[_WRONG_3D_DATA_GRADIENT] if (wanted, len(shape)) == ("x", 5) else [],
    )
    kernel = known["w"] if "w" in known else ShapeDtypeStruct(shape, dtype)
    wanted_bytes = _workspace(conv, wanted, kernel, [*views[:2], output])
    workspace_bytes = custom_call.optional_workspace(options, wanted_bytes)
    found = custom_call.run([step], inputs, result, workspace_bytes=workspace_bytes)
    found = found.transpose(np.argsort(orders[wanted]))
    return windows.unpad(found, padding) if wanted == "x" else found


def _workspace(conv: Convolution, wanted: str, kernel: Any, views: Sequence[View]) -> int:
    """Bytes for a plan to pad or transpose every tensor. An aligned one needs far less."""
    elements = sum(math.prod(v.dims) // v.dims[1] * (v.dims[1] + 7) for v in views)
    copies = _SCRATCH + elements * kernel.dtype.itemsize
    if not is_aligned(conv, kernel.shape, kernel.dtype):
        return copies
    return min(copies, _SPLIT_SUMS if wanted == "w" else _SCRATCH + 8 * kernel.size)


def _order(role: str, rank: int, channels_first: bool) -> list[int]:
    """cuDNN's order of the axes. It takes a kernel as one image for each output channel."""
    first, *spatial, channels = [rank - 1, *range(rank - 1)] if role == "w" else range(rank)
    return [first, channels, *spatial] if channels_first else [first, *spatial, channels]

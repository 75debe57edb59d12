"""The primitive for a transposition."""

from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import Backend, Context, Op, UnsupportedError
from jax_cudnn_ops.ops.common.shapes import collapse, shifted
from jax_cudnn_ops.runtime import Step, View, custom_call, map_groups, packed_strides


def permute(x: Array, order: tuple[int, ...], context: Context) -> Array:
    return x if order == tuple(range(x.ndim)) else _permute(x, order=order, context=context)


def _reference(x: Array, *, order: tuple[int, ...]) -> Array:
    return jnp.transpose(x, order)


def _on_cudnn(context: Context, x: Array, *, order: tuple[int, ...]) -> Array:
    # A leading axis that moves is cut into groups too: XLA then puts the groups in their place.
    def kernel(x: Array) -> Array:
        shape = tuple(x.shape[axis] for axis in order)
        source = [packed_strides(x.shape)[axis] for axis in order]
        # Neighbours merge where the source's strides are in proportion to the packed ones.
        ratios = [Fraction(a, b) for a, b in zip(source, packed_strides(shape), strict=True)]
        dims, merged = collapse(shape, ratios)
        if len(dims) > 8:
            raise UnsupportedError(f"cuDNN permutes at most 8 axes, not {len(dims)}")
        strides = [int(r * s) for r, s in zip(merged, packed_strides(dims), strict=True)]
        ones = max(0, 4 - len(dims))
        dims, strides = (1,) * ones + dims, [x.size] * ones + strides
        step = Step("transform", [View(0, dims, tuple(strides)), View.packed(1, dims)])
        return custom_call.run([step], [x], ShapeDtypeStruct(shape, x.dtype))

    groups = map_groups(kernel, [x], shards=context.shards(x.shape[0]), elements=x.size)
    return jnp.moveaxis(groups, 0, order.index(0)).reshape([x.shape[axis] for axis in order])


_permute = Op("permute", _reference, [Backend("cudnn", _on_cudnn)])


@_permute.def_linear
def _transpose(cotangent: Array, x: Any, *, order: tuple[int, ...], context: Context) -> Array:
    """A permutation's transpose is its inverse."""
    return _permute(cotangent, order=tuple(map(order.index, range(len(order)))), context=context)


@_permute.def_batch
def _batch(x: Array, *, order: tuple[int, ...], context: Context) -> Array:
    return _permute(x, order=(0, *shifted(order)), context=context)

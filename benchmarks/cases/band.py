"""The band ops."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_cudnn_ops as jco
from benchmarks.measure import Case, Function, step, torch
from benchmarks.tensor_op import Op, batch_size, cases, image_shape


def pullback(f: Function, *shapes: tuple[int, ...]) -> Function:
    """For a linear `f`, the map from a cotangent to the gradients of inputs of these shapes."""

    def gradients(dy: jax.Array) -> Any:
        return jax.linear_transpose(f, *(jax.ShapeDtypeStruct(s, dy.dtype) for s in shapes))(dy)

    return gradients


def band_ops(batch: int, bands: int, axis: int) -> Iterator[Op]:
    x = image_shape(batch, bands, axis)
    pixels = (1, 2) if axis == 3 else (2, 3)
    per_band = (bands,) if axis == 3 else (bands, 1, 1)
    bias = partial(jco.band_bias, axis=axis)

    def add(x, b):
        return x + b.reshape(per_band)

    def sum_per_band(dy):
        return dy.sum((0, *pixels))

    def bias_gradient(dy):
        return pullback(bias, x, (bands,))(dy)[1]

    yield Op("bias", [x, (bands,)], bias, add, add)
    yield Op("bias_gradient", [x], bias_gradient, sum_per_band, sum_per_band)
    for name, ours, axes in [
        ("band_mean", partial(jco.band_mean, axis=axis), pixels),
        ("item_mean", jco.item_mean, (1, 2, 3)),
    ]:
        yield Op(name, [x], ours, partial(jnp.mean, axis=axes), lambda x, a=axes: x.mean(a))
    yield Op(
        "concat",
        [x, x],
        lambda *xs: jco.band_concat(xs, axis=axis),
        lambda *xs: jnp.concatenate(xs, axis),
        lambda *xs: torch.cat(xs, axis),
    )


def slicing_ops(batch: int, axis: int) -> Iterator[Op]:
    x, half = image_shape(batch, 256, axis), image_shape(batch, 128, axis)
    select = partial(jco.band_select, start=64, stop=192, axis=axis)
    cut = partial(jax.lax.slice_in_dim, start_index=64, limit_index=192, axis=axis)
    yield Op("select", [x], select, cut, lambda x: x.narrow(axis, 64, 128).contiguous(), read=0.5)
    yield Op("select_gradient", [half], pullback(select, x), pullback(cut, x))
    yield Op(
        "concat_gradient",
        [x],
        pullback(lambda *xs: jco.band_concat(xs, axis=axis), half, half),
        lambda dy: jnp.split(dy, 2, axis),
    )


def fused_ops(batch: int) -> Iterator[Op]:
    x = image_shape(batch, 256, 3)
    yield Op(
        "bias_relu",
        [x, (256,)],
        partial(jco.band_bias, activation="relu"),
        lambda x, b: jax.nn.relu(x + b),
        lambda x, b: (x + b).relu(),
    )
    yield Op(
        "bias_relu_step",
        [x, x, (256,)],
        step(partial(jco.band_bias, activation="relu")),
        step(lambda x, b: jax.nn.relu(x + b)),
    )
    # The price of a custom call between ops that XLA would have fused.
    yield Op(
        "between_fusable",
        [x, (256,)],
        lambda x, b: jnp.tanh(jco.band_bias(2 * x, b)),
        lambda x, b: jnp.tanh(2 * x + b),
    )


def all_cases(scale: float) -> Iterator[Case]:
    batch = batch_size(scale)
    yield from cases(
        {
            "last": [*band_ops(batch, 256, 3), *slicing_ops(batch, 3), *fused_ops(batch)],
            "first": [*band_ops(batch, 256, 1), *slicing_ops(batch, 1)],
            "32-bands": band_ops(8 * batch, 32, 3),
            "30-bands": band_ops(8 * batch, 30, 3),
            "3-bands": band_ops(80 * batch, 3, 3),
            "10x": [*band_ops(10 * batch, 256, 3), *list(slicing_ops(10 * batch, 3))[:2]],
        }
    )
    yield from (op.case("last", "float64") for op in band_ops(batch, 256, 3))

"""Arithmetic and activations."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jax_cudnn_ops as jco
from benchmarks.layer import functional
from benchmarks.measure import Case
from benchmarks.tensor_op import Op, batch_size, cases, image_shape


def gate_ops(batch: int, axis: int) -> Iterator[Op]:
    x = image_shape(batch, 256, axis)
    gate = tuple(size if i in (0, axis) else 1 for i, size in enumerate(x))
    yield Op("gate_bias", [x, gate], jco.gate_bias, jnp.add, lambda x, g: x + g)
    yield Op("mul", [x, gate], partial(jco.binary, op="mul"), jnp.multiply, lambda x, g: x * g)


def elementwise_ops(batch: int) -> Iterator[Op]:
    x = image_shape(batch, 256, 3)

    def both(name, shapes, ours, plain):
        return Op(name, shapes, ours, plain, plain)

    yield both(
        "weighted_sum",
        [x, x],
        lambda *xs: jco.weighted_sum(xs, [0.5, 2.0]),
        lambda a, b: 0.5 * a + 2 * b,
    )
    yield both("square", [x], partial(jco.square, scale=0.5), lambda x: 0.5 * x * x)
    yield Op("max", [x, x], partial(jco.binary, op="max"), jnp.maximum, lambda a, b: a.maximum(b))
    yield both("complement", [x], partial(jco.activation, kind="complement"), lambda x: 1 - x)
    for kind, in_jax, in_torch in [
        ("relu", jax.nn.relu, lambda x: x.relu()),
        ("clipped_relu", jax.nn.relu6, lambda x: functional.relu6(x)),
        ("elu", jax.nn.elu, lambda x: functional.elu(x)),
        ("sigmoid", jax.nn.sigmoid, lambda x: x.sigmoid()),
        ("tanh", jnp.tanh, lambda x: x.tanh()),
        ("silu", jax.nn.silu, lambda x: functional.silu(x)),
        ("gelu", jax.nn.gelu, lambda x: functional.gelu(x, approximate="tanh")),
        ("hard_swish", jax.nn.hard_swish, lambda x: functional.hardswish(x)),
        ("mish", jax.nn.mish, lambda x: functional.mish(x)),
        ("softplus", jax.nn.softplus, lambda x: functional.softplus(x)),
        ("sqrt", jnp.sqrt, lambda x: x.sqrt()),
    ]:
        ours = partial(jco.activation, kind=kind)
        yield Op(kind, [x], ours, in_jax, in_torch, positive=kind == "sqrt")


def all_cases(scale: float) -> Iterator[Case]:
    batch = batch_size(scale)
    return cases(
        {"last": [*gate_ops(batch, 3), *elementwise_ops(batch)], "first": gate_ops(batch, 1)}
    )

"""The norms."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax

import jax_cudnn_ops as jco
from benchmarks.layer import BOTH, EITHER, HALF, SINGLE, Layer, Shape, cases, functional
from benchmarks.measure import Case, Function


def flax(module: Function, **options: Any) -> Function:
    def apply(x, *parameters, **keywords):
        variables = {"params": dict(zip(("scale", "bias"), parameters, strict=False))}
        return module(dtype=x.dtype, **options).apply(variables, x, mutable=True, **keywords)[0]

    return apply


def batch_norm(name: str, shape: Shape, *, relu: bool = False, residual: bool = False) -> Layer:
    axis = 1 if name == "first" else -1

    def ours(x, *rest):
        options = dict(residual=rest[0] if residual else None, activation="relu" if relu else None)
        return jco.batch_norm(x, *rest[-2:], axis=axis, **options)[0]

    def around(norm: Function, activation: Function) -> Function:
        def layer(x, *rest):
            y = norm(x, *rest[-2:]) + rest[0] if residual else norm(x, *rest)
            return activation(y) if relu else y

        return layer

    module = partial(linen.BatchNorm, use_running_average=False, axis=axis)
    return Layer(
        f"batch_norm/{name}",
        [shape] * (1 + residual),
        [(shape[axis],)] * 2,
        ours,
        around(flax(module), jax.nn.relu),
        around(lambda x, *p: functional.batch_norm(x, None, None, *p, True), lambda y: y.relu_()),
        None if axis == 1 else "last",
        peers={"stable": around(flax(module, use_fast_variance=False), jax.nn.relu)},
        backends=EITHER,
    )


def masked_batch_norm(shape: Shape) -> Layer:
    """With a relu, on sequences of which up to half is padding."""

    def mask(x):
        lengths = jnp.linspace(x.shape[1], x.shape[1] // 2, len(x))
        return jnp.arange(x.shape[1])[:, None] < lengths[:, None, None]

    plain = flax(partial(linen.BatchNorm, use_running_average=False))
    return Layer(
        "batch_norm/mask-relu",
        [shape],
        [shape[-1:]] * 2,
        lambda x, *parameters: jco.batch_norm(x, *parameters, activation="relu", mask=mask(x))[0],
        lambda x, *parameters: jax.nn.relu(plain(x, *parameters, mask=mask(x))),
        backends=EITHER,
    )


def row_norm(name: str, rows: int, size: int) -> Layer:
    op = name.split("/")[0]
    module, count = (linen.LayerNorm, 2) if op == "layer_norm" else (linen.RMSNorm, 1)

    def in_torch(x, *parameters):
        return getattr(functional, op)(x, (size,), *(p.to(x.dtype) for p in parameters), eps=1e-6)

    return Layer(
        name, [(rows, size)], [(size,)] * count, getattr(jco, op), flax(module), in_torch, None
    )


def group_norm(
    name: str, activation: str | None, shape: Shape = (16, 128, 128, 256), groups: int = 32
) -> Layer:
    plain = flax(linen.GroupNorm, num_groups=groups)

    def in_torch(x, *parameters):
        y = functional.group_norm(x, groups, *(p.to(x.dtype) for p in parameters), 1e-6)
        return getattr(functional, activation)(y) if activation else y

    return Layer(
        f"group_norm/{name}",
        [shape],
        [shape[-1:]] * 2,
        lambda x, *parameters: jco.group_norm(x, groups, *parameters, activation=activation),
        lambda *inputs: getattr(jax.nn, activation or "identity")(plain(*inputs)),
        in_torch,
        "first",
        reads=2,
        backends=EITHER,
    )


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    bands = (64, 56, 56, 256)
    yield batch_norm("last", bands), BOTH
    yield batch_norm("relu", bands, relu=True), HALF
    yield batch_norm("residual-relu", bands, relu=True, residual=True), BOTH
    yield masked_batch_norm((64, 1500, 512)), HALF
    yield batch_norm("30-channels", (512, 56, 56, 30)), HALF
    yield batch_norm("first", (64, 256, 56, 56)), HALF
    yield (
        Layer(
            "batch_norm_inference/last",
            [bands],
            [(256,)] * 2,
            lambda x, a, b: jco.batch_norm_inference(x, a, b * b, a, b),
            lambda x, a, b: ((x - a) * (lax.rsqrt(b * b + 1e-5) * a) + b).astype(x.dtype),
            training=False,
        ),
        HALF,
    )
    yield row_norm("layer_norm/4096", 16384, 4096), BOTH
    yield row_norm("layer_norm/768", 65536, 768), SINGLE
    yield row_norm("layer_norm/1001", 32768, 1001), SINGLE
    yield row_norm("rms_norm/4096", 16384, 4096), BOTH
    images, affine = [(16, 128, 128, 256)], [(256,)] * 2
    instance_norm = jco.instance_norm, flax(linen.InstanceNorm)
    yield (
        Layer("instance_norm/last", images, affine, *instance_norm, reads=2, backends=EITHER),
        HALF,
    )
    yield group_norm("last", None), HALF
    yield group_norm("silu", "silu"), HALF
    yield group_norm("silu-one-image", "silu", (1, 512, 512, 128)), HALF
    yield group_norm("silu-volumes", "silu", (2, 96, 96, 96, 32)), HALF


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)

"""Whole programs under the default, beside plain JAX: the likeliest losses, and some wins."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import lax

import jax_cudnn_ops as jco
from benchmarks.cases import norm
from benchmarks.cases.convolution import conv, numbers
from benchmarks.layer import BOTH, HALF, SINGLE, Layer, Shape
from benchmarks.measure import Case, Function


def readme() -> Layer:
    def ours(x, bias):
        y = jco.band_bias(x, bias.astype(x.dtype), activation="relu")
        return jco.band_mean(jco.band_concat([x, y])).sum()

    def plain(x, bias):
        return jnp.concatenate([x, jax.nn.relu(x + bias.astype(x.dtype))], 3).mean((1, 2)).sum()

    return Layer("readme", [(64, 56, 56, 256)], [(256,)], ours, plain)


def dense_block() -> Layer:
    def ours(x, *weights):
        for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
            y = jco.band_bias(jco.conv(x, kernel / 30), bias, activation="relu")
            x = jco.band_concat([x, y])
        return jco.binary(x, jco.activation(jco.band_mean(x, keepdims=True), "sigmoid"), "mul")

    def plain(x, *weights):
        for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
            y = lax.conv_general_dilated(x, kernel / 30, (1, 1), "SAME", None, None, numbers(2))
            x = jnp.concatenate([x, jax.nn.relu(y + bias)], 3)
        return x * jax.nn.sigmoid(x.mean((1, 2), keepdims=True))

    weights = [shape for bands in (64, 96, 128) for shape in [(3, 3, bands, 32), (32,)]]
    return Layer("dense-conv-block", [(64, 56, 56, 64)], weights, ours, plain)


def residual_layers() -> Layer:
    def network(add_bias: Function, x, *weights):
        for matrix, bias in zip(weights[::2], weights[1::2], strict=True):
            x = x + jax.nn.gelu(add_bias(x @ (matrix / 32), bias))
        return x

    functions = (partial(network, add_bias) for add_bias in (jco.band_bias, jnp.add))
    return Layer("residual-layers", [(16384, 1024)], [(1024, 1024), (1024,)] * 3, *functions)


def attention(*shape: int) -> Layer:
    name = f"attention-{'x'.join(map(str, shape))}"
    return Layer(name, [shape] * 3, [], jco.dot_product_attention, linen.dot_product_attention)


def masked_attention(*shape: int) -> Layer:
    def masked(f: Function, *heads):
        batch, keys = heads[0].shape[:2]
        ends = jnp.linspace(keys, keys // 2, batch)
        return f(*heads, mask=jnp.arange(keys) < ends[:, None, None, None])

    functions = (partial(masked, module.dot_product_attention) for module in (jco, linen))
    return Layer("attention-masked", [shape] * 3, [], *functions)


def layer_norm_of_sum() -> Layer:
    def of_sum(f: Function, x, r, *parameters):
        return f(x + r, *parameters)

    functions = (partial(of_sum, f) for f in (jco.layer_norm, norm.flax(linen.LayerNorm)))
    return Layer("layer_norm-of-sum", [(128, 56, 56, 96)] * 2, [(96,)] * 2, *functions)


def gru_step(batch: int, size: int) -> Layer:
    def ours(x, h, w_ih, w_hh, bias):
        return jco.gru(x[:, None], [jco.RNNWeights(w_ih, w_hh, bias)], h[None])[1][0]

    def plain(x, h, w_ih, w_hh, bias):
        cell = nnx.eval_shape(lambda: nnx.GRUCell(size, size, rngs=nnx.Rngs(0)))
        cell.dense_i.kernel, cell.dense_h.kernel = nnx.Param(w_ih.T), nnx.Param(w_hh.T)
        cell.dense_i.bias = nnx.Param(bias)
        return cell(h, x)[0]

    def prepare(x, h, *weights):
        return x, h, *(w / size**0.5 for w in weights)

    shapes = [(batch, size)] * 2, [(3 * size, size), (3 * size, size), (3 * size,)]
    return Layer("gru-step", *shapes, ours, plain, training=False, prepare=prepare)


def patches(x: Shape, size: int, features: int) -> Layer:
    how = (size, size), "VALID", None, None, numbers(2)
    ours = partial(jco.conv, strides=size, padding="VALID")
    kernel = size, size, x[-1], features
    return Layer(
        "conv-patches", [x], [kernel], ours, lambda *xs: lax.conv_general_dilated(*xs, *how)
    )


def max_pool(x: Shape, size: int, stride: int) -> Layer:
    window = dict(window_shape=(size, size), strides=(stride, stride), padding="SAME")
    functions = (partial(module.max_pool, **window) for module in (jco, linen))
    return Layer(f"max_pool-{size}x{size}", [x], [], *functions)


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    yield readme(), BOTH
    yield dense_block(), BOTH
    yield residual_layers(), SINGLE
    yield conv("conv-1d-grouped", (16, 500, 768), (128, 48, 768)), HALF
    yield conv("conv-2d-grouped", (128, 28, 28, 256), (3, 3, 8, 256)), HALF
    yield attention(16, 1024, 12, 64), SINGLE
    yield masked_attention(16, 1024, 12, 64), SINGLE
    yield layer_norm_of_sum(), HALF
    yield norm.row_norm("layer_norm/1001", 32768, 1001), SINGLE
    yield gru_step(1024, 256), SINGLE
    yield norm.batch_norm("380MB", (118, 56, 56, 256)), SINGLE
    for shape in [(128, 197, 12, 64), (8, 4096, 8, 40), (4096, 49, 3, 32)]:
        yield attention(*shape), HALF
    yield patches((128, 224, 224, 3), 16, 768), HALF
    for x in [(8, 64, 64, 320), (1, 512, 512, 128), (2, 96, 96, 96, 32)]:
        yield norm.group_norm("x".join(map(str, x)), "silu", x), HALF
    yield norm.batch_norm("relu", (256, 7, 7, 2048), relu=True), HALF
    yield max_pool((128, 32, 32, 64), 2, 2), SINGLE
    yield max_pool((32, 20, 20, 512), 5, 1), SINGLE


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `default/program/dtype`."""
    for layer, dtypes in layers():
        name = f"default/{layer.name.replace('/', '-')}"
        yield from (dataclasses.replace(layer, name=name).duel(dtype, scale) for dtype in dtypes)

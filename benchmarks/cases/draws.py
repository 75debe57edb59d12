"""Random calls of every family of ops, each beside the same thing in Flax, Optax or plain JAX."""

import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jax_cudnn_ops as jco
from benchmarks.cases import convolution, local_norm, norm, recurrent, resize, sampling
from benchmarks.layer import Layer, Shape
from benchmarks.measure import Function

BANDS = (16, 24, 30, 32, 48, 64, 96, 128, 192, 256, 320, 512, 768)
SIDES = {1: (100, 500, 1024, 3000, 8192), 2: (7, 14, 28, 32, 56, 64, 100, 128), 3: (8, 16, 24, 40)}


class Dice(random.Random):
    def pick(self, *values: Any) -> Any:
        return self.choice(values)

    def batch(self, *item: int, most: int = 26) -> Shape:
        """Of such items, with 2^18 to `2^most` elements in all, evenly in the logarithm."""
        return max(1, round(2 ** self.uniform(18, most) / math.prod(item))), *item

    def images(self, rank: int = 2, bands: Sequence[int] = BANDS, most: int = 26) -> Shape:
        return self.batch(*[self.choice(SIDES[rank])] * rank, self.choice(bands), most=most)


def label(*parts: Any) -> str:
    return "-".join("x".join(map(str, p)) if isinstance(p, tuple) else str(p) for p in parts)


def _one_of(dice: Dice, x: Shape, **ops: tuple[Sequence[Shape], Function, Function]) -> Layer:
    """Each op has the shapes of its operands after `x`, our function and the plain one."""
    name, (others, ours, plain) = dice.choice(list(ops.items()))
    return Layer(label(name, x), [x, *others], [], ours, plain)


def band_bias(dice: Dice) -> Layer:
    x, name = dice.images(), dice.pick("identity", "relu", "gelu", "silu")
    return Layer(
        label("band_bias", name, x),
        [x],
        [x[-1:]],
        lambda x, b: jco.band_bias(x, b.astype(x.dtype), activation=name),
        lambda x, b: getattr(jax.nn, name)(x + b.astype(x.dtype)),
    )


def reduction(dice: Dice) -> Layer:
    return _one_of(
        dice,
        dice.images(bands=(3, *BANDS)),
        band_mean=([], jco.band_mean, partial(jnp.mean, axis=(1, 2))),
        item_mean=([], jco.item_mean, partial(jnp.mean, axis=(1, 2, 3))),
        sum=([], partial(jco.reduce, op="sum", axis=(0, 1, 2)), partial(jnp.sum, axis=(0, 1, 2))),
        norm2=([], partial(jco.reduce, op="norm2", axis=3), partial(jnp.linalg.norm, axis=3)),
    )


def pointwise(dice: Dice) -> Layer:
    x = dice.images()
    return _one_of(
        dice,
        x,
        sigmoid=([], partial(jco.activation, kind="sigmoid"), jax.nn.sigmoid),
        square=([], jco.square, jnp.square),
        gate=([(x[0], 1, 1, x[3])], partial(jco.binary, op="mul"), jnp.multiply),
        weighted_sum=([x], lambda *xs: jco.weighted_sum(xs, [0.5, 2]), lambda a, b: a / 2 + 2 * b),
    )


def layout(dice: Dice) -> Layer:
    x, order = dice.images(), (0, 3, 1, 2)
    return _one_of(
        dice,
        x,
        band_concat=([x], lambda *xs: jco.band_concat(xs), lambda *xs: jnp.concatenate(xs, 3)),
        band_select=([], partial(jco.band_select, start=8, stop=x[3]), lambda x: x[..., 8:]),
        permute=([], partial(jco.transform, permutation=order), lambda x: x.transpose(order)),
    )


def _conv(dice: Dice, x: Shape, size: int, features: int, groups: int = 1, **how: int) -> Layer:
    kernel, relu = (*[size] * (len(x) - 2), x[-1] // groups, features), dice.pick(False, True)
    notes = [f"{key}{n}" for key, n in how.items() if n > 1] + ["relu"] * relu
    return convolution.conv(label("conv", x, kernel, *notes), x, kernel, relu=relu, **how)


def dense_conv(dice: Dice) -> Layer:
    x = dice.images(dice.pick(1, 2, 2, 3), most=24)
    features, size = dice.pick(x[-1] // 2, x[-1], 2 * x[-1]), dice.pick(1, 3, 3)
    return _conv(dice, x, size, features, stride=dice.pick(1, 1, 2))


def dilated_conv(dice: Dice) -> Layer:
    x = dice.images(dice.pick(1, 2), most=24)
    return _conv(dice, x, 3, x[-1], dilation=dice.pick(2, 3, 4))


def grouped_conv(dice: Dice) -> Layer:
    x = dice.images(dice.pick(1, 2), bands=(64, 128, 256, 768), most=24)
    size = dice.pick(3, 15, 41) if len(x) == 3 else 3
    return _conv(dice, x, size, x[-1], dice.pick(2, 4, 16, 32), stride=dice.pick(1, 2))


def depthwise_conv(dice: Dice) -> Layer:
    x = dice.images(dice.pick(1, 2), most=25)
    size = dice.pick(3, 5, 31) if len(x) == 3 else dice.pick(3, 5, 7)
    return _conv(dice, x, size, x[-1], x[-1], **dice.pick({}, {"stride": 2}, {"dilation": 2}))


def first_conv(dice: Dice) -> Layer:
    side, (size, stride) = (
        dice.pick(32, 96, 224),
        dice.pick((3, 1), (3, 2), (7, 2), (4, 4), (16, 16)),
    )
    x = dice.batch(side, side, dice.pick(1, 3, 3, 4), most=22 if stride < 4 else 24)
    return _conv(dice, x, size, dice.pick(32, 64, 96) * max(1, stride // 2), stride=stride)


def conv_transpose(dice: Dice) -> Layer:
    rank = dice.pick(1, 2, 2, 3)
    x, stride = dice.images(rank, BANDS[:-2], most=23 - rank), dice.pick(2, 4) if rank == 1 else 2
    kernel = (*[dice.pick(stride, stride + 1, 2 * stride)] * rank, x[-1], x[-1] // 2)
    layer = convolution.conv_transpose("", x, kernel, stride, "last")
    return dataclasses.replace(layer, name=label("conv_transpose", x, kernel, f"stride{stride}"))


def pool(dice: Dice) -> Layer:
    op, x = dice.pick("max_pool", "avg_pool"), dice.images(dice.pick(1, 2, 2, 3))
    (size, stride), rank = dice.pick((2, 2), (3, 2), (3, 1), (5, 1), (4, 4)), len(x) - 2
    window = dict(window_shape=(size,) * rank, strides=(stride,) * rank, padding="SAME")
    functions = (partial(getattr(module, op), **window) for module in (jco, linen))
    return Layer(label(op, x, size, f"stride{stride}"), [x], [], *functions)


def batch_norm(dice: Dice) -> Layer:
    x, after = dice.images(), dice.pick((), ("relu",), ("residual", "relu"))
    layer = norm.batch_norm("", x, **dict.fromkeys(after, True))
    return dataclasses.replace(layer, name=label("batch_norm", *after, x))


def row_norm(dice: Dice) -> Layer:
    op = dice.pick("layer_norm", "layer_norm", "rms_norm")
    x = dice.batch(dice.pick(64, 96, 192, 384, 500, 768, 1001, 1024, 2048, 4096))
    return dataclasses.replace(norm.row_norm(op, *x), name=label(op, x))


def group_norm(dice: Dice) -> Layer:
    x = dice.images(dice.pick(2, 2, 3), bands=(32, 64, 128, 256, 320, 512))
    groups, after = dice.pick(8, 32, 32, x[-1]), dice.pick("identity", "silu")
    layer = norm.group_norm("", after, x, groups)
    return dataclasses.replace(layer, name=label("group_norm", after, x, groups))


def other_layer(dice: Dice) -> Layer:
    key, lrn = jax.random.key, partial(local_norm.local_energy, window=(1, 1, 1, 5))
    return _one_of(
        dice,
        dice.images(),
        softmax=([], jco.softmax, jax.nn.softmax),
        log_softmax=([], jco.log_softmax, jax.nn.log_softmax),
        local_response_norm=([], partial(jco.local_response_norm, size=5), lrn),
        dropout=(
            [],
            lambda x: jco.dropout(key(0), x, 0.1),
            lambda x: linen.Dropout(0.1).apply({}, x, False, key(0)),
        ),
    )


def warp(dice: Dice) -> Layer:
    """Like the CTC loss, it is drawn only in float32."""
    x = dice.images(bands=(1, 3, 8, 32, 64), most=24)
    if dice.random() < 0.3:
        return dataclasses.replace(sampling.affine_grid(*x[:2]), name=label("affine_grid", x[:3]))
    return dataclasses.replace(sampling.grid_sample("", x), name=label("grid_sample", x))


def resized(dice: Dice) -> Layer:
    factor, method = dice.pick(0.25, 0.5, 1.5, 2, 4), dice.pick("nearest", "linear", "cubic")
    x = dice.images(bands=(3, *BANDS[:-3]), most=26 if factor < 1 else 22)
    layer = resize.resize("", x, factor, method)
    return dataclasses.replace(layer, name=label("resize", method, x, factor))


def attention(dice: Dice) -> Layer:
    item = dice.pick(16, 49, 128, 197, 512, 1024), dice.pick(3, 8, 12), dice.pick(32, 40, 64, 128)
    x, kind = dice.batch(*item, most=24), dice.pick("full", "full", "causal", "mask")
    positions, ends = np.arange(x[1]), np.linspace(x[1], x[1] // 2, x[0])[:, None, None, None]
    masks = dict(full=None, causal=np.tri(x[1], dtype=bool), mask=positions < ends)
    hiding = dict(is_causal=True) if kind == "causal" else dict(mask=masks[kind])
    ours = partial(jco.dot_product_attention, **hiding)
    plain = partial(linen.dot_product_attention, mask=masks[kind])
    return Layer(label("attention", kind, x), [x] * 3, [], ours, plain)


def recurrent_layer(dice: Dice) -> Layer:
    cell, size = dice.pick("lstm", "gru"), dice.pick(32, 64, 128, 200, 256, 384, 512, 1024)
    x = dice.pick(1, 8, 32, 128, 1024), dice.pick(1, 4, 20, 100), size
    gates = size * (4 if cell == "lstm" else 3)

    def weights(x, w_ih, w_hh, bias):
        return jco.RNNWeights(*((w / size**0.5).astype(x.dtype) for w in (w_ih, w_hh, bias)))

    return Layer(
        label(cell, x),
        [x],
        [(gates, size), (gates, size), (gates,)],
        lambda x, *w: getattr(jco, cell)(x, [weights(x, *w)])[0],
        lambda x, *w: recurrent.flax_layer(x, weights(x, *w)),
    )


def ctc(dice: Dice) -> Layer:
    x = dice.pick(1, 16, 64, 256), dice.pick(20, 100, 500), dice.pick(32, 100, 1024)
    labels = np.random.default_rng(0).integers(1, x[2], (x[0], x[1] // dice.pick(4, 10)))
    rest = np.zeros(x[:2], "f"), labels, np.zeros(labels.shape, "f")
    ours, plain = (lambda x, m=module: m.ctc_loss(x, *rest) for module in (jco, optax))
    return Layer(label("ctc", x, labels.shape[1]), [x], [], ours, plain)


DRAWS: Sequence[Callable[[Dice], Layer]] = (
    *(band_bias, reduction, pointwise, layout),
    *(dense_conv, dilated_conv, grouped_conv, depthwise_conv, first_conv, conv_transpose),
    *(pool, batch_norm, row_norm, group_norm, other_layer, warp, resized),
    *(attention, recurrent_layer, ctc),
)

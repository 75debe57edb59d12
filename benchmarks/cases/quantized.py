"""Eight-bit convolutions and ResNet-50, beside the same in bfloat16. All are forward passes."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import jax_cudnn_ops as jco
from benchmarks.cases import resnet
from benchmarks.cases.convolution import numbers
from benchmarks.layer import Shape
from benchmarks.measure import Case, normal, scaled
from examples.quantized_resnet import Int8ResNet
from examples.resnet import ResNet, Unit

FP8 = "float8_e4m3fn"
STEP = 1 / 32  # Of normal data, so that four deviations fit in int8.
# Each has the shapes of the data and the kernel, a stride, and whether it adds a residual.
LAYERS = {
    "3x3": ((128, 28, 28, 256), (3, 3, 256, 256), 1, False),
    "1x1": ((128, 28, 28, 512), (1, 1, 512, 128), 1, False),
    "3x3-narrow": ((128, 56, 56, 64), (3, 3, 64, 64), 1, False),
    "3x3-strided": ((64, 30, 30, 192), (3, 3, 192, 320), 2, False),
    "3x3-one-image": ((1, 28, 28, 128), (3, 3, 128, 128), 1, False),
    "3x3-grouped": ((128, 28, 28, 256), (3, 3, 8, 256), 1, False),
    "3x3-depthwise": ((128, 56, 56, 96), (3, 3, 1, 96), 1, False),
    "1x1-residual": ((128, 28, 28, 128), (1, 1, 128, 512), 1, True),
    "stem": ((64, 224, 224, 3), (7, 7, 3, 64), 2, False),
    "1d": ((16, 4096, 256), (5, 256, 256), 1, False),
    "3d": ((2, 32, 64, 64, 64), (3, 3, 3, 64, 64), 1, False),
}


def layer(name: str, x: Shape, kernel: Shape, stride: int, has_residual: bool, dtype: str) -> Case:
    """A scale, a bias and a relu follow. In bfloat16 the scale is already in the kernel."""
    rank, groups = len(x) - 2, x[-1] // kernel[-2]
    padding = [(size // 2, size // 2) for size in kernel[:rank]]

    def draw():
        shapes = [x, kernel, *[(*x[:-1], kernel[-1])] * has_residual]
        narrow = [jco.quantize(normal(i, shape), STEP, dtype) for i, shape in enumerate(shapes)]
        scale = (1 + normal(8, kernel[-1:]) / 8) * STEP / math.prod(kernel[:-1]) ** 0.5
        bias, wide = normal(9, kernel[-1:]) / STEP / 4, [a.astype("f") for a in narrow]
        halves = [a.astype("bfloat16") for a in (wide[0], wide[1] * scale, bias, *wide[2:])]
        return (*narrow[:2], scale, bias, *narrow[2:]), halves

    def ours(narrow, _):
        x, w, scale, bias, *residual = narrow
        geometry = dict(strides=stride, padding=padding, groups=groups)
        after = dict(residual=residual[0], residual_scale=0.5) if residual else {}
        return jco.quantized_conv(
            x, w, scale, bias, activation="relu", dtype=dtype, **geometry, **after
        )

    def conv(x, w):
        strides = (stride,) * rank
        return lax.conv_general_dilated(x, w, strides, padding, None, None, numbers(rank), groups)

    def in_bfloat16(_, halves):
        x, w, bias, *residual = halves
        return jax.nn.relu(sum((r * 0.5 for r in residual), conv(x, w) + bias))

    def in_fp8(narrow, _):
        x, w, scale, bias, *residual = (a.astype("f") for a in narrow)
        y = jax.nn.relu(sum((r * 0.5 for r in residual), conv(x, w) * scale + bias))
        return jnp.clip(y, -448, 448).astype(FP8)

    return Case(
        f"quantized/{name}/{dtype}",
        draw,
        ours,
        dict(bfloat16=in_bfloat16) | (dict(xla_fp8=in_fp8) if dtype == FP8 else {}),
        tolerance=4e-2,  # FP8 keeps four bits of each result.
        compared=lambda y: [y.astype("f")],
        implementations=["auto", "xla"],
    )


class FoldedUnit(nnx.Module):
    """As the int8 one, it folds its norm once and not in every call."""

    def __init__(self, unit: Unit):
        self.kernel, self.bias = (nnx.Variable(a.astype("bfloat16")) for a in unit.folded())
        self.strides, self.padding = unit.conv.strides, unit.conv.padding

    def __call__(self, x: jax.Array, **after) -> jax.Array:
        geometry = dict(strides=self.strides, padding=self.padding)
        return jco.conv(x, self.kernel[...], self.bias[...], **geometry, **after)


def network(batch: int) -> Case:
    @jax.jit
    def convert(parameters, statistics, images):
        model = nnx.merge(resnet.build(ResNet, False)[0], parameters, statistics)
        folded = nnx.recursive_map(lambda _, m: FoldedUnit(m) if isinstance(m, Unit) else m, model)
        return Int8ResNet(model, images), folded

    def draw():
        parameters, statistics, images, _ = resnet.draw(batch)
        return *convert(parameters, statistics, images[:8]), images

    return Case(
        "quantized/resnet-50/int8",
        draw,
        lambda narrow, _, images: narrow(images),
        dict(bfloat16=lambda _, folded, images: folded(images)),
        tolerance=5e-2,  # Of 53 roundings to int8.
        implementations=["auto"],
        seconds=0.2,
    )


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `quantized/layer/dtype`."""
    for name, ((batch, *item), *rest) in LAYERS.items():
        for dtype in ("int8", FP8) if name in ("3x3", "1x1", "3x3-strided") else ("int8",):
            yield layer(name, (scaled(batch, scale), *item), *rest, dtype)
    yield network(scaled(256, scale))

"""Stock Flax models, with and without `accelerate`: the loss and its gradients."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from flax import linen

import jax_cudnn_ops as jco
from benchmarks.measure import Case, Function, normal, scaled

Conv = partial(linen.Conv, dtype=jnp.bfloat16)
ConvTranspose = partial(linen.ConvTranspose, dtype=jnp.bfloat16)
BatchNorm = partial(linen.BatchNorm, use_running_average=False, dtype=jnp.bfloat16)


class UNet(linen.Module):
    """In 3-D, with two convolutions at each of four scales."""

    @linen.compact
    def __call__(self, x):
        def twice(x, width):
            for _ in range(2):
                x = linen.relu(Conv(width, (3, 3, 3))(x))
            return x

        skips = []
        for width in (32, 64, 128):
            skips.append(twice(x, width))
            x = linen.max_pool(skips[-1], (2, 2, 2), (2, 2, 2))
        x = twice(x, 256)
        for skip in reversed(skips):
            x = ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2))(x)
            x = twice(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return Conv(8, (1, 1, 1))(x)


class Vocoder(linen.Module):
    """Turns each frame into 256 samples, with three dilated residual layers at each rate."""

    @linen.compact
    def __call__(self, x):
        x = Conv(512, (7,))(x)
        for stride in (8, 8, 2, 2):
            x = ConvTranspose(x.shape[-1] // 2, (2 * stride,), (stride,))(linen.leaky_relu(x))
            for dilation in (1, 3, 9):
                x += Conv(x.shape[-1], (3,), kernel_dilation=dilation)(linen.leaky_relu(x))
        return jnp.tanh(Conv(1, (7,))(linen.leaky_relu(x)))


class ResNet50(linen.Module):
    @linen.compact
    def __call__(self, x):
        def layer(x, width, size, stride=1, **options):
            return BatchNorm(**options)(Conv(width, (size, size), stride, use_bias=False)(x))

        x = linen.max_pool(linen.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
            for block in range(blocks):
                stride = 2 if block == 0 and width > 64 else 1
                y = linen.relu(layer(linen.relu(layer(x, width, 1)), width, 3, stride))
                y = layer(y, 4 * width, 1, scale_init=linen.initializers.zeros)
                x = linen.relu(y + (x if block else layer(x, 4 * width, 1, stride)))
        return linen.Dense(1000, dtype=jnp.bfloat16)(x.mean((1, 2)))


def without_biases(results) -> list[jax.Array]:
    """XLA sums a bias's gradient in bfloat16, so two compilations may differ by a tenth."""
    leaves = jax.tree.leaves_with_path(results)
    return [x for path, x in leaves if "bias" not in jax.tree_util.keystr(path)]


def model_case(name: str, model: linen.Module, shape: tuple[int, ...], mean: int) -> Case:
    def draw():
        x = normal(0, shape, "bfloat16") + mean
        return jax.jit(model.init)(jax.random.key(0), x[:1]), x

    def loss(apply: Function, variables, x):
        y, _ = apply(variables, x, mutable=["batch_stats"])
        return jnp.square(y.astype(jnp.float32) - 0.5).mean()

    return Case(
        f"accelerate/{name}/bfloat16",
        draw,
        jax.value_and_grad(partial(loss, jco.accelerate(model.apply))),
        {"flax": jax.value_and_grad(partial(loss, model.apply))},
        tolerance=6e-2,
        widens=False,
        compared=without_biases,
        implementations=["auto"],
    )


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `accelerate/model/dtype`. `scale` multiplies each batch."""
    for name, model, (batch, *shape), mean in [
        ("unet-3d", UNet(), (2, 64, 64, 64, 1), 0),
        # With no mean, the first kernel's gradient cancels, and Flax's own is off by over a tenth.
        ("vocoder", Vocoder(), (16, 128, 80), 1),
        ("resnet-50", ResNet50(), (256, 224, 224, 3), 0),
    ]:
        yield model_case(name, model, (scaled(batch, scale), *shape), mean)

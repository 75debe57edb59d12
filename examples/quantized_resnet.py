"""Quantizes a pretrained ResNet to int8, and compares it with the float model.

    python examples/quantized_resnet.py [photo.jpg ...] [--weights timm/resnet50.a1_in1k]

It calibrates on random crops of the photographs, and classifies other crops. `resnet.py` credits
the weights and china.jpg. The other default, flower.jpg, is by Flickr's vultilion, under CC BY 2.0.
"""

import argparse
import pathlib
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL import Image
from sklearn.datasets import load_sample_images

import jax_cudnn_ops as jco

sys.path.append(str(pathlib.Path(__file__).parent))  # Also when this file is imported.
from resnet import ResNet, Unit, from_pytorch, prepare, read_weights


class Activations(NamedTuple):
    """What the float model computes on the calibration images, and one step of int8 there."""

    values: jax.Array
    scale: jax.Array

    @classmethod
    def calibrate(cls, values: jax.Array) -> "Activations":
        return cls(values, step_of(values))


def step_of(x: jax.Array, axis: Sequence[int] | None = None) -> jax.Array:
    return jnp.maximum(jnp.abs(x).max(axis).astype(jnp.float32), 1e-12) / 127


class Int8Unit(nnx.Module):
    """A `Unit` from int8 to int8. Its scale and bias hold the norm and both ends' steps."""

    def __init__(self, unit: Unit, x: Activations, y: Activations, residual: Activations | None):
        kernel, bias = unit.folded()
        steps = step_of(kernel, (0, 1, 2))
        self.kernel = nnx.Variable(jco.quantize(kernel, steps))
        # A relu commutes with a positive factor, so the division by the next step comes first.
        self.scale, self.bias = (
            nnx.Variable(x.scale * steps / y.scale),
            nnx.Variable(bias / y.scale),
        )
        self.residual_scale = nnx.Variable(residual.scale / y.scale) if residual else None
        self.strides, self.padding = unit.conv.strides, unit.conv.padding

    def __call__(self, x: jax.Array, **after) -> jax.Array:
        if self.residual_scale is not None:
            after["residual_scale"] = self.residual_scale[...]
        weights = self.kernel[...], self.scale[...], self.bias[...]
        geometry = dict(strides=self.strides, padding=self.padding)
        return jco.quantized_conv(x, *weights, dtype=jnp.int8, **geometry, **after)


def convert(
    unit: Unit, x: Activations, residual: Activations | None = None, activation: str | None = "relu"
) -> tuple[Int8Unit, Activations]:
    y = unit(x.values, residual=residual and residual.values, activation=activation)
    y = Activations.calibrate(y)
    return Int8Unit(unit, x, y, residual), y


class Int8ResNet(nnx.Module):
    """A copy of `model` that is in int8 up to its last layer, calibrated on `images`."""

    def __init__(self, model: ResNet, images: jax.Array):
        self.network = network = nnx.clone(model)
        x = Activations.calibrate(images)
        self.input_scale = nnx.Variable(x.scale)
        network.stem, x = convert(network.stem, x)
        x = x._replace(values=network.pool(x.values))
        for block in (block for stage in network.stages for block in stage):
            residual = x
            if block.shortcut is not None:
                block.shortcut, residual = convert(block.shortcut, x, activation=None)
            for index, unit in enumerate(block.units):
                is_last = index == len(block.units) - 1
                block.units[index], x = convert(unit, x, residual if is_last else None)
        network.head.kernel[...] *= x.scale

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.network(jco.quantize(images, self.input_scale[...]))


def crops(photos: Sequence[Image.Image], count: int, seed: int, config: Mapping) -> np.ndarray:
    """Random squares of the photographs in turn, each at least half as wide as its photograph."""
    rng, found = np.random.default_rng(seed), []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = min(photo.size) * rng.uniform(0.5, 1)
        corner = rng.uniform(0, np.subtract(photo.size, side))
        found.append(prepare(photo.crop((*corner, *corner + side)), config))
    return np.concatenate(found)


def classify(name: str, model: nnx.Module, images: jax.Array) -> np.ndarray:
    graph, state = nnx.split(model)
    run = jax.jit(lambda state, x: nnx.merge(graph, state)(x)).lower(state, images).compile()
    logits = jax.block_until_ready(run(state, images))  # The first call loads the kernels.
    repeats, start = 20 if jax.default_backend() == "gpu" else 1, time.perf_counter()
    jax.block_until_ready([run(state, images) for _ in range(repeats)])
    milliseconds = 1000 * (time.perf_counter() - start) / repeats
    calls = run.as_text().count('custom_call_target="jax_cudnn_ops')
    ran = f"{calls} custom calls" if calls else "the XLA reference"
    megabytes = sum(x.nbytes for x in jax.tree.leaves(state)) / 1e6
    print(f"{name:>7}: {milliseconds:.2f} ms a batch, {megabytes:.1f} MB of weights, with {ran}")
    return np.asarray(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", nargs="*", type=pathlib.Path)
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a hub name or a folder")
    parser.add_argument("--batch", type=int, default=32, help="crops to classify (default: 32)")
    args = parser.parse_args()
    if args.batch < 1:
        parser.error("--batch must be positive")
    try:
        config, tensors = read_weights(args.weights)
        photos = [Image.open(path).convert("RGB") for path in args.photos]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read a photograph, or the weights {args.weights}: {error}")
    photos = photos or [Image.fromarray(pixels) for pixels in load_sample_images().images]

    model = from_pytorch(config, tensors)
    quantized = nnx.jit(Int8ResNet)(model, crops(photos, max(8, len(photos)), 0, config))
    images = jnp.asarray(crops(photos, args.batch, 1, config))
    print(f"{config['architecture']} on {jax.devices()[0].device_kind}")
    expected, found = classify("float32", model, images), classify("int8", quantized, images)

    best = found.argmax(-1)
    places = (expected > np.take_along_axis(expected, best[:, None], -1)).sum(-1)
    print(f"Same first class: {100 * np.mean(places == 0):.1f}% of {len(best)} crops")
    print(f"Among the float model's first five: {100 * np.mean(places < 5):.1f}%")
    centred = [logits - logits.mean(-1, keepdims=True) for logits in (expected, found)]
    print(f"Correlation of the logits: {np.corrcoef(*map(np.ravel, centred))[0, 1]:.4f}")
    for path, index in zip(args.photos or ["china.jpg", "flower.jpg"], best, strict=False):
        name = config["label_names"][index] if "label_names" in config else ""
        print(f"A crop of {path} in int8: class {index}  {name}")


if __name__ == "__main__":
    main()

"""Classifies a photograph with a pretrained ResNet, built from `jax_cudnn_ops.nnx` layers.

    python examples/resnet.py [photo.jpg] [--weights timm/resnet50.a1_in1k]

The weights are timm's, from "ResNet strikes back" by R. Wightman, H. Touvron and H. Jégou. The
default photograph is scikit-learn's china.jpg, by Flickr's danielbuechele, under CC BY 2.0.
"""

import argparse
import json
import pathlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image

import jax_cudnn_ops as jco

# The kernel sizes of a block, and the blocks of each stage.
ARCHITECTURES = {
    "resnet18": ((3, 3), (2, 2, 2, 2)),
    "resnet34": ((3, 3), (3, 4, 6, 3)),
    "resnet50": ((1, 3, 1), (3, 4, 6, 3)),
    "resnet101": ((1, 3, 1), (3, 4, 23, 3)),
}


class Unit(nnx.Module):
    """A convolution and a batch norm, and then perhaps a residual and an activation."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, **options):
        geometry = dict(kernel_size=(size, size), strides=stride, padding=size // 2)
        self.conv = jco.nnx.Conv(inputs, outputs, use_bias=False, **geometry, **options)
        self.norm = jco.nnx.BatchNorm(outputs, momentum=0.9, **options)

    def folded(self) -> tuple[jax.Array, jax.Array]:
        """A frozen norm folds into a kernel and a bias, and all of the unit is one launch."""
        norm = self.norm
        gain = norm.scale[...] * jax.lax.rsqrt(norm.var[...] + norm.epsilon)
        return self.conv.kernel[...] * gain, norm.bias[...] - norm.mean[...] * gain

    def __call__(self, x: jax.Array, **after) -> jax.Array:
        conv = self.conv
        if not self.norm.use_running_average:
            return self.norm(conv(x), **after)
        arrays = (array.astype(conv.dtype) for array in (x, *self.folded()))
        return jco.conv(*arrays, strides=conv.strides, padding=conv.padding, **after)


class Block(nnx.Module):
    def __init__(self, unit, inputs: int, widths: list[int], sizes, stride: int, **options):
        strides = [stride if i == sizes.index(3) else 1 for i in range(len(sizes))]
        layers = zip([inputs, *widths], widths, sizes, strides, strict=False)
        self.units = nnx.List([unit(*layer, **options) for layer in layers])
        keeps_shape = stride == 1 and inputs == widths[-1]
        self.shortcut = None if keeps_shape else unit(inputs, widths[-1], 1, stride, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = x if self.shortcut is None else self.shortcut(x)
        *first, last = self.units
        for unit in first:
            x = unit(x, activation="relu")
        return last(x, residual=residual, activation="relu")


class ResNet(nnx.Module):
    unit, max_pool = Unit, staticmethod(jco.max_pool)

    def __init__(self, architecture: str, classes: int = 1000, *, dtype=jnp.float32, rngs):
        (sizes, depths), options = ARCHITECTURES[architecture], dict(dtype=dtype, rngs=rngs)
        self.stem = self.unit(3, inputs := 64, 7, 2, **options)
        self.stages = nnx.List([nnx.List() for _ in depths])
        for stage, depth in enumerate(depths):
            width = 64 << stage
            widths = [width, width, 4 * width][: len(sizes)]
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                block = Block(self.unit, inputs, widths, sizes, stride, **options)
                self.stages[stage].append(block)
                inputs = widths[-1]
        self.head = nnx.Linear(inputs, classes, **options)

    def pool(self, x: jax.Array) -> jax.Array:
        return self.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.pool(self.stem(images, activation="relu"))
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return self.head(x.mean((1, 2)))


def in_pytorch(model: ResNet) -> dict[str, tuple[nnx.Variable, tuple[int, ...]]]:
    """Each variable under its name in timm and torchvision, with the order of its axes there."""
    units = {("conv1", "bn1"): model.stem}
    for stage, blocks in enumerate(model.stages, 1):
        for index, block in enumerate(blocks):
            at = f"layer{stage}.{index}"
            units |= {(f"{at}.conv{i}", f"{at}.bn{i}"): u for i, u in enumerate(block.units, 1)}
            if block.shortcut is not None:
                units[f"{at}.downsample.0", f"{at}.downsample.1"] = block.shortcut
    found = {"fc.weight": (model.head.kernel, (1, 0)), "fc.bias": (model.head.bias, (0,))}
    names = dict(weight="scale", bias="bias", running_mean="mean", running_var="var")
    for (conv, norm), unit in units.items():
        found[f"{conv}.weight"] = unit.conv.kernel, (3, 2, 0, 1)
        found |= {f"{norm}.{key}": (getattr(unit.norm, own), (0,)) for key, own in names.items()}
    return found


def from_pytorch(config: Mapping, tensors: Mapping[str, np.ndarray]) -> ResNet:
    sizes = config["architecture"], config["num_classes"]
    model = nnx.eval_shape(lambda: ResNet(*sizes, rngs=nnx.Rngs(0)))
    for name, (variable, order) in in_pytorch(model).items():
        variable.set_value(jnp.asarray(tensors[name].transpose(np.argsort(order))))
    model.eval()
    return model


def read_weights(source: str) -> tuple[dict, dict[str, np.ndarray]]:
    """The configuration and the tensors, from a folder or else from the Hugging Face hub."""
    is_local = pathlib.Path(source).is_dir()

    def find(source: str, name: str) -> pathlib.Path:
        return pathlib.Path(f"{source}/{name}" if is_local else hf_hub_download(source, name))

    config = json.loads(find(source, "config.json").read_text())
    if config.get("architecture") not in ARCHITECTURES:
        raise ValueError(f"the architecture must be timm's {' or '.join(ARCHITECTURES)}")
    if not is_local and config["num_classes"] == 1000:
        # timm's files do not name ImageNet's classes.
        names = json.loads(find("microsoft/resnet-50", "config.json").read_text())["id2label"]
        config.setdefault("label_names", [names[str(index)] for index in range(1000)])
    return config, load_file(find(source, "model.safetensors"))


def prepare(image: Image.Image, config: Mapping) -> np.ndarray:
    """The centre of the photograph, scaled as in the model's training: `(1, 224, 224, 3)`."""
    settings = config["pretrained_cfg"]
    size, margin = settings["input_size"][1:], (1 - settings["crop_pct"]) / 2
    image = ImageOps.fit(image.convert("RGB"), size, Image.Resampling.BICUBIC, margin)
    return ((np.asarray(image)[None] / 255 - settings["mean"]) / settings["std"]).astype("f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=pathlib.Path)
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a hub name or a folder")
    parser.add_argument("--save", type=pathlib.Path, help="writes the image and its logits as .npz")
    args = parser.parse_args()
    try:
        config, tensors = read_weights(args.weights)
        photo = (
            Image.open(args.photo)
            if args.photo
            else Image.fromarray(load_sample_image("china.jpg"))
        )
        image = prepare(photo, config)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the photograph, or the weights {args.weights}: {error}")

    model = from_pytorch(config, tensors)
    with jax.default_matmul_precision("highest"):  # TF32 would change the third digit.
        classify = jax.jit(ResNet.__call__).lower(model, image).compile()
    calls = classify.as_text().count('custom_call_target="jax_cudnn_ops')
    ran = f"{calls} custom calls" if calls else "the XLA reference"
    print(f"{config['architecture']} on {jax.devices()[0].device_kind} with {ran}")

    (logits,) = classify(model, image)
    probabilities = np.asarray(jax.nn.softmax(logits))
    for index in np.argsort(-probabilities)[:5]:
        name = config["label_names"][index] if "label_names" in config else ""
        print(f"{probabilities[index]:6.1%}  class {index:3}  {name}")
    if args.save:
        np.savez(args.save, image=image, logits=logits)


if __name__ == "__main__":
    main()

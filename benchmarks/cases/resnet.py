"""The ResNet-50 of `examples/resnet.py`, beside the same network on Flax's layers and PyTorch's."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks.measure import Case, Function, normal, scaled, torch
from examples.resnet import ResNet, in_pytorch


class FlaxUnit(nnx.Module):
    def __init__(self, inputs, outputs, size, stride, **options):
        geometry = dict(kernel_size=(size, size), strides=stride, padding=size // 2)
        self.conv = nnx.Conv(inputs, outputs, use_bias=False, **geometry, **options)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, **options)

    def __call__(self, x, residual=None, activation=None):
        y = self.norm(self.conv(x))
        y = y if residual is None else y + residual
        return nnx.relu(y) if activation else y


class FlaxResNet(ResNet):
    unit, max_pool = FlaxUnit, staticmethod(nnx.max_pool)


def build(network: type[ResNet], training: bool) -> tuple[nnx.GraphDef, nnx.State, nnx.State]:
    model = nnx.eval_shape(lambda: network("resnet50", dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    model.train() if training else model.eval()
    return nnx.split(model, nnx.Param, nnx.BatchStat)


def draw(batch: int):
    """Small scales at the ends of the blocks keep rounding from growing through the network."""
    rng = np.random.default_rng(0)

    def value(path, like):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if "kernel" in name:
            return rng.standard_normal(like.shape, "f") * (2 / math.prod(like.shape[:-1])) ** 0.5
        is_one = "scale" in name or "var" in name
        return np.full(like.shape, 0.1 if "units/2/norm/scale" in name else is_one, "f")

    variables = jax.tree.map_with_path(value, build(ResNet, True)[1:])
    labels = jnp.arange(batch) % 1000
    return *jax.device_put(variables), normal(0, (batch, 224, 224, 3), "bfloat16"), labels


def training_step(network: type[ResNet]) -> Function:
    """The loss, the next running statistics and the gradients."""

    def loss(parameters, statistics, images, labels):
        model = nnx.merge(build(network, True)[0], parameters, statistics, copy=True)
        logits = model(images).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), nnx.state(model, nnx.BatchStat)

    return jax.value_and_grad(loss, has_aux=True)


def inference(network: type[ResNet]) -> Function:
    def logits(parameters, statistics, images, labels):
        return nnx.merge(build(network, False)[0], parameters, statistics)(images)

    return logits


def in_torch(training: bool, parameters, statistics, images, labels) -> Function:
    """torchvision's network, channels last, with float32 weights under autocast."""
    from torchvision.models import resnet50

    model = resnet50().to(images.device, memory_format=torch.channels_last).train(training)
    variables = in_pytorch(nnx.merge(build(ResNet, True)[0], parameters, statistics))
    tensors = {name: v.get_value().permute(order) for name, (v, order) in variables.items()}
    model.load_state_dict(tensors)

    def call():
        with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(training):
            logits = model(images.movedim(-1, 1))
        if not training:
            return logits
        loss = torch.nn.functional.cross_entropy(logits.float(), labels.long())
        torch.autograd.grad(loss, list(model.parameters()))
        return loss

    return call


def joined(results) -> list[jax.Array]:
    """The loss, and the statistics and the gradients each as one vector."""
    if not isinstance(results, tuple):
        return jax.tree.leaves(results)[:1]
    (loss, statistics), gradients = results
    return [loss, *(np.concatenate(jax.tree.leaves(t), None) for t in (statistics, gradients))]


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `resnet-50/task/dtype`. `scale` multiplies each batch."""
    for task, f, batch in [
        ("train", training_step, 256),
        ("infer-1", inference, 1),
        ("infer-64", inference, 64),
    ]:
        yield Case(
            f"resnet-50/{task}/bfloat16",
            partial(draw, scaled(batch, scale)),
            f(ResNet),
            {"flax": f(FlaxResNet)},
            partial(in_torch, task == "train"),
            # Rounding flips relus, so in bfloat16 any two gradients differ by a tenth.
            tolerance=0.25 if task == "train" else 6e-2,
            widens=False,
            compared=joined,
            implementations=["auto"],
            seconds=0.8 if task == "train" else 0.1,  # Long beside the time to queue one call.
        )

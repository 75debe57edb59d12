"""Training steps of the CTC loss, beside Optax and PyTorch."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_cudnn_ops as jco
from benchmarks.measure import Case, Function, normal, scaled, torch

SHAPES = [(32, 500, 1024, 100), (64, 200, 32, 40), (16, 1500, 32, 300)]


def draw_labels(batch: int, length: int, classes: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(1, classes, (batch, length), np.int32))


def torch_ctc(logits, labels):
    batch, frames, _ = logits.shape
    counts = [frames] * batch, [labels.shape[1]] * batch
    log_probs = logits.transpose(0, 1).log_softmax(-1)
    return torch.nn.functional.ctc_loss(log_probs, labels, *counts, reduction="sum")


def ctc_case(batch: int, frames: int, classes: int, length: int) -> Case:
    def draw():
        paddings = jnp.zeros((batch, frames)), jnp.zeros((batch, length))
        return (
            normal(0, (batch, frames, classes)),
            paddings[0],
            draw_labels(batch, length, classes),
            paddings[1],
        )

    def step(loss: Function) -> Function:
        return jax.value_and_grad(lambda *inputs: loss(*inputs).sum())

    def in_torch(logits, _, labels, __):
        logits, labels = logits.requires_grad_(), labels.long()
        return lambda: (loss := torch_ctc(logits, labels), torch.autograd.grad(loss, logits))

    name = f"ctc/{batch}x{frames}x{classes}x{length}/float32"
    return Case(
        name,
        draw,
        step(jco.ctc_loss),
        {"optax": step(optax.ctc_loss)},
        in_torch,
        1e-2,
    )


def all_cases(scale: float) -> Iterator[Case]:
    return (ctc_case(scaled(batch, scale), *rest) for batch, *rest in SHAPES)

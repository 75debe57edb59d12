"""Training steps of the CTC and transducer losses, beside JAX and PyTorch."""

import importlib.util
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_cudnn_ops as jco
from benchmarks.measure import Case, Function, normal, scaled, torch

SHAPES = [(32, 500, 1024, 100), (64, 200, 32, 40), (16, 1500, 32, 300)]
TRANSDUCER_SHAPES = [(16, 250, 61, 1024), (32, 400, 101, 32)]


def draw_labels(batch: int, length: int, classes: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(1, classes, (batch, length), np.int32))


def torch_ctc(logits, labels):
    batch, frames, _ = logits.shape
    counts = [frames] * batch, [labels.shape[1]] * batch
    log_probs = logits.transpose(0, 1).log_softmax(-1)
    return torch.nn.functional.ctc_loss(log_probs, labels, *counts, reduction="sum")


def draw_inputs(shape: tuple[int, ...], length: int) -> tuple:
    (batch, frames), labels = shape[:2], draw_labels(shape[0], length, shape[-1])
    return normal(0, shape), jnp.zeros((batch, frames)), labels, jnp.zeros(labels.shape)


def step(loss: Function) -> Function:
    return jax.value_and_grad(lambda *inputs: loss(*inputs).sum())


def ctc_case(batch: int, frames: int, classes: int, length: int) -> Case:
    def in_torch(logits, _, labels, __):
        logits, labels = logits.requires_grad_(), labels.long()
        return lambda: (loss := torch_ctc(logits, labels), torch.autograd.grad(loss, logits))

    return Case(
        f"ctc/{batch}x{frames}x{classes}x{length}/float32",
        lambda: draw_inputs((batch, frames, classes), length),
        step(jco.ctc_loss),
        {"optax": step(optax.ctc_loss)},
        in_torch,
        1e-2,
    )


def scan_transducer(logits, logit_paddings, labels, label_paddings):
    """A scan over the lattice's diagonals, for rows with no padding."""
    batch, frames, columns, _ = logits.shape
    normalisers = jax.nn.logsumexp(logits, -1)
    following = jnp.pad(labels, [(0, 0), (0, 1)])[:, None, :, None]
    by_blank = logits[..., 0] - normalisers
    by_label = jnp.take_along_axis(logits, following, -1)[..., 0] - normalisers

    def diagonals(x):
        frame = jnp.arange(frames + columns - 2)[:, None] - jnp.arange(columns)
        skewed = x[:, frame.clip(0, frames - 1), jnp.arange(columns)]
        return jnp.where((frame >= 0) & (frame < frames), skewed, -1e30).swapaxes(0, 1)

    def advance(alpha, diagonal):
        emitted = jnp.pad((alpha + diagonal[1])[:, :-1], [(0, 0), (1, 0)], constant_values=-1e30)
        return jnp.logaddexp(alpha + diagonal[0], emitted), None

    start = jnp.full((batch, columns), -1e30, logits.dtype).at[:, 0].set(0)
    alpha, _ = jax.lax.scan(advance, start, (diagonals(by_blank), diagonals(by_label)))
    return -alpha[:, -1] - by_blank[:, -1, -1]


def transducer_case(batch: int, frames: int, columns: int, classes: int) -> Case:
    def in_torchaudio(logits, _, labels, __):
        rnnt_loss = importlib.import_module("torchaudio.functional").rnnt_loss
        logits = logits.requires_grad_()
        counts = [labels.new_full((batch,), n) for n in (frames, columns - 1)]
        return lambda: (
            loss := rnnt_loss(logits, labels, *counts, blank=0, reduction="sum"),
            torch.autograd.grad(loss, logits),
        )

    return Case(
        f"transducer/{batch}x{frames}x{columns}x{classes}/float32",
        lambda: draw_inputs((batch, frames, columns, classes), columns - 1),
        step(jco.transducer_loss),
        {"scan": step(scan_transducer)},
        in_torchaudio if importlib.util.find_spec("torchaudio") else None,
        1e-2,
        read=2,  # No gradient is known until all the logits have been read once.
        implementations=("auto",),
    )


def all_cases(scale: float) -> Iterator[Case]:
    for case, shapes in [(ctc_case, SHAPES), (transducer_case, TRANSDUCER_SHAPES)]:
        yield from (case(scaled(batch, scale), *rest) for batch, *rest in shapes)

"""Attention, beside `jax.nn.dot_product_attention` and PyTorch."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jax_cudnn_ops as jco
from benchmarks.measure import Case, normal, scaled, step, torch

HEADS = 16


def attention(
    name: str, batch: int, keys: int, size: int, *, queries: int = 0, peers: str = "cudnn"
) -> Case:
    """The `name` is the kind of mask. With `queries`, the case is the forward pass alone."""
    is_causal = name == "causal"
    wrap = (lambda f: f) if queries else step

    def draw():
        lengths = [*[keys] * (not queries), queries or keys, keys, keys]
        heads = [normal(i, (batch, n, HEADS, size), "bfloat16") for i, n in enumerate(lengths)]
        return [*heads, normal(9, (1, HEADS, keys, keys), "bfloat16")] if name == "bias" else heads

    def masked(f, *inputs, **options):
        ends = jnp.linspace(keys, keys // 2, batch).astype(jnp.int32)
        if name == "mask":
            options["mask"] = jnp.arange(keys) < ends[:, None, None, None]
        if name == "ragged":
            options |= dict(query_seq_lengths=ends, key_value_seq_lengths=ends)
        return f(*inputs, is_causal=is_causal, **options)

    def in_torch(dy, *inputs):
        inputs = [x.transpose(1, 2).requires_grad_() for x in inputs]

        def call():
            y = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=is_causal)
            torch.autograd.grad(y, inputs, dy.transpose(1, 2))
            return y.transpose(1, 2)

        return call

    peers = peers if jax.default_backend() == "gpu" else "xla"
    return Case(
        f"attention/{name}-{batch}x{keys}x{size}/bfloat16",
        draw,
        wrap(partial(masked, jco.dot_product_attention)),
        {
            f"jax {peer}": wrap(partial(masked, jax.nn.dot_product_attention, implementation=peer))
            for peer in peers.split()
        },
        in_torch if name in ("full", "causal") and keys <= 4096 else None,
        tolerance=2e-2,
        widens=False,
    )


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `attention/mask-batchxpositionsxsize/dtype`. `scale` multiplies each batch."""

    batch = partial(scaled, scale=scale)
    for name in ("full", "causal"):
        yield from (attention(name, batch(8), 4096, size) for size in (64, 128))
    yield attention("causal", batch(8), 40_960, 64)
    yield attention("full", batch(256), 128, 64, peers="cudnn xla")
    yield attention("bias", batch(8), 1024, 64, peers="cudnn xla")
    yield attention("ragged", batch(8), 4096, 64)
    yield attention("mask", batch(8), 1024, 64, peers="xla")
    yield attention("decode", batch(64), 4096, 128, queries=1, peers="cudnn xla")

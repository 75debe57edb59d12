"""The reductions."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jax_cudnn_ops as jco
from benchmarks.measure import Case
from benchmarks.tensor_op import Op, batch_size, cases, image_shape


def reductions(batch: int) -> Iterator[Op]:
    x = image_shape(batch, 256, 3)
    for name, op, axis, in_jax, in_torch in [
        ("reduce_sum_all", "sum", None, jnp.sum, lambda x: x.sum()),
        ("reduce_sum_bands", "sum", 3, jnp.sum, lambda x: x.sum(3)),
        ("reduce_max", "max", (1, 2), jnp.max, lambda x: x.amax((1, 2))),
        ("reduce_logsumexp", "logsumexp", 3, jax.nn.logsumexp, lambda x: x.logsumexp(3)),
        ("reduce_norm2", "norm2", (1, 2), jnp.linalg.vector_norm, lambda x: x.norm(dim=(1, 2))),
    ]:
        ours = partial(jco.reduce, op=op, axis=axis)
        yield Op(name, [x], ours, partial(in_jax, axis=axis), in_torch)
    ours = partial(jco.arg_reduce, op="max", axis=3)
    yield Op("arg_reduce", [x], ours, partial(jnp.argmax, axis=3), lambda x: x.argmax(3))


def all_cases(scale: float) -> Iterator[Case]:
    return cases({"last": reductions(batch_size(scale))})

"""The ops that move elements."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp

import jax_cudnn_ops as jco
from benchmarks.measure import Case
from benchmarks.tensor_op import Op, batch_size, cases, image_shape


def block_ops(batch: int, axis: int) -> Iterator[Op]:
    x = image_shape(batch, 256, axis)
    for op in (jco.space_to_depth, jco.depth_to_space):
        ours = partial(op, block=2, channels_first=axis == 1)
        yield Op(op.__name__, [x], ours, partial(ours, implementation="xla"))


def transforms(batch: int) -> Iterator[Op]:
    x = image_shape(batch, 256, 3)
    yield Op(
        "transform_cast",
        [x],
        partial(jco.transform, scale=0.5, dtype=jnp.float16),
        lambda x: (0.5 * x).astype(jnp.float16),
    )
    yield Op(
        "transform_permute",
        [x],
        partial(jco.transform, permutation=(0, 3, 1, 2)),
        partial(jnp.transpose, axes=(0, 3, 1, 2)),
        lambda x: x.permute(0, 3, 1, 2).contiguous(),
    )
    widths = ((0, 0), (1, 1), (1, 1), (0, 0))
    yield Op(
        "transform_pad",
        [x],
        partial(jco.transform, padding=widths),
        partial(jnp.pad, pad_width=widths),
    )


def all_cases(scale: float) -> Iterator[Case]:
    batch = batch_size(scale)
    return cases({"last": [*block_ops(batch, 3), *transforms(batch)], "first": block_ops(batch, 1)})

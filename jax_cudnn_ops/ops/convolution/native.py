"""A depthwise convolution or one of its gradients, on the kernels that `depthwise.cuh` describes.

Nothing is timed or added atomically, so the bits repeat in every process.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import Context, UnsupportedError, accumulator
from jax_cudnn_ops.ops.common.activations import IDENTITY, Activation
from jax_cudnn_ops.ops.common.shapes import round_up
from jax_cudnn_ops.ops.common.windows import Window
from jax_cudnn_ops.ops.convolution import tiling
from jax_cudnn_ops.ops.convolution.reference import Convolution, by_role
from jax_cudnn_ops.ops.convolution.tiling import Axis, Tiling
from jax_cudnn_ops.runtime import device, kernels, map_shards

_THREADS, _MOST_LANES = 128, 64
_REGISTERS = 2**16  # In a multiprocessor.


def solve(context: Context, *operands: Array, conv: Convolution, wanted: str) -> Array:
    known = by_role(wanted, operands)
    images = known["y" if wanted == "x" else "x"]
    shards = context.shards(len(images))
    if wanted == "w":
        sums = map_shards(functools.partial(_filter_gradient, conv.window), operands, shards=shards)
        return sums.sum(0).reshape(conv.shape_of("w", known)).astype(known["y"].dtype)
    f = functools.partial(_data, conv, wanted)
    return map_shards(f, [images, known["w"][None]], shards=shards)[0]


def solve_fused(
    context: Context,
    x: Array,
    w: Array,
    *addends: Array,
    conv: Convolution,
    function: Activation,
    keeps_argument: bool = False,
) -> Any:
    """`function(conv(x, w) + addends)`, and if asked that sum too."""
    f = functools.partial(_data, conv, "y", function=function, keeps_argument=keeps_argument)
    y, argument = map_shards(f, [x, w[None], *addends], shards=context.shards(len(x)))
    return (y, argument) if keeps_argument else y


def _data(
    conv: Convolution,
    wanted: str,
    sources: Array,
    w: Array,
    *addends: Array,
    function: Activation = IDENTITY,
    keeps_argument: bool = False,
) -> list[Any]:
    shape = conv.shape_of(wanted, dict(x=sources, w=w, y=sources))
    targets = ShapeDtypeStruct(shape, sources.dtype)
    axes = tiling.axes_of(conv.window, is_transposed=wanted == "x")
    choice = tiling.divide(axes, sources, targets, is_filter=False)
    threads = shape[0] * choice.count_tiles(axes) * shape[-1] // choice.width
    kinds = ["bias" if a.size == shape[-1] else "residual" for a in addends] + ["none"] * 2
    return kernels.launch(
        "ops/convolution/depthwise_data",
        [sources, w, *addends, None, None][:4],
        [targets, targets if keeps_argument else None],
        blocks=-(-threads // _THREADS),
        threads=_THREADS,
        kFirstAddend=kernels.enumerator("Addend", kinds[0]),
        kSecondAddend=kernels.enumerator("Addend", kinds[1]),
        kActivation=kernels.enumerator("Activation", function.kind),
        kCoef=function.coef,
        kKeepsArgument=keeps_argument,
        **_constants(sources, targets, axes, choice, _THREADS),
    )


def _filter_gradient(window: Window, x: Array, dy: Array) -> Array:
    """As `(splits, taps * channels)`, with as many splits as fill the GPU once."""
    channels, axes = dy.shape[-1], tiling.axes_of(window, is_transposed=False)
    choice = tiling.divide(axes, x, dy, is_filter=True)
    vectors = channels // choice.width
    lanes = min(vectors, round_up(tiling.even_part(vectors, _MOST_LANES), 8))
    threads = min(range(lanes, 193, lanes), key=lambda n: (-n % 32 / n, abs(n - _THREADS)))
    constants = _constants(x, dy, axes, choice, threads)
    parts = -(-vectors // lanes) * choice.count_chunks(axes)
    resident = constants["kResidentBlocks"] * device.target().multiprocessors
    runs = -(-len(x) * choice.count_tiles(axes) // (threads // lanes))
    splits = tiling.even_part(runs, max(1, resident // parts))
    sums = ShapeDtypeStruct((splits, math.prod(window.shape) * channels), accumulator(x.dtype))
    return kernels.launch(
        "ops/convolution/depthwise_filter",
        [x, dy],
        [sums],
        blocks=splits * parts,
        threads=threads,
        kLanes=lanes,
        kSplits=splits,
        **constants,
    )[0]


def _constants(
    sources: Array, targets: Any, axes: Sequence[Axis], choice: Tiling, threads: int
) -> dict[str, Any]:
    batch, *_, channels = targets.shape
    if max(channels, sources.shape[-1]) * math.prod(axis.window for axis in axes) >= 2**30:
        raise UnsupportedError("the kernel takes under 2^30 weights")
    farthest = (
        a.size + abs(a.padding) + (a.outputs + a.dilation * (2 * a.window + tile)) * a.stride
        for a, tile in zip(axes, choice.tile, strict=True)
    )
    count = batch * choice.count_tiles(axes) * channels + 2**24  # A stride of the grid is less.
    z, y, x = map(Axis.declare, axes, choice.tile, choice.chunk)
    return dict(
        T=sources.dtype,
        Index=kernels.index_type(count, 2 * max(farthest)),
        Z=z,
        Y=y,
        X=x,
        kBatch=batch,
        kSourceChannels=sources.shape[-1],
        kChannels=channels,
        kWidth=choice.width,
        kResidentBlocks=min(16, _REGISTERS // choice.registers // round_up(threads, 32)),
    )

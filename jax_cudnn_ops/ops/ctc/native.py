"""The speech ops on our own kernels, which `lattice.cuh` describes.

A loss takes three launches: from the logits to the emissions, through the lattice, and back to the
logits' gradient. Its residuals are each softmax's two terms, and the lattice's flows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import FLOAT64, Context, CustomVjp, Saved, UnsupportedError, accumulator
from jax_cudnn_ops.ops.common.shapes import next_power_of_two, round_up
from jax_cudnn_ops.ops.ctc import reference
from jax_cudnn_ops.runtime import device, kernels, map_shards

_WARP, _MOST_WARPS = 32, 12  # Of a lattice's block. More would be short of registers.
_CHUNK_BYTES = 32  # A chunk has as many steps as these hold numbers.
_BINS_BYTES = 128  # For each lane of the CTC's gradient, in shared memory.
_LOADS = 4  # For each lane of a team, where the classes allow.
# What a strip and a warp get through in the time of one step of XLA's loop.
_QUICKER_STEPS, _QUICKER_CLASSES = 40, 2048


def slower(logits: Array, labels: Array) -> str | None:
    """XLA spreads each step of its loop over the whole GPU, which few rows of ours leave idle."""
    gpu, items = device.target(), math.prod(logits.shape[:-1])
    steps = logits.shape[1] + (labels.shape[1] if logits.ndim == 4 else 1)
    strips, warps = _strips_and_warps(labels.shape[1] + 1)
    lag = 2 * _chunk(logits.dtype) * (warps - 1)
    if len(logits) < gpu.multiprocessors and strips * (steps + lag) > _QUICKER_STEPS * steps:
        return "a thread block takes a whole row, and these are few and have very many labels"
    if items < gpu.lanes // 8 and logits.shape[-1] > _QUICKER_CLASSES * steps:
        return "a warp takes a whole softmax, and these are few and have very many classes"
    return None


def align(context: Context, *operands: Array, blank: int) -> tuple[Array, Array]:
    def kernel(*operands: Array) -> tuple[Array, Array]:
        losses, _, path = _ctc(*operands, blank=blank, training=False, keeps_best=True)
        return path, losses

    return map_shards(kernel, operands, shards=context.shards(len(operands[0])))


def best_classes(context: Context, *operands: Array) -> Array:
    def kernel(logits: Array, is_frame: Array) -> Array:
        classes = ShapeDtypeStruct(is_frame.shape, np.int32)
        constants = _constants(logits, 0, 0)
        return _over_logits("ctc_best_classes", [logits, is_frame], [classes], **constants)[0]

    return map_shards(kernel, operands, shards=context.shards(len(operands[0])))


def _ctc(
    logits: Array, is_frame: Array, labels: Array, *, blank: int, training: bool, keeps_best: bool
) -> tuple[Array, Any, Any]:
    """The losses, the residuals in training, and the path if it `keeps_best`."""
    (batch, frames, _), length = logits.shape, labels.shape[1]
    constants = _constants(logits, length, blank)
    wide = functools.partial(_wide, logits, batch, frames)
    softmaxes, blanks, cells = _over_logits(
        "ctc_emissions",
        [logits, is_frame, labels],
        [wide(2), wide(2), wide(length + 1, 2)],
        gathered=length + 1,
        **constants,
    )
    path: Any = ShapeDtypeStruct((batch, frames), np.int32) if keeps_best else None
    losses, flows, path = _over_lattice(
        "ctc_lattice",
        [labels, blanks],
        cells,
        [wide(length) if training else None, path],
        steps=frames + 1,
        kTraining=training,
        kKeepsBest=keeps_best,
        **constants,
    )
    return losses, (softmaxes, flows), path


def _ctc_forward(context: Context, *operands: Array, training: bool, blank: int) -> Any:
    return _ctc(*operands, blank=blank, training=training, keeps_best=False)[:2]


def _ctc_backward(context: Context, saved: Saved, dy: Array, *, blank: int) -> list[Any]:
    logits, _, labels = saved.operands
    length, classes = labels.shape[1], logits.shape[2]
    band = min(classes, _lanes(logits, length) * _BINS_BYTES // dy.dtype.itemsize)
    (gradient,) = _over_logits(
        "ctc_gradient",
        [*saved.operands, *saved.residuals, dy],
        [ShapeDtypeStruct(logits.shape, logits.dtype)],
        gathered=length,
        bands=-(-classes // band),
        Fixed=np.dtype(np.uint64 if dy.dtype == FLOAT64 else np.uint32),
        kBand=band,
        **_constants(logits, length, blank),
    )
    return [gradient, None, None]


def _transducer_forward(
    context: Context, logits: Array, is_frame: Array, labels: Array, *, training: bool, blank: int
) -> Any:
    constants = _constants(logits, labels.shape[1], blank)
    wide = functools.partial(_wide, logits, *logits.shape[:3])
    softmaxes, nodes = _over_logits(
        "transducer_emissions", [logits, is_frame, labels], [wide(2), wide(4)], **constants
    )
    losses, flows = _over_lattice(
        "transducer_lattice",
        [labels],
        nodes,
        [wide(2) if training else None],
        steps=logits.shape[1] + labels.shape[1],
        kTraining=training,
        **constants,
    )
    return losses, (softmaxes, flows)


def _transducer_backward(context: Context, saved: Saved, dy: Array, *, blank: int) -> list[Any]:
    logits, _, labels = saved.operands
    (gradient,) = _over_logits(
        "transducer_gradient",
        [*saved.operands, *saved.residuals, dy],
        [ShapeDtypeStruct(logits.shape, logits.dtype)],
        **_constants(logits, labels.shape[1], blank),
    )
    return [gradient, None, None]


def _residuals(flows: Callable[..., Array], operands: Any, losses: Array, *, blank: int) -> Any:
    logits = operands[0].astype(losses.dtype)
    top = logits.max(-1)
    softmaxes = jnp.stack([top, jax.nn.logsumexp(logits - top[..., None], -1)], -1)
    return softmaxes, flows(*operands, blank=blank)


loss = CustomVjp(
    "native",
    "ctc_loss",
    reference.loss,
    _ctc_forward,
    _ctc_backward,
    functools.partial(_residuals, reference.flows),
)
transducer_loss = CustomVjp(
    "native",
    "transducer_loss",
    reference.transducer_loss,
    _transducer_forward,
    _transducer_backward,
    functools.partial(_residuals, reference.transducer_flows),
)


def _wide(logits: Array, *shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, accumulator(logits.dtype))


def _constants(logits: Array, length: int, blank: int) -> dict[str, Any]:
    """Those that all kernels take."""
    if max(*logits.shape[1:], length) >= 2**29:
        raise UnsupportedError("the kernels take under 2^29 frames, labels and classes")
    return dict(T=logits.dtype, kFrames=logits.shape[1], kLabels=length, kBlank=blank)


def _lanes(logits: Array, gathered: int) -> int:
    """Of a team that reads one item's classes, and so many labels."""
    classes = logits.shape[-1]
    loads = max(classes // kernels.vector_width(classes, logits.dtype), gathered)
    return min(_WARP, next_power_of_two(max(2, -(-loads // _LOADS))))


def _over_logits(
    name: str, inputs: Any, outputs: Any, *, gathered: int = 0, bands: int = 1, **constants: Any
) -> list[Any]:
    """Launches a team for each of the `bands` of each item's classes."""
    logits = inputs[0]
    items, classes, lanes = math.prod(logits.shape[:-1]), logits.shape[-1], _lanes(logits, gathered)
    return kernels.launch(
        f"ops/ctc/{name}",
        inputs,
        outputs,
        blocks=kernels.count_blocks(items * bands * lanes),
        Index=kernels.index_type(items * bands),
        kItems=items,
        kClasses=classes,
        kWidth=kernels.vector_width(classes, logits.dtype),
        kLanes=lanes,
        **constants,
    )


def _strips_and_warps(columns: int) -> tuple[int, int]:
    strips = -(-columns // (_WARP * _MOST_WARPS))
    return strips, -(-columns // (_WARP * strips))


def _chunk(dtype: np.dtype) -> int:
    return _CHUNK_BYTES // accumulator(dtype).itemsize


def _over_lattice(
    name: str, inputs: Any, emissions: Array, outputs: Any, *, steps: int, **constants: Any
) -> list[Any]:
    """Launches a block for each row. Returns the losses and the `outputs`."""
    batch, _, columns, _ = emissions.shape
    (strips, warps), chunk = _strips_and_warps(columns), _chunk(emissions.dtype)
    steps = round_up(steps, chunk)
    edges = _wide(emissions, batch, strips * warps, steps, 2)
    return kernels.launch(
        f"ops/ctc/{name}",
        inputs,
        [emissions, edges, _wide(emissions, batch), *outputs],
        blocks=batch,
        threads=warps * _WARP,
        kSteps=steps,
        kChunk=chunk,
        kStrips=strips,
        **constants,
    )[2:]

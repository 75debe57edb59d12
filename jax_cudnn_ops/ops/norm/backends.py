"""Each norm's list of backends, the rules that pass over them, and its primitive."""

import math
from typing import Any

from jax_cudnn_ops.core import Backend, BatchOp
from jax_cudnn_ops.ops.common import elementwise
from jax_cudnn_ops.ops.norm import cudnn, native_batch, native_group, reference
from jax_cudnn_ops.ops.norm.call import NormCall


def _unsupported(call: NormCall, axis_name: Any = None) -> str | None:
    if not isinstance(call.epsilon, float):
        return "the kernel takes epsilon as a constant"
    return None if axis_name is None else "statistics do not cross an axis_name"


def _slower_batch(call: NormCall, axis_name: Any) -> str | None:
    axes = call.other_axes
    if axes != tuple(range(len(axes))) or math.prod(call.feature_shape) % 8:
        return "XLA is faster unless a multiple of 8 channels lie last"
    return call.why_no_graph() or _unsupported(call, axis_name)


def _slower_rows(call: NormCall) -> str | None:
    if call.x.itemsize == 2:
        return "XLA is faster than cuDNN in 16 bits"
    if call.x.shape[-1] % 8:
        return "cuDNN is slow unless rows hold a multiple of 8"
    return call.why_no_graph()


def _slower_inference(call: NormCall) -> str | None:
    return call.why_no_graph() or elementwise.slower([call.x, call.mean], call.x.dtype)


def _unsupported_groups(call: NormCall, groups: int) -> str | None:
    size = call.feature_shape[0] // groups
    return _unsupported(call) or native_group.too_wide(call.x.dtype, size)


def _slower_groups(call: NormCall, groups: int) -> str | None:
    return None if call.features == (call.x.ndim - 1,) else "the kernel wants the channels last"


_COMPOSED = Backend("cudnn", cudnn.composed, slower="XLA is faster than separate cuDNN sums")
BATCH = (
    Backend("native", native_batch.batch_norm, _unsupported, _slower_batch),
    Backend("cudnn", cudnn.batch_norm, slower=_slower_batch),
    _COMPOSED,
)
INFERENCE = (Backend("cudnn", slower=_slower_inference),)
LAYER = (Backend("cudnn", cudnn.layer_norm, slower=_slower_rows), _COMPOSED)
RMS = (Backend("cudnn", cudnn.rms_norm, slower=_slower_rows), _COMPOSED)
GROUP = (
    Backend("native", native_group.group_norm, _unsupported_groups, _slower_groups),
    Backend("cudnn", slower="XLA is faster than a layer norm between transposes"),
)

batch_norm = BatchOp("batch_norm", reference.matrix_norm, BATCH)
layer_norm = BatchOp("layer_norm", reference.matrix_norm, LAYER)
rms_norm = BatchOp("rms_norm", reference.matrix_norm, RMS)
group_norm = BatchOp("group_norm", reference.group_norm, GROUP)

"""Each norm's list of backends, the rules that pass over them, and its primitive."""

import math

from jax_cudnn_ops.core import FLOAT64, Backend, BatchOp, Need
from jax_cudnn_ops.ops.common import elementwise, sizes
from jax_cudnn_ops.ops.norm import cudnn, native_batch, native_group, reference
from jax_cudnn_ops.ops.norm.call import NormCall


def _unsupported(call: NormCall) -> str | None:
    return None if isinstance(call.epsilon, float) else "the kernel takes epsilon as a constant"


def _slower_kernel(call: NormCall, fused: bool) -> str | None:
    """No rule can see what reads the result, but after an activation that is seldom fusible."""
    if call.features != (call.x.ndim - 1,):
        return "the kernel wants the channels last"
    if not fused:
        return "XLA can fuse the activation that may follow; pass it as activation="
    return sizes.too_few(call.x.size, 22)


def _slower_batch(call: NormCall) -> str | None:
    if math.prod(call.feature_shape) % 8 or call.x.dtype == FLOAT64:
        return "XLA is faster in float64, or unless the channels number a multiple of 8"
    if call.mask is not None and call.mask.shape[-1] > 1:
        return "XLA can fuse a mask that differs among the channels"
    if call.function.kind not in ("identity", "relu", "clipped_relu"):
        return "the kernel fuses no activation but a relu or relu6"
    return _slower_kernel(call, call.function.kind != "identity")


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
    return _slower_kernel(call, call.function.kind != "identity")


_IN_TRAINING = Need.GRADIENT | Need.STORED_OPERAND
_COMPOSED = Backend("cudnn", cudnn.composed, slower="XLA is faster than separate cuDNN sums")
BATCH = (
    Backend("native", native_batch.batch_norm, _unsupported, _slower_batch, _IN_TRAINING),
    Backend("cudnn", cudnn.batch_norm, slower="cuDNN's mean is inexact on nearly constant data"),
    _COMPOSED,
)
INFERENCE = (Backend("cudnn", slower=_slower_inference, needs=Need.EAGER_CALL),)
LAYER = (Backend("cudnn", cudnn.layer_norm, slower=_slower_rows, needs=Need.EAGER_CALL), _COMPOSED)
RMS = (Backend("cudnn", cudnn.rms_norm, slower=_slower_rows, needs=Need.EAGER_CALL), _COMPOSED)
GROUP = (
    Backend("native", native_group.group_norm, _unsupported_groups, _slower_groups, _IN_TRAINING),
    Backend("cudnn", slower="XLA is faster than a layer norm between transposes"),
)

batch_norm = BatchOp("batch_norm", reference.matrix_norm, BATCH, reference.like_batch_norm)
layer_norm = BatchOp("layer_norm", reference.matrix_norm, LAYER)
rms_norm = BatchOp("rms_norm", reference.matrix_norm, RMS)
group_norm = BatchOp("group_norm", reference.group_norm, GROUP)

"""cuDNN for JAX: kernels behind real primitives, which compose with jit, grad and vmap."""

import importlib as _importlib
import types as _types

from jax_cudnn_ops import convert as convert
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.settings import options
from jax_cudnn_ops.ops.attention.api import dot_product_attention
from jax_cudnn_ops.ops.attention.projections import AttentionWeights, multi_head_attention
from jax_cudnn_ops.ops.band import band_bias, band_concat, band_mean, band_select, item_mean
from jax_cudnn_ops.ops.convolution.api import conv, conv_transpose
from jax_cudnn_ops.ops.convolution.im2col import im2col
from jax_cudnn_ops.ops.ctc.api import (
    ctc_align,
    ctc_greedy_decode,
    ctc_loss,
    lengths_to_paddings,
    transducer_loss,
)
from jax_cudnn_ops.ops.dropout import dropout
from jax_cudnn_ops.ops.layout.api import depth_to_space, space_to_depth, transform
from jax_cudnn_ops.ops.local_norm import divisive_norm, local_response_norm
from jax_cudnn_ops.ops.norm.api import (
    batch_norm,
    batch_norm_inference,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
)
from jax_cudnn_ops.ops.pointwise.api import (
    activation,
    binary,
    custom_activation,
    gate_bias,
    square,
    weighted_sum,
)
from jax_cudnn_ops.ops.pooling.api import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from jax_cudnn_ops.ops.quantized.api import quantize, quantized_conv
from jax_cudnn_ops.ops.recurrent.api import gru, lstm, rnn
from jax_cudnn_ops.ops.recurrent.weights import LSTMState, RNNWeights, init_rnn
from jax_cudnn_ops.ops.reduction.api import arg_reduce, reduce
from jax_cudnn_ops.ops.resize.api import resize
from jax_cudnn_ops.ops.sampling.api import affine_grid, grid_sample
from jax_cudnn_ops.ops.scan.api import linear_recurrence, scan
from jax_cudnn_ops.ops.softmax import log_softmax, softmax
from jax_cudnn_ops.rewrite import accelerate
from jax_cudnn_ops.rewrite.explain import explain
from jax_cudnn_ops.runtime.library import EXPORT_CHECKS

__all__ = [
    "EXPORT_CHECKS",
    "AttentionWeights",
    "LSTMState",
    "RNNWeights",
    "UnsupportedError",
    "accelerate",
    "activation",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "arg_reduce",
    "avg_pool",
    "band_bias",
    "band_concat",
    "band_mean",
    "band_select",
    "batch_norm",
    "batch_norm_inference",
    "binary",
    "conv",
    "conv_transpose",
    "ctc_align",
    "ctc_greedy_decode",
    "ctc_loss",
    "custom_activation",
    "depth_to_space",
    "divisive_norm",
    "dot_product_attention",
    "dropout",
    "explain",
    "gate_bias",
    "grid_sample",
    "group_norm",
    "gru",
    "im2col",
    "init_rnn",
    "instance_norm",
    "item_mean",
    "layer_norm",
    "lengths_to_paddings",
    "linear_recurrence",
    "local_response_norm",
    "log_softmax",
    "lstm",
    "max_pool",
    "multi_head_attention",
    "options",
    "quantize",
    "quantized_conv",
    "reduce",
    "resize",
    "rms_norm",
    "rnn",
    "scan",
    "softmax",
    "space_to_depth",
    "square",
    "transducer_loss",
    "transform",
    "weighted_sum",
]


def __getattr__(name: str) -> _types.ModuleType:
    """`jco.nnx` and `jco.equinox` import their frameworks, so they load on first use."""
    if name not in ("nnx", "equinox"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")

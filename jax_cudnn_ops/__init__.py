"""cuDNN for JAX: kernels behind real primitives, which compose with jit, grad and vmap."""

from jax_cudnn_ops import convert as convert
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.explanation import explain
from jax_cudnn_ops.core.native import EXPORT_CHECKS
from jax_cudnn_ops.core.settings import options
from jax_cudnn_ops.ops.activations import activation, custom_activation
from jax_cudnn_ops.ops.arithmetic import binary, gate_bias, square, weighted_sum
from jax_cudnn_ops.ops.band import band_bias, band_concat, band_mean, band_select, item_mean
from jax_cudnn_ops.ops.ctc import ctc_loss, lengths_to_paddings
from jax_cudnn_ops.ops.layout import depth_to_space, space_to_depth, transform
from jax_cudnn_ops.ops.recurrent import gru, lstm, rnn
from jax_cudnn_ops.ops.recurrent_weights import LSTMState, RNNWeights, init_rnn
from jax_cudnn_ops.ops.reductions import arg_reduce, reduce

__all__ = [
    "EXPORT_CHECKS",
    "LSTMState",
    "RNNWeights",
    "UnsupportedError",
    "activation",
    "arg_reduce",
    "band_bias",
    "band_concat",
    "band_mean",
    "band_select",
    "binary",
    "ctc_loss",
    "custom_activation",
    "depth_to_space",
    "explain",
    "gate_bias",
    "gru",
    "init_rnn",
    "item_mean",
    "lengths_to_paddings",
    "lstm",
    "options",
    "reduce",
    "rnn",
    "space_to_depth",
    "square",
    "transform",
    "weighted_sum",
]

"""cuDNN for JAX: kernels behind real primitives, which compose with jit, grad and vmap."""

from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.explanation import explain
from jax_cudnn_ops.core.native import EXPORT_CHECKS
from jax_cudnn_ops.core.settings import options
from jax_cudnn_ops.ops.activations import activation, custom_activation
from jax_cudnn_ops.ops.arithmetic import binary, gate_bias, square, weighted_sum
from jax_cudnn_ops.ops.band import band_bias, band_concat, band_mean, band_select, item_mean
from jax_cudnn_ops.ops.layout import depth_to_space, space_to_depth, transform
from jax_cudnn_ops.ops.reductions import arg_reduce, reduce

__all__ = [
    "EXPORT_CHECKS",
    "UnsupportedError",
    "activation",
    "arg_reduce",
    "band_bias",
    "band_concat",
    "band_mean",
    "band_select",
    "binary",
    "custom_activation",
    "depth_to_space",
    "explain",
    "gate_bias",
    "item_mean",
    "options",
    "reduce",
    "space_to_depth",
    "square",
    "transform",
    "weighted_sum",
]

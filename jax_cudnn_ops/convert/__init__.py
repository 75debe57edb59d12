"""Recurrent weights from and to other libraries. None of those is imported.

A converter reads every entry of the module that it is given, or refuses and names those it cannot.
"""

from jax_cudnn_ops.convert._equinox import rnn_from_equinox
from jax_cudnn_ops.convert._flax import rnn_from_flax
from jax_cudnn_ops.convert._torch import rnn_from_torch, rnn_to_torch

__all__ = ["rnn_from_equinox", "rnn_from_flax", "rnn_from_torch", "rnn_to_torch"]

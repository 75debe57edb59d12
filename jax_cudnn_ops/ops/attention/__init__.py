"""Attention."""

# Stored pickles name the class by this package.
from jax_cudnn_ops.ops.attention.projections import AttentionWeights as AttentionWeights

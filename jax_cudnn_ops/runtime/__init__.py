"""What reaches the GPU: programs, the custom call, cuDNN graphs and kernel launches."""

# ruff: noqa: F401
from jax_cudnn_ops.runtime.graph import Graph, Value, extreme, where
from jax_cudnn_ops.runtime.groups import (
    MAX_BATCH,
    MAX_ELEMENTS,
    check_size,
    map_groups,
    map_items,
    map_shards,
)
from jax_cudnn_ops.runtime.program import Step, View, packed_strides

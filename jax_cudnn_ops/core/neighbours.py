"""What a call can see of the program around it. Lowering sees MLIR, and `explain` a jaxpr."""

from typing import Any

from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

# Each JAX primitive, and the op that it lowers to.
STORING = {
    "conv_general_dilated": "stablehlo.convolution",
    "dot_general": "stablehlo.dot_general",
    "ffi_call": "stablehlo.custom_call",
    "jax_cudnn_ops_custom_call": "stablehlo.custom_call",
    "optimization_barrier": "stablehlo.optimization_barrier",
}
"""These write their results to memory, whatever reads them."""
PASSING = {
    "name": None,
    "pvary": None,
    "reduce_precision": "stablehlo.reduce_precision",  # `jax.checkpoint` marks what it saves so.
    "reshape": "stablehlo.reshape",
    "reshard": "sdy.sharding_constraint",
    "sharding_constraint": "sdy.sharding_constraint",
    "squeeze": "stablehlo.reshape",
    "stop_gradient": None,
}
"""These leave their operand's memory as it is."""


def is_stored(value: Any) -> bool:
    """Whether it lies in memory anyway. An argument, even of an inner function, is taken to."""
    if isinstance(value.owner, mlir.ir.Block):
        return True
    if value.owner.name in PASSING.values():
        return is_stored(value.owner.operands[0])
    return value.owner.name in STORING.values()


def terms(value: Any) -> list[Any]:
    """The two values whose sum this is, through any reshapes, or else none."""
    match getattr(value.owner, "name", None):
        case "stablehlo.add":
            return list(value.owner.operands)[::-1]
        case "stablehlo.reshape":
            return [stablehlo.reshape(value.type, term) for term in terms(value.owner.operands[0])]
    return []

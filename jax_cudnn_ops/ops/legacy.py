"""Calls of cuDNN's legacy tensor routines on arrays of three axes."""

from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import custom_call
from jax_cudnn_ops.core.program import Step, View


def op_tensor(mode: str, a: Array, b: Array) -> Array:
    """`mode(a, b)`, where `b` broadcasts to `a`. A unary mode ignores `b`."""
    return _call("op_tensor", [a, b], _type_of(a), mode=mode)


def activation(mode: str, coef: float, x: Array) -> Array:
    return _call("activation", [x], _type_of(x), mode=mode, coef=coef, backward=False)


def activation_backward(mode: str, coef: float, y: Array, dy: Array, x: Array) -> Array:
    return _call("activation", [y, dy, x], _type_of(x), mode=mode, coef=coef, backward=True)


def reduce(mode: str, x: Array) -> Array:
    """Reduces the middle axis, which must be longer than 1, and keeps it."""
    outer, _, inner = x.shape
    result = ShapeDtypeStruct((outer, 1, inner), x.dtype)
    # cuDNN needs room for partial results, and says how much only on a GPU. The handler checks.
    workspace_bytes = 2**16 + x.size * x.dtype.itemsize // 16
    return _call("reduce", [x], result, workspace_bytes=workspace_bytes, mode=mode)


def _type_of(x: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(x.shape, x.dtype)


def _call(
    routine: str,
    operands: list[Array],
    result: ShapeDtypeStruct,
    *,
    workspace_bytes: int = 0,
    **parameters: object,
) -> Array:
    shapes = [*(x.shape for x in operands), result.shape]
    views = [View.packed(index, (1, *shape)) for index, shape in enumerate(shapes)]
    step = Step(routine, views, parameters)
    return custom_call.run([step], operands, result, workspace_bytes=workspace_bytes)

"""Calls of cuDNN's routines outside the graph API. Those of tensors take three axes."""

from collections.abc import Sequence
from typing import Any

from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.runtime import custom_call, device
from jax_cudnn_ops.runtime.groups import check_size
from jax_cudnn_ops.runtime.program import Step, View

_SLICES = 12


def op_tensor(mode: str, a: Array, b: Array) -> Array:
    """`mode(a, b)`, where `b` broadcasts to `a`. A unary mode ignores `b`."""
    return _call("op_tensor", [a, b], a, mode=mode)


def activation(mode: str, coef: float, x: Array) -> Array:
    return _call("activation", [x], x, mode=mode, coef=coef, backward=False)


def activation_backward(mode: str, coef: float, y: Array, dy: Array, x: Array) -> Array:
    return _call("activation", [y, dy, x], x, mode=mode, coef=coef, backward=True)


def reduce(mode: str, x: Array) -> tuple[Array, int]:
    """Reduces slices of the middle axis. Returns their results, and how much of it they cover.

    cuDNN wants as much workspace as a tensor holds, so it gets one slice at a time.
    """
    outer, length, inner = x.shape
    # It is parallel only across results, so a narrow array has its rows laid side by side.
    fold = max(1, min(device.target().lanes // (outer * inner), length // (32 * _SLICES)))
    rows, columns = max(2, length // fold // _SLICES), fold * inner
    slices = length // fold // rows
    source = View(0, (1, outer, slices * rows, columns), (x.size, length * inner, columns, 1))
    parts = View.packed(1, (1, outer, slices, columns))
    steps = [
        Step("reduce", [source.narrow(2, i * rows, rows), parts.narrow(2, i, 1)], {"mode": mode})
        for i in range(slices)
    ]
    result = ShapeDtypeStruct((outer, slices * fold, inner), x.dtype)
    workspace_bytes = outer * rows * columns * x.dtype.itemsize
    reduced = custom_call.run(steps, [x], result, workspace_bytes=workspace_bytes, is_estimate=True)
    return reduced, slices * rows * fold


def layer(
    routine: str,
    operands: Sequence[Array],
    results: Sequence[Any],
    *,
    channels_first: bool | Sequence[bool],
    **parameters: object,
) -> list[Array]:
    """A routine of `xla_ffi/cudnn/layers.cc`. `channels_first` is for all arrays, or for each."""
    shapes = [x.shape for x in operands] + [y.shape for y in results]
    check_size(*operands, *results)
    layouts = [channels_first] * len(shapes) if isinstance(channels_first, bool) else channels_first
    views = [View.image(i, shape, channels_first=layouts[i]) for i, shape in enumerate(shapes)]
    return custom_call.run([Step(routine, views, parameters)], operands, results)


def _call(routine: str, operands: list[Array], result: Any, **parameters: object) -> Array:
    shapes = [*(x.shape for x in operands), result.shape]
    views = [View.packed(index, (1, *shape)) for index, shape in enumerate(shapes)]
    return custom_call.run([Step(routine, views, parameters)], operands, result)

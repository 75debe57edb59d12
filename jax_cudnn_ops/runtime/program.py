"""What one custom call does, as plain data: cuDNN routines over views of its buffers.

The JSON form is stored in exported artifacts. docs/internals.md describes it.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_cudnn_ops.core import Shape

_BUFFER_ALIGNMENT = 16  # What XLA guarantees, and the most that cuDNN asks for.


def packed_strides(dims: Sequence[int]) -> Shape:
    return tuple(math.prod(dims[axis + 1 :]) for axis in range(len(dims)))


@dataclasses.dataclass(frozen=True)
class View:
    """A strided tensor in one buffer of a call. Buffers count operands first, then results."""

    buffer: int
    dims: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def packed(cls, buffer: int, dims: Sequence[int]) -> "View":
        return cls(buffer, tuple(dims), packed_strides(dims))

    @classmethod
    def image(cls, buffer: int, shape: Shape, *, channels_first: bool = False) -> "View":
        """A packed array as cuDNN orders it: `(N, C, *spatial)`, with at least two of those."""
        at = 2 if channels_first else 1
        dims = (*shape[:at], *(1,) * (4 - len(shape)), *shape[at:])
        if channels_first:
            return cls.packed(buffer, dims)
        (n, *spatial, c), (item, *steps, _) = dims, packed_strides(dims)
        return cls(buffer, (n, c, *spatial), (item, 1, *steps))

    def swap(self, first: int, second: int) -> "View":
        order = [{first: second, second: first}.get(axis, axis) for axis in range(len(self.dims))]
        dims, strides = (tuple(x[axis] for axis in order) for x in (self.dims, self.strides))
        return View(self.buffer, dims, strides, self.offset)

    def repeat(self, axis: int, size: int) -> "View":
        """Stretches an axis of size 1, if it is one, with a stride of 0."""
        if self.dims[axis] == size:
            return self
        dims, strides = list(self.dims), list(self.strides)
        dims[axis], strides[axis] = size, 0
        return View(self.buffer, tuple(dims), tuple(strides), self.offset)

    def narrow(self, axis: int, start: int, length: int) -> "View":
        dims = (*self.dims[:axis], length, *self.dims[axis + 1 :])
        return View(self.buffer, dims, self.strides, self.offset + start * self.strides[axis])


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One routine of `xla_ffi/plan/plan.cc` and its tensors."""

    routine: str
    views: Sequence[View]
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def encode(steps: Sequence[Step], buffers: Sequence[tuple[np.dtype, int]], groups: int) -> str:
    """The call's `program` attribute. `buffers` gives each one's dtype and elements per group."""

    def tensor(view: View) -> dict[str, Any]:
        dtype, elements = buffers[view.buffer]
        distances = (view.offset, elements) if groups > 1 else (view.offset,)
        alignment = math.gcd(_BUFFER_ALIGNMENT, *(n * dtype.itemsize for n in distances))
        return dict(dtype=dtype.name, dims=view.dims, strides=view.strides, alignment=alignment)

    def describe(step: Step) -> dict[str, Any]:
        tensors = [tensor(view) for view in step.views]
        return dict(
            plan=dict(routine=step.routine, tensors=tensors, parameters=step.parameters),
            bindings=[dict(buffer=view.buffer, offset=view.offset) for view in step.views],
        )

    program = dict(
        buffers=[dict(dtype=dtype.name, elements=elements) for dtype, elements in buffers],
        steps=[describe(step) for step in steps],
    )
    return json.dumps(program, separators=(",", ":"), allow_nan=False)

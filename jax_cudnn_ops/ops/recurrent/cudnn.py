"""One recurrent layer on cuDNN.

cuDNN wants lengths on the host, which would cost a synchronisation and rule out its fastest
algorithm. So it runs every row at full length, and ragged rows are arranged around that.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.dtypes import FLOAT16, FLOAT32, FLOAT64
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.core.sharding import MAX_ELEMENTS
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common.shapes import type_of
from jax_cudnn_ops.ops.recurrent.reference import Cell, State, Weights, scan
from jax_cudnn_ops.runtime import custom_call
from jax_cudnn_ops.runtime.program import Step, View

# Steps in one call. The persistent algorithm's workspace is four times its reserve.
_STEPS, _PERSISTENT_STEPS = 2048, 250
# The other's workspace holds the gates of every step.
_CHUNK_BYTES, _SHORTEST_CHUNK = 2**26, 64
_UNROLLED_CHUNKS = 8
_PERSISTENT_SIZE, _PERSISTENT_BATCH = 128, 512
_BLAS_WORKSPACE = 9 * 2**20


def layer(
    cell: Cell, x: Array, state: State, weights: Weights, lengths: Array | None, options: Options
) -> tuple[Array, State]:
    """`recurrent_scan.scan` for directions stacked on a leading axis. `x` is zero in padding."""
    if lengths is not None and cell.kind in ("lstm", "relu"):
        x, weights = _with_brake(cell, x, weights, lengths)
    y, last = _in_chunks(cell, x, state, weights, options)
    if lengths is None or x.shape[1] == 0:
        return y, last
    h = jnp.take_along_axis(y, jnp.maximum(lengths - 1, 0)[None, None, :, None], 1, mode="clip")
    has_run = (lengths > 0)[None, :, None]
    pairs = zip((h[:, 0], *last[1:]), state, strict=True)
    return y, tuple(jnp.where(has_run, new, old) for new, old in pairs)


def _is_persistent(cell: Cell, batch: int, hidden: int, output: int, dtype: np.dtype) -> bool:
    """Whether to ask for the algorithm that keeps the weights on chip.

    It has no bfloat16 kernel, and its gates are good to only five or six digits.
    """
    is_small = hidden <= _PERSISTENT_SIZE and batch <= _PERSISTENT_BATCH
    is_coarse = dtype == FLOAT16 or (dtype == FLOAT32 and cell.precision != lax.Precision.HIGHEST)
    return is_small and is_coarse and hidden == output and cell.clip is None


def _with_brake(cell: Cell, x: Array, weights: Weights, lengths: Array) -> tuple[Array, Weights]:
    """Adds an input that is 1 in padding, where it holds `c` still, or silences a relu."""
    w_ih, *rest = weights
    directions, steps, batch, features = x.shape
    is_padding = jnp.arange(steps)[:, None] >= lengths[None]
    brake = jnp.broadcast_to(is_padding[None, :, :, None], (directions, steps, batch, 1))
    signs = np.repeat([-1, 1, 0, 0] if cell.kind == "lstm" else [-1], w_ih.shape[1] // cell.gates)
    force = signs * 2.0 ** min(jnp.finfo(x.dtype).maxexp - 2, 60)
    column = jnp.broadcast_to(jnp.asarray(force, x.dtype)[None, :, None], (*w_ih.shape[:2], 1))

    def extend(array: Array, extra: Array) -> Array:
        spare = jnp.zeros((*extra.shape[:-1], -(features + 1) % 8), x.dtype)  # Keeps rows aligned.
        return jnp.concatenate([array, extra.astype(x.dtype), spare], -1)

    return extend(x, brake), (extend(w_ih, column), *rest)


def _in_chunks(
    cell: Cell, x: Array, state: State, weights: Weights, options: Options
) -> tuple[Array, State]:
    """Bounds the workspace, and the CUDA graph, by running a long sequence in equal parts."""
    directions, steps, batch, features = x.shape
    hidden, output = state[-1].shape[2], state[0].shape[2]
    routine = _Routine(cell, is_projected=len(weights) > 4)
    if _is_persistent(cell, batch, hidden, output, x.dtype):
        most = _PERSISTENT_STEPS
    else:
        step_bytes = max(1, cell.gates * batch * hidden * x.dtype.itemsize)
        most = min(_STEPS, max(_SHORTEST_CHUNK, _CHUNK_BYTES // step_bytes))
    most = min(most, max(1, MAX_ELEMENTS // max(1, batch * _widest_row(features, hidden))))

    def run(state: State, x: Array) -> tuple[State, Array]:
        y, *last = reserve.run(routine, [x, *state, *weights], options, groups=1)
        return tuple(last), y

    if steps <= most:
        state, y = run(state, x)
        return y, state
    fewest = -(-steps // most)
    chunks = next((n for n in range(fewest, 2 * fewest) if steps % n == 0), fewest)
    length = -(-steps // chunks)
    # A scan copies each chunk's reserve in and out, so a few chunks run without one.
    scanned = steps - steps % length if chunks > _UNROLLED_CHUNKS else 0
    ys = []
    if scanned:
        parts = x[:, :scanned].reshape(directions, scanned // length, length, batch, features)
        state, y = lax.scan(run, state, parts.swapaxes(0, 1))
        ys.append(lax.collapse(y.swapaxes(0, 1), 1, 3))
    for start in range(scanned, steps, length):
        state, y = run(state, x[:, start : start + length])
        ys.append(y)
    return jnp.concatenate(ys, 1), state


def _widest_row(features: int, hidden: int) -> int:
    return max(features, 7 * hidden)


@dataclasses.dataclass(frozen=True)
class _Routine(reserve.Routine):
    """Its operands are `x`, the state and the weights."""

    cell: Cell
    is_projected: bool

    needs_its_reserve = True

    def __str__(self) -> str:
        return self.cell.kind  # Keeps printed jaxprs short.

    @property
    def state_names(self) -> list[str]:
        return ["h", "c"] if self.cell.kind == "lstm" else ["h"]

    @property
    def result_axes(self) -> list[int]:
        return [1, *(0 for _ in self.state_names)]

    @property
    def operand_axes(self) -> list[int | None]:
        return [*self.result_axes, *[None] * (4 + self.is_projected)]

    def reference(self, *operands: Array) -> list[Array]:
        y, last = scan(self.cell, *self._unpack(operands))
        return [y, *last]

    def reference_reserve(self, operands: Arrays, results: Arrays) -> Array:
        return jnp.zeros_like(results[0], jnp.uint8, shape=(self._reserve_bytes(operands),))

    def _reserve_bytes(self, operands: Arrays) -> int:
        x, state, _ = self._unpack(operands)
        per_step = {"lstm": 5, "gru": 6}.get(self.cell.kind, 1) * state[-1].size
        per_step += sum(s.size for s in state) * self.is_projected
        return custom_call.aligned(len(x) * per_step * x.dtype.itemsize + 512)

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        x, state, _ = self._unpack(operands)
        results = {"y": ShapeDtypeStruct((*x.shape[:2], state[0].shape[1]), x.dtype)}
        results |= {
            f"last_{name}": type_of(s) for name, s in zip(self.state_names, state, strict=True)
        }
        if training:
            results["reserve"] = ShapeDtypeStruct((self._reserve_bytes(operands),), jnp.uint8)
        inputs = self._inputs(operands)
        passes = {"training" if training else "inference": [*inputs, *results]}
        return list(self._call(operands, passes, inputs, results).values())

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> list[Array]:
        operands, results, reserve, wanted, _ = saved
        weights, data = self._unpack(operands)[2], ["x", *self.state_names]
        seeds = ["d_y", *(f"d_last_{name}" for name in self.state_names)]
        inputs = self._inputs(operands) | dict(zip(seeds, cotangents, strict=True))
        inputs |= {"y": results[0], "reserve": reserve}
        # Both passes write to the reserve. As a result of the call, it is XLA's to copy if need be.
        outputs = {"reserve": type_of(reserve)} | {
            f"d_{name}": type_of(inputs[name]) for name in data
        }
        passes = {"data_gradient": list(inputs | outputs)}
        if max(wanted) >= len(data):
            outputs["d_weights"] = type_of(inputs["weights"])
            passes["weight_gradient"] = ["x", "h", "y", "reserve", "d_weights"]
        found = self._call(operands, passes, inputs, outputs)
        gradients = [found[f"d_{name}"] for name in data]
        if "d_weights" in found:
            gradients += _unpack_weights(found["d_weights"], weights)
        return gradients

    def _unpack(self, operands: Arrays) -> tuple[Array, State, Weights]:
        end = 1 + len(self.state_names)
        return operands[0], tuple(operands[1:end]), tuple(operands[end:])

    def _inputs(self, operands: Arrays) -> dict[str, Array]:
        x, state, weights = self._unpack(operands)
        packed = jnp.concatenate([weights[index].ravel() for index in _packing_order(weights)])
        return {"x": x, **dict(zip(self.state_names, state, strict=True)), "weights": packed}

    def _call(
        self,
        operands: Arrays,
        passes: dict[str, list[str]],
        inputs: dict[str, Array],
        outputs: dict[str, ShapeDtypeStruct],
    ) -> dict[str, Array]:
        """Runs each pass on the tensors that it names. A name in both dicts is updated in place."""
        x, state, weights = self._unpack(operands)
        (steps, batch, features), output, hidden = x.shape, state[0].shape[1], state[-1].shape[1]
        self._check_limits(x, hidden, output)
        persistent = _is_persistent(self.cell, batch, hidden, output, x.dtype)
        parameters = dict(
            cell=self.cell.kind,
            sizes=dict(steps=steps, batch=batch, input=features, hidden=hidden, output=output),
            clip=self.cell.clip,
            tf32=self.cell.precision != lax.Precision.HIGHEST,
            persistent=persistent,
        )
        tensors: list[tuple[str, Any]] = [*inputs.items(), *outputs.items()]
        views = {
            name: View.packed(index, [tensor.size]) for index, (name, tensor) in enumerate(tensors)
        }

        # The sizes that cuDNN 9.19 asks for, in elements for each row. The handler checks them.
        row = max(
            self.cell.gates * min(steps, 256) * hidden, steps * (max(features, hidden) + hidden)
        )
        row += steps * hidden * self.is_projected
        if persistent:
            row = max(row, steps * max(4 * (self.cell.gates + 1) * hidden, features + 15 * hidden))
        elements = batch * (row + 8 * hidden) + sum(w.size for w in weights)

        found = custom_call.run_many(
            [
                Step(
                    "rnn",
                    [views[role] for role in roles],
                    {"pass": name, "roles": roles, **parameters},
                )
                for name, roles in passes.items()
            ],
            list(inputs.values()),
            list(outputs.values()),
            workspace_bytes=custom_call.aligned(_BLAS_WORKSPACE + elements * x.dtype.itemsize),
            aliases=tuple(
                (list(inputs).index(name), j) for j, name in enumerate(outputs) if name in inputs
            ),
        )
        return dict(zip(outputs, found, strict=True))

    def _check_limits(self, x: Array, hidden: int, output: int) -> None:
        steps, batch, features = x.shape
        if self.is_projected and output >= hidden:
            raise UnsupportedError(
                f"cuDNN projects only to a smaller size, not {hidden} to {output}"
            )
        if x.dtype == FLOAT64 and self.cell.clip not in (
            None,
            float(np.float32(self.cell.clip or 0)),
        ):
            raise UnsupportedError(f"cuDNN would round cell_clip={self.cell.clip} to float32")
        row = _widest_row(features, hidden)
        if (
            max(steps * batch, features + hidden) * row > MAX_ELEMENTS
            or batch > 2**24
            or row > 2**20
        ):
            raise UnsupportedError("cuDNN takes under 2^31 elements at once")


def _packing_order(weights: Weights) -> list[int]:
    """cuDNN keeps the matrices first, and then the biases."""
    return sorted(range(len(weights)), key=lambda index: weights[index].ndim == 1)


def _unpack_weights(packed: Array, like: Weights) -> list[Array]:
    order = _packing_order(like)
    parts = dict(zip(order, lax.split(packed, [like[index].size for index in order]), strict=True))
    return [parts[index].reshape(w.shape) for index, w in enumerate(like)]

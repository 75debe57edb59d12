"""One recurrent layer on cuDNN.

cuDNN wants lengths on the host, which would cost a synchronisation and rule out its fastest
algorithm. So it runs every row at full length, and ragged rows are arranged around that.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import BatchAxes, Context, CustomVjp, Saved, UnsupportedError, patches
from jax_cudnn_ops.core.dtypes import FLOAT16, FLOAT32, FLOAT64
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.recurrent import reference
from jax_cudnn_ops.ops.recurrent.reference import Cell, State
from jax_cudnn_ops.ops.recurrent.weights import Network, RNNWeights
from jax_cudnn_ops.runtime import MAX_ELEMENTS, Step, View, custom_call, device

# Steps in one call. The persistent algorithm's workspace is four times its reserve.
_STEPS, _PERSISTENT_STEPS = 2048, 250
# The other's workspace holds the gates of every step.
_CHUNK_BYTES, _SHORTEST_CHUNK = 2**26, 64
_UNROLLED_CHUNKS = 8
_PERSISTENT_SIZE, _PERSISTENT_BATCH = 128, 512
_BLAS_WORKSPACE = 9 * 2**20


def unsupported(cell: Cell, network: Network, dtype: np.dtype, resets: Any, *_: int) -> str | None:
    if resets is not None:
        return "cuDNN cannot reset a state within a sequence"
    if network.layers[0][0].w_hr is not None and network.output >= network.hidden:
        return f"cuDNN projects only to a smaller size, not {network.hidden} to {network.output}"
    if dtype == FLOAT64 and cell.clip not in (None, float(np.float32(cell.clip or 0))):
        return f"cuDNN would round cell_clip={cell.clip} to float32"
    return patches.of_products()


def slower(
    cell: Cell, network: Network, dtype: np.dtype, resets: Any, steps: int, batch: int
) -> str | None:
    if dtype.itemsize == 2 and cell.memory:
        return f"cuDNN rounds {cell.memory} to 16 bits at every step, which loses small changes"
    if dtype == FLOAT32 and cell.gates > 1 and 128 < network.hidden <= 512:
        return "in float32 at this size an unrolled scan is faster"
    return sizes.too_few(steps, 6, "steps")


def layer(
    context: Context,
    x: Array,
    state: State,
    weights: Any,
    lengths: Any,
    _: None,
    *,
    cell: Cell,
    axes: BatchAxes,
) -> tuple[Array, State]:
    """`reference.layer`."""
    axes = BatchAxes((1, 0, None), (1, 0), axes.depth + 1)  # The directions are a group axis.
    chunk = jax.vmap(functools.partial(_chunk, context, cell=cell, axes=axes))

    def run(x: Array, state: State, weights: RNNWeights) -> tuple[Array, State]:
        if lengths is not None and cell.kind in ("lstm", "relu"):
            x, weights = _with_padding_input(cell, x, weights, lengths)
        y, last = _in_chunks(chunk, cell, x, state, weights)
        if lengths is None:
            return y, last
        h = jnp.take_along_axis(y, jnp.maximum(lengths - 1, 0)[None, None, :, None], 1, mode="clip")
        return y, last._replace(h=h[:, 0])

    start = jax.tree.map(lambda s: s.astype(x.dtype), state)
    y, last = reference.all_forward(run, x, start, weights, lengths)
    last = cell.typed(last, x.dtype)
    if lengths is not None:
        last = jax.tree.map(functools.partial(jnp.where, (lengths > 0)[None, :, None]), last, state)
    return y, last


def _is_persistent(cell: Cell, batch: int, hidden: int, output: int, dtype: np.dtype) -> bool:
    """Whether to ask for the algorithm that keeps the weights on chip.

    It has no bfloat16 kernel, and its gates are good to only five or six digits.
    """
    is_small = hidden <= _PERSISTENT_SIZE and batch <= _PERSISTENT_BATCH
    is_coarse = dtype == FLOAT16 or (dtype == FLOAT32 and cell.precision != lax.Precision.HIGHEST)
    return is_small and is_coarse and hidden == output and cell.clip is None


def _with_padding_input(cell: Cell, x: Array, weights: Any, lengths: Array) -> tuple[Array, Any]:
    """Adds an input that is 1 in padding, where it holds `c` still, or silences a relu."""
    w_ih, (directions, steps, batch, features) = weights.w_ih, x.shape
    is_padding = jnp.arange(steps, dtype=lengths.dtype)[:, None] >= lengths[None]
    flags = jnp.broadcast_to(is_padding[None, :, :, None], (directions, steps, batch, 1))
    signs = np.repeat([-1, 1, 0, 0] if cell.kind == "lstm" else [-1], w_ih.shape[1] // cell.gates)
    force = signs * 2.0 ** min(jnp.finfo(x.dtype).maxexp - 2, 60)
    column = jnp.broadcast_to(jnp.asarray(force, x.dtype)[None, :, None], (*w_ih.shape[:2], 1))

    def extend(array: Array, extra: Array) -> Array:
        spare = jnp.zeros((*extra.shape[:-1], -(features + 1) % 8), x.dtype)  # Keeps rows aligned.
        return jnp.concatenate([array, extra.astype(x.dtype), spare], -1)

    return extend(x, flags), weights._replace(w_ih=extend(w_ih, column))


def _in_chunks(
    chunk: Callable[..., Any], cell: Cell, x: Array, state: State, weights: RNNWeights
) -> tuple[Array, State]:
    """Bounds the workspace, and the CUDA graph, by running a long sequence in equal parts."""
    directions, steps, batch, features = x.shape
    hidden, output = weights.w_hh.shape[1] // cell.gates, state.h.shape[2]
    if _is_persistent(cell, batch, hidden, output, x.dtype):
        most = _PERSISTENT_STEPS
    else:
        step_bytes = max(1, cell.gates * batch * hidden * x.dtype.itemsize)
        most = min(_STEPS, max(_SHORTEST_CHUNK, _CHUNK_BYTES // step_bytes))
    most = min(most, max(1, MAX_ELEMENTS // max(1, batch * _widest_row(features, hidden))))

    def run(state: State, x: Array) -> tuple[State, Array]:
        y, last = chunk(x, state, weights)
        return last, y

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


def _forward(context: Context, *operands: Any, training: bool, cell: Cell) -> tuple[Any, Any]:
    """The residuals are cuDNN's reserve space, and in each row the batch size that it is for."""
    x, state, _ = operands
    y = ShapeDtypeStruct((*x.shape[:2], state.h.shape[1]), x.dtype)
    reserve = _reserve_type(cell, *operands) if training else None
    inputs = _inputs(*operands)
    outputs = _present(y=y, last_h=state.h, last_c=state.c, reserve=reserve)
    passes = {"training" if training else "inference": [*inputs, *outputs]}
    found = _call(operands, cell, passes, inputs, outputs)
    residuals = found.get("reserve"), jnp.full(x.shape[1], x.shape[1], jnp.int32)
    return (found["y"], State(found["last_h"], found.get("last_c"))), residuals


def _backward(context: Context, saved: Saved, cotangents: Any, *, cell: Cell) -> tuple[Any, ...]:
    """Backpropagation through time. Its second step sums the weights' gradients over all steps."""
    (x, state, weights), (dy, d_last) = saved.operands, cotangents
    inputs = _inputs(x, state, weights) | _present(d_y=dy, d_last_h=d_last.h, d_last_c=d_last.c)
    reserve = _own_reserve(context, saved, cell)
    inputs |= dict(y=saved.results[0], reserve=reserve)
    # Both steps write to the reserve. As a result of the call, it is XLA's to copy if need be.
    outputs = _present(reserve=reserve, d_x=x, d_h=state.h, d_c=state.c)
    passes = {"data_gradient": list(inputs | outputs)}
    if wants_weights := any(saved.wanted[2]):
        outputs["d_weights"] = inputs["weights"]
        passes["weight_gradient"] = ["x", "h", "y", "reserve", "d_weights"]
    found = _call(saved.operands, cell, passes, inputs, outputs)
    d_weights = dict.fromkeys(weights._fields)
    if wants_weights:
        packed = _packed(weights)
        parts = lax.split(found["d_weights"], [w.size for w in packed.values()])
        d_weights |= {
            name: d.reshape(packed[name].shape) for name, d in zip(packed, parts, strict=True)
        }
    return found["d_x"], State(found["d_h"], found.get("d_c")), weights._replace(**d_weights)


def _own_reserve(context: Context, saved: Saved, cell: Cell) -> Array:
    """Runs the forward pass again if another platform, or another division of the batch, ran it.

    Where both passes are in one program, XLA knows the answer and drops the conditional.
    """
    reserve, batch = saved.residuals
    if context.is_required and context.devices == 1 and not device.target().peers:
        return reserve  # It cannot have come from elsewhere.

    def again() -> Array:
        return _forward(context, *saved.operands, training=True, cell=cell)[1][0]

    return lax.cond(_first(batch) == len(batch), lambda: reserve, again)


@jax.custom_batching.custom_vmap
def _first(x: Array) -> Array:
    """Of all groups, which ran alike. With one predicate for each, both branches would run."""
    return x.ravel()[0]


_first.def_vmap(lambda size, is_mapped, x: (_first(x), False))


def _residuals(operands: Any, results: Any, *, cell: Cell) -> tuple[Array, Array]:
    """Only cuDNN knows the reserve's layout, so these are marked as for no batch."""
    zeros, shape = (
        functools.partial(jnp.zeros_like, results[0]),
        _reserve_type(cell, *operands).shape,
    )
    return zeros(jnp.uint8, shape=shape), zeros(jnp.int32, shape=shape[:1])


_chunk = CustomVjp("cudnn", "recurrent", reference.scan, _forward, _backward, _residuals)


def _reserve_type(cell: Cell, x: Array, state: State, weights: RNNWeights) -> ShapeDtypeStruct:
    hidden = len(weights.w_hh) // cell.gates
    row = {"lstm": 5, "gru": 6}.get(cell.kind, 1) * hidden
    row += 0 if weights.w_hr is None else hidden + state.h.shape[1]
    size = custom_call.aligned(len(x) * row * x.itemsize + 512)
    return ShapeDtypeStruct((x.shape[1], size), jnp.uint8)  # Any shard of the rows is enough.


def _present(**tensors: Any) -> dict[str, Any]:
    return {role: tensor for role, tensor in tensors.items() if tensor is not None}


def _packed(w: RNNWeights) -> dict[str, Array]:
    """cuDNN keeps the matrices first, and then the biases."""
    return _present(w_ih=w.w_ih, w_hh=w.w_hh, w_hr=w.w_hr, b_ih=w.b_ih, b_hh=w.b_hh)


def _inputs(x: Array, state: State, weights: RNNWeights) -> dict[str, Array]:
    packed = jnp.concatenate([w.ravel() for w in _packed(weights).values()])
    return _present(x=x, h=state.h, c=state.c, weights=packed)


def _call(
    operands: Any, cell: Cell, passes: dict[str, list[str]], inputs: Any, outputs: Any
) -> dict[str, Array]:
    """Runs each pass on the tensors that it names. A name in both dicts is updated in place."""
    x, state, weights = operands
    (steps, batch, features), output = x.shape, state.h.shape[1]
    hidden = len(weights.w_hh) // cell.gates
    widest = _widest_row(features, hidden)
    rows = max(steps * batch, features + hidden)
    if rows * widest > MAX_ELEMENTS or batch > 2**24 or widest > 2**20:
        raise UnsupportedError("cuDNN takes under 2^31 elements at once")
    persistent = _is_persistent(cell, batch, hidden, output, x.dtype)
    parameters = dict(
        cell=cell.kind,
        sizes=dict(steps=steps, batch=batch, input=features, hidden=hidden, output=output),
        clip=cell.clip,
        tf32=cell.precision != lax.Precision.HIGHEST,
        persistent=persistent,
    )
    tensors = [*inputs.items(), *outputs.items()]
    views = {name: View.packed(i, [tensor.size]) for i, (name, tensor) in enumerate(tensors)}

    # The sizes that cuDNN 9.19 asks for, in elements for each row.
    row = max(cell.gates * min(steps, 256) * hidden, steps * (max(features, hidden) + hidden))
    row += steps * hidden * (weights.w_hr is not None)
    if persistent:
        row = max(row, steps * max(4 * (cell.gates + 1) * hidden, features + 15 * hidden))
    elements = batch * (row + 8 * hidden) + inputs["weights"].size

    def step(name: str, roles: list[str]) -> Step:
        return Step("rnn", [views[r] for r in roles], {"pass": name, "roles": roles, **parameters})

    found = custom_call.run(
        [step(*each) for each in passes.items()],
        list(inputs.values()),
        list(outputs.values()),
        workspace_bytes=custom_call.aligned(_BLAS_WORKSPACE + elements * x.itemsize),
        is_estimate=True,
        aliases=tuple((list(inputs).index(n), j) for j, n in enumerate(outputs) if n in inputs),
    )
    return dict(zip(outputs, found, strict=True))

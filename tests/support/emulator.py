"""Runs the GPU backends on the CPU, by interpreting each custom call's program.

This tests everything around a routine, and our own kernels' logic. It says nothing of cuDNN or of
the hardware: `pytest --gpu` does.
"""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jax_cudnn_ops.core import primitive
from jax_cudnn_ops.ops.scan.graph import Equation
from jax_cudnn_ops.runtime import custom_call, library
from support import emulated_layers, emulated_sequences, simulator

# "emulate", or "compile" for real custom calls that XLA can partition but not run.
mode = jax.make_user_context(None)


def install():
    jax.devices()  # The CPU backend takes FFI types only once it has started.
    library.register("cpu")
    for op in primitive.OPS:
        mlir.register_lowering(op.lowered, functools.partial(_lower_op, op), "cpu")
    mlir.register_lowering(custom_call.custom_call_p, _lower_call, platform="cpu")
    if jax.__version_info__ < (0, 11):
        Equation.bind_plainly = functools.partialmethod(_widen_product, Equation.bind_plainly)


def _widen_product(equation, bind, *operands, **changes):
    """That XLA has no product of bfloat16 into float32 on a CPU."""
    if dtype := changes.get("preferred_element_type"):
        operands = [x.astype(dtype) for x in operands]
    return bind(equation, *operands, **changes)


def _lower_op(op, *args, **params):
    return (op.lower if mode.value else op.lower_reference)(*args, **params)


def _lower_call(ctx, *operands, **params):
    if mode.value == "compile":
        return custom_call.lower(ctx, *operands, **params)
    text, _ = custom_call.encode(
        params["steps"], [*ctx.avals_in, *ctx.avals_out], params["workspace"]
    )
    program = json.loads(text)
    return mlir.lower_fun(jax.vmap(functools.partial(_run, program)))(ctx, *operands)


def _run(program, *operands):
    results = [
        jnp.full(r["elements"], np.array(255 if "int" in r["dtype"] else np.nan).astype(r["dtype"]))
        for r in program["buffers"][len(operands) :]
    ]
    buffers, notes = [*operands, *results], {}
    for step in program["steps"]:
        plan = step["plan"]
        if plan["routine"] == "kernel":
            numbers = [binding["buffer"] for binding in step["bindings"]]
            found = simulator.launch([buffers[n] for n in numbers], **plan["parameters"])
            for number, value in zip(numbers, found, strict=True):
                buffers[number] = value
            continue
        places = list(map(_locate, plan["tensors"], step["bindings"]))
        for tensor in plan["tensors"]:
            is_broadcast = tensor["dims"] != plan["tensors"][-1]["dims"]
            is_attention = "attention" in str(plan["parameters"])
            assert all(tensor["strides"]) or not is_broadcast or is_attention, (
                "cuDNN would take it as packed"
            )
        tensors = [_widen(buffers[buffer][at]) for buffer, at in places]
        name, parameters = plan["routine"], plan["parameters"]
        is_convolved = "convolution" in str(parameters)
        if name in emulated_sequences.ROUTINES:
            written = emulated_sequences.ROUTINES[name](notes, *tensors, **parameters)
        elif name == "graph" or name in emulated_layers.ROUTINES:
            results = {"graph": _graph, **emulated_layers.ROUTINES}[name](*tensors, **parameters)
            written = dict(enumerate(results, -len(results)))
        else:
            written = {-1: _ROUTINES[name](tensors[-1].shape, *tensors[:-1], **parameters)}
        for index, value in written.items():
            buffer, at = places[index]
            assert buffer >= len(operands), "an operand is read-only"
            assert value.shape == at.shape
            stored = _store(value, buffers[buffer].dtype, is_convolved)
            buffers[buffer] = buffers[buffer].at[at].set(stored)
    return buffers[len(operands) : -1]  # The last is the workspace.


def _widen(x):
    return x.astype("float32") if x.dtype in ("bfloat16", "float16", "float8_e4m3fn") else x


def _store(x, dtype, is_convolved):
    """cuDNN rounds what it stores in eight bits. FP8 saturates only after a convolution."""
    if dtype == "int8" and x.dtype == "float32":
        return jnp.clip(jnp.round(jnp.nan_to_num(x)), -128, 127).astype(dtype)
    if dtype == "float8_e4m3fn":
        largest = 448 if is_convolved else np.inf
        return jax.pure_callback(
            lambda x: np.clip(np.asarray(x), -largest, largest).astype(dtype),
            jax.ShapeDtypeStruct(x.shape, dtype),
            x,
            vmap_method="expand_dims",
        )
    return x.astype(dtype)


def _locate(tensor, binding):
    grids = np.indices(tensor["dims"], sparse=True)
    return binding["buffer"], binding["offset"] + sum(map(np.multiply, grids, tensor["strides"]))


def _activation(name, coef):
    return {
        "relu": jax.nn.relu,
        "clipped_relu": lambda x: jnp.where(x >= coef, coef, jax.nn.relu(x)),
        "elu": lambda x: jax.nn.elu(x, coef),
        "sigmoid": jax.nn.sigmoid,
        "tanh": jnp.tanh,
        "silu": jax.nn.silu,
        "swish": jax.nn.silu,
        "softplus": jax.nn.softplus,
    }[name]


_POINTWISE = {
    "ABS": jnp.abs,
    "ADD": jnp.add,
    "ADD_SQUARE": lambda a, b: a + b * b,
    "BINARY_SELECT": lambda x, y, condition: jnp.where(condition, x, y),
    "CMP_GE": jnp.greater_equal,
    "CMP_GT": jnp.greater,
    "CMP_LT": jnp.less,
    "CMP_NEQ": jnp.not_equal,
    "DIV": jnp.divide,
    "ERF": jax.lax.erf,
    "EXP": jnp.exp,
    "IDENTITY": lambda x: x,
    "LOG": jnp.log,
    "MAX": jnp.fmax,
    "MIN": jnp.fmin,
    "MUL": jnp.multiply,
    "RECIPROCAL": jnp.reciprocal,
    "SQRT": jnp.sqrt,
    "SUB": jnp.subtract,
}


def _check_broadcast(shape, inputs):
    b, m, n = shape
    assert n <= 8 * 65_535, "past the launch grid"
    assert inputs[0].shape == shape, "cuDNN broadcasts only later inputs"
    assert all(x.shape in (shape, (b, 1, n), (b, m, 1), ()) for x in inputs), "untested broadcast"
    assert b == 1 or m * n == 1 or all(x.shape != (b, 1, 1) for x in inputs), "wrong on cuDNN"


def _pointwise(*inputs, mode, upper_clip=None, alpha=None, dtype=None, compute=None):
    if not compute:
        inputs = [x.astype("float32") if x.dtype in ("int8", "int32") else x for x in inputs]
    if mode in _POINTWISE:
        return _POINTWISE[mode](*inputs)
    name = "clipped_relu" if upper_clip is not None else mode[:-4].lower()
    function = _activation(name, alpha if upper_clip is None else upper_clip)
    return (
        function(*inputs) if mode.endswith("FWD") else jax.jvp(function, inputs[1:], inputs[:1])[1]
    )


def _graph(*tensors, nodes, outputs, masks=(), **plan_choice):
    shape, values = tensors[-1].shape, list(tensors[: -len(outputs)])
    is_matrices = tensors[0].ndim == 3
    assert shape[0] <= 65_535 or not is_matrices, "past the launch grid"
    image = jnp.moveaxis(tensors[0], 1, -1)  # A mask's bits go channels last.
    for index in (index for index in masks if index < len(values)):
        bits = jnp.unpackbits(values[index], bitorder="little")
        values[index] = jnp.moveaxis(bits.reshape(image.shape), -1, 1)
    for node in nodes:
        op, arguments = node.pop("op"), [values[index] for index in node.pop("inputs")]
        if op == "constant":
            values.append(jnp.float32(node["value"]))
        elif op == "matmul":
            values.append(jnp.matmul(*arguments))
        elif op == "pointwise":
            if is_matrices:
                _check_broadcast(shape, arguments)
            values.append(_pointwise(*arguments, **node))
        else:
            values += emulated_layers.NODES[op](shape, *arguments, **node)
    return [
        jnp.packbits(jnp.moveaxis(values[i], 1, -1), bitorder="little")
        if at in masks
        else values[i]
        for at, i in enumerate(outputs, len(tensors) - len(outputs))
    ]


def _legacy_activation(shape, *inputs, mode, coef, backward):
    function = _activation(mode, coef)
    return jax.jvp(function, inputs[2:], inputs[1:2])[1] if backward else function(*inputs)


def _op_tensor(shape, a, b, *, mode):
    assert a.shape == shape, "cuDNN broadcasts only b"
    binary = {"add": jnp.add, "mul": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum}
    return jnp.sqrt(a) if mode == "sqrt" else binary[mode](a, b)


def _reduce(shape, x, *, mode):
    assert x.shape != shape, "cuDNN needs an axis that shrinks"
    over = dict(axis=[i for i in range(x.ndim) if shape[i] == 1], keepdims=True)
    if mode in ("min", "max"):
        start = np.finfo(x.dtype).max * (1 if mode == "min" else -1)
        return getattr(jnp, mode)(x, initial=start, **over)
    if mode in ("sum", "prod"):
        return getattr(jnp, mode)(x, **over)
    if mode == "prod_nonzero":
        return jnp.prod(x, where=x != 0, **over)
    order = {"abs_max": jnp.inf, "norm1": 1, "norm2": 2}[mode]
    return jnp.linalg.vector_norm(x, ord=order, axis=tuple(over["axis"]), keepdims=True)


_ROUTINES = {
    "activation": _legacy_activation,
    "carry": lambda shape, x: x,
    "op_tensor": _op_tensor,
    "reduce": _reduce,
    "transform": lambda shape, x: x,
    "zero": jnp.zeros,
}

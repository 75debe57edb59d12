"""What a test row is, and the checks that tests share."""

import dataclasses
import functools
import json
import math
import os
import pathlib
import re
import subprocess
import sys
import textwrap
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_ops as jco

ROOT = pathlib.Path(__file__).parents[2]
# Relative to each element, plus as much of the typical element. TF32 would miss float32's.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
REFERENCE = pytest.param("xla", marks=pytest.mark.cpu)
on_gpu = partial(pytest.param, marks=pytest.mark.gpu)
skip_auto = pytest.mark.parametrize("implementation", [REFERENCE, "cudnn"], indirect=True)
with_native = pytest.mark.parametrize(
    "implementation", [REFERENCE, "cudnn", "native"], indirect=True
)
without_cudnn = pytest.mark.parametrize("implementation", [REFERENCE, "native"], indirect=True)
wide_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"], indirect=True)
on_both_backends = pytest.mark.parametrize("implementation", ["cudnn", "native"], indirect=True)


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    call: Callable
    expected: Callable  # In NumPy, on float64.
    shapes: tuple  # The first axis of the first is the batch.
    calls: tuple = (1, 1)  # Custom calls in float32: forward, and for the gradient alone.
    linear: bool = False
    positive: bool = False
    float64: bool = True  # Whether cuDNN has a routine.
    slack: int = 1  # Multiplies the tolerances, for an op that rounds many times over.
    second_order: bool = True  # False for a slow variant of a row that has it.
    transformed: bool = False  # Whether it goes through every transformation.
    native_calls: tuple | None = None  # As `calls`, if the op has a kernel of ours.
    backend: str = "cudnn"  # The implementation that `calls` counts.
    family: str = ""  # The module that lists it.

    def __str__(self):
        return self.name

    def inputs(self, dtype="float32", seed=0):
        """Distinct magnitudes that bfloat16 holds exactly, so that no tie or corner is hit."""
        rng = np.random.default_rng(seed)
        values = rng.permutation(
            np.outer(2.0 ** np.arange(-3, 2), 1 + np.arange(128) / 128).ravel()
        )
        if not self.positive:
            values *= rng.choice([-1, 1], values.size)
        sizes = [math.prod(shape) for shape in self.shapes]
        parts = np.split(values, np.cumsum(sizes))
        return [x.reshape(s).astype(dtype) for x, s in zip(parts, self.shapes, strict=False)]

    def value(self, *inputs):
        return np.asarray(self.expected(*map(wide, inputs)))

    def tangent(self, inputs, tangents):
        """The directional derivative, by central differences."""
        step = 1e-5
        ahead, behind = (
            self.value(*(wide(x) + h * wide(t) for x, t in zip(inputs, tangents, strict=True)))
            for h in (step, -step)
        )
        return (ahead - behind) / (2 * step)

    def gradients(self, inputs, cotangent):
        data = tuple(wide(x).tobytes() for x in inputs)
        jacobians = self._jacobians(data, jax.config.jax_enable_x64)  # That changes random masks.
        return [np.tensordot(j, wide(cotangent), np.ndim(cotangent)) for j in jacobians]

    @functools.cache  # noqa: B019 (rows live as long as the process)
    def _jacobians(self, data, x64):
        inputs = [np.frombuffer(x).reshape(s) for x, s in zip(data, self.shapes, strict=True)]
        direction = [np.zeros(x.shape) for x in inputs]
        jacobians = [np.zeros(x.shape + self.value(*inputs).shape) for x in inputs]
        for jacobian, tangent in zip(jacobians, direction, strict=True):
            for index in np.ndindex(tangent.shape):
                tangent[index] = 1
                jacobian[index] = self.tangent(inputs, direction)
                tangent[index] = 0
        return jacobians


def wide(x):
    return np.asarray(x).astype(np.float64)


def normal(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def assert_close(actual, expected, tolerance=None):
    """Compares arrays, or sequences of them, within the tolerance of the actual dtype."""
    if isinstance(actual, list | tuple):
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e, tolerance)
        return
    tolerance = tolerance or TOLERANCES.get(actual.dtype.name, 0)
    expected = wide(expected)
    finite = np.abs(expected[np.isfinite(expected)])
    typical = finite.mean() if finite.size else 0
    np.testing.assert_allclose(wide(actual), expected, tolerance, tolerance * typical, strict=True)


def value_and_pullback(f, inputs, cotangent):
    y, pullback = jax.vjp(f, *inputs)
    return y, pullback(jnp.asarray(cotangent, y.dtype))


def both_passes(f, inputs, dy):
    return jax.jit(partial(value_and_pullback, f))(inputs, dy)


def check_against_the_reference(f, inputs, tolerance=None, dtype="float32"):
    """`f` and its gradients on the ambient implementation, against the reference in `dtype`."""
    y = jax.eval_shape(f, *inputs)
    arguments = inputs, normal(y.shape, y.dtype, seed=7)
    actual = both_passes(f, *arguments)
    with (
        jco.options(implementation="xla"),
        jax.default_matmul_precision("highest"),
        jax.enable_x64(jax.config.jax_enable_x64 or dtype == "float64"),
    ):
        widened = jax.tree.map(lambda x: x.astype(dtype), arguments)
        expected = both_passes(f, *widened)
    assert_close(actual, expected, tolerance)


def attend(x):
    """For `x (batch, positions, 8)`, one call that `"auto"` runs on cuDNN in any program."""
    return jco.dot_product_attention(*[x[:, :, None].astype("float16")] * 3)[:, :, 0]


def replaced(f, *inputs):
    entries = jco.explain(jco.accelerate(f), *inputs)
    return [entry.op for entry in entries if entry.implementation != "xla"]


def check_accelerated(f, inputs, ops):
    """`accelerate(f)` has the results and gradients of `f`, with `ops` on custom calls."""
    assert replaced(f, *inputs) == ops
    assert len(targets(lower_for_cuda(jco.accelerate(f), *inputs))) == len(ops)
    dy = normal(jax.eval_shape(f, *inputs).shape, seed=7)
    assert_close(*(both_passes(g, inputs, dy) for g in (jco.accelerate(f), f)))


def steps(text):
    """The routines of our custom calls, and the nodes of their graphs but the pointwise ones."""
    names = re.findall(r"\\22(?:routine|op)\\22:\\22(\w+)", text)
    return [name for name in names if name not in ("graph", "constant", "pointwise", "carry")]


def programs(text):
    """The `program` attributes in StableHLO text."""
    attributes = re.findall(r'program = "(.*?)"', text)
    return [re.sub(r"\\(22|\\)", lambda m: {"22": '"'}.get(m[1], m[1]), a) for a in attributes]


def launches(text):
    """The parameters of each launch of our own kernels in StableHLO text."""
    plans = [step["plan"] for program in programs(text) for step in json.loads(program)["steps"]]
    return [plan["parameters"] for plan in plans if plan["routine"] == "kernel"]


def targets(text):
    """Our custom calls in StableHLO or HLO text."""
    return re.findall(r'(?:custom_call @|custom_call_target=")jax_cudnn_ops_(\w+)', text)


def lower_for_cuda(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def training_step(f, *inputs):
    """The text of `f` and its gradients, lowered for a GPU."""
    return lower_for_cuda(partial(value_and_pullback, f), inputs, jax.eval_shape(f, *inputs))


def lowered_on(f, *args):
    return {target.split("_")[0] for target in targets(lower_for_cuda(f, *args))} or {"xla"}


def kernels(f, *inputs):
    """The names of our own kernels that `f` launches on a GPU."""
    return [launch["name"] for launch in launches(lower_for_cuda(f, *inputs))]


def run_python(code, directory, **environment):
    """Runs `code` in a fresh process, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_script(module, arguments, directory, **environment):
    """`python -m module`, but with the installed package ahead of the checkout's."""
    code = f"""
        import runpy, sys
        sys.path.append({str(ROOT)!r})
        sys.argv[1:] = {list(arguments)!r}
        runpy.run_module({module!r}, run_name="__main__")
    """
    return run_python(code, directory, **environment)

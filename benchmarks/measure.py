"""Checks and times one case on each contender."""

import dataclasses
import functools
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from benchmarks.cases import Case, torch

REPEATS = 5
SECONDS_PER_REPEAT = 0.01
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 1e-2}


@dataclasses.dataclass(frozen=True)
class Measurement:
    time_us: float
    first_call_s: float
    peak_bytes: int | None
    workspace_bytes: int = 0
    custom_calls: int = 0


def time_us(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """Wall-clock time per call, with calls queued back to back: the median of five repeats."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    calls = max(3, round(SECONDS_PER_REPEAT / seconds(3)))
    return 1e6 * statistics.median(seconds(calls) for _ in range(REPEATS))


@functools.cache
def copy_bytes_per_second() -> float:
    x = jnp.ones(2**28 if jax.default_backend() == "gpu" else 2**22, jnp.float32)
    return (
        2
        * x.nbytes
        / time_us(functools.partial(jax.jit(jnp.negative), x), jax.block_until_ready)
        * 1e6
    )


@jax.jit
def relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = (x.astype(jnp.promote_types(x.dtype, "float32")) for x in (actual, expected))
    return jnp.linalg.vector_norm(actual - expected) / jnp.linalg.vector_norm(expected)


def check(case: Case, contender: str, actual: Any, expected: Any) -> None:
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        error = float(relative_error(a, e)) if a.shape == e.shape else np.inf
        if not error <= TOLERANCES[case.dtype]:
            raise AssertionError(f"{case.name}: {contender} differs from XLA by {error:.1e}")


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def draw(seed: int, shape: tuple[int, ...], dtype: str, positive: bool) -> jax.Array:
    x = jax.random.uniform(jax.random.key(seed), shape, minval=0 if positive else -2, maxval=3)
    return x.astype(dtype)


def measure_jax(
    f: Callable[..., Any], inputs: list[jax.Array], verify: Callable[[Any], None]
) -> Measurement:
    jitted = jax.jit(f)
    start = time.perf_counter()
    result = jax.block_until_ready(jitted(*inputs))
    first_call = time.perf_counter() - start
    verify(result)
    del result

    compiled = jitted.lower(*inputs).compile()
    memory = compiled.memory_analysis()
    calls = [line for line in compiled.as_text().splitlines() if 'target="jax_cudnn_ops' in line]
    workspaces = [re.search(r"u8\[(\d+),(\d+)\]", line).groups() for line in calls]
    return Measurement(
        time_us(lambda: jitted(*inputs), jax.block_until_ready),
        first_call,
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes,
        max((int(groups) * int(size) for groups, size in workspaces), default=0),
        len(calls),
    )


def measure_torch(
    f: Callable[..., Any], inputs: list[jax.Array], verify: Callable[[Any], None]
) -> Measurement:
    tensors = [torch.from_dlpack(x) for x in inputs]
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = f(*tensors)
    torch.cuda.synchronize()
    first_call = time.perf_counter() - start
    peak = sum(x.nbytes for x in inputs) + torch.cuda.max_memory_allocated()
    verify(jnp.from_dlpack(result))
    del result
    timing = time_us(lambda: f(*tensors), lambda _: torch.cuda.synchronize())
    torch.cuda.empty_cache()
    return Measurement(timing, first_call, peak)


def measure(case: Case) -> dict[str, Any]:
    """Returns the case's floor, and a `Measurement` for each contender that can run it."""
    on_gpu = jax.default_backend() == "gpu"
    with jax.enable_x64(case.dtype == "float64"):
        inputs = [draw(i, shape, case.dtype, case.positive) for i, shape in enumerate(case.shapes)]
        outputs: list[Any] = []
        results = {"xla": measure_jax(case.xla, inputs, outputs.append)}
        output_bytes = sum(y.nbytes for y in jax.tree.leaves(outputs.pop()))
        wide = jnp.promote_types(case.dtype, "float32")  # JAX's own gradients may add in bfloat16.
        expected = jax.jit(case.xla)(*(x.astype(wide) for x in inputs))

        def verify(contender: str) -> Callable[[Any], None]:
            return lambda actual: check(case, contender, actual, expected)

        for implementation in ("cudnn", "auto") if on_gpu else ("auto",):
            with jco.options(implementation=implementation):
                results[implementation] = measure_jax(case.ours, inputs, verify(implementation))
        if on_gpu and case.torch and torch and torch.cuda.is_available():
            results["torch"] = measure_torch(case.torch, inputs, verify("torch"))

    input_bytes = sum(x.nbytes for x in inputs)
    moved = case.read * input_bytes + output_bytes
    return {
        "name": case.name,
        "shapes": case.shapes,
        "input_bytes": input_bytes,
        "floor_us": 1e6 * moved / copy_bytes_per_second(),
        **{name: dataclasses.asdict(result) for name, result in results.items()},
    }

"""Compiles, checks and times the contenders of one case."""

import dataclasses
import functools
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco

try:
    import torch
except ImportError:
    torch = None
else:
    torch.backends.cudnn.benchmark = True

Function = Callable[..., Any]

REPEATS = 5
SECONDS_PER_REPEAT = 0.02
ROUNDING_MARGIN = 1.5  # Times the baseline's own error, where a case has an exact form.
LOOSEST_TOLERANCE = 0.5  # Zeros are off by 1, and must never pass.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class Case:
    """One computation on the inputs that `draw()` makes, written once for each contender."""

    name: str
    draw: Function
    ours: Function
    peers: Mapping[str, Function]  # In JAX. The first is the baseline, and gives the right values.
    torch: Function | None = None  # Takes the inputs as tensors, and returns the call to time.
    tolerance: float = 1e-5
    read: float | None = None  # For a floor: the part of the inputs that must be read.
    variants: Mapping[str, Function] = dataclasses.field(default_factory=dict)  # Checked on "xla".
    widens: bool = True  # Whether what checks a 16-bit case runs in float32.
    exact: Function | None = None  # Checks in place of a baseline that rounding takes far from it.
    compared: Function = jax.tree.leaves  # Picks the results to check.
    implementations: Sequence[str] = ("auto", "cudnn")
    seconds: float = SECONDS_PER_REPEAT

    def x64(self) -> Any:
        return jax.enable_x64(self.name.endswith("float64"))


@dataclasses.dataclass(frozen=True)
class Program:
    executable: Any
    source: str
    compile_s: float


def scaled(batch: int, scale: float) -> int:
    return max(1, round(scale * batch))


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: str = "float32") -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def step(f: Function) -> Function:
    """Forward and backward, given a cotangent and the inputs."""

    def both(dy: jax.Array, *inputs: jax.Array) -> Any:
        y, backward = jax.vjp(f, *inputs)
        return y, backward(dy)

    return both


def lower(
    case: Case, types: Any, name: str, f: Function, implementation: str
) -> Callable[[], Program]:
    """Lowering times cuDNN's plans, and compiling XLA's, so the two must not overlap."""
    start = time.perf_counter()
    with case.x64(), jco.options(implementation=implementation):
        lowered = jax.jit(f).lower(*types)
    lower_s = time.perf_counter() - start

    def compile_program() -> Program:
        start = time.perf_counter()
        is_check = name.startswith("expected") and jax.default_backend() == "gpu"
        executable = lowered.compile(UNTUNED if is_check else None)
        return Program(executable, lowered.as_text(), lower_s + time.perf_counter() - start)

    return compile_program


def compilations(case: Case) -> dict[str, Callable[[], Program]]:
    """Lowers each contender, and under `expected <name>` what checks it, if not the baseline."""

    def widened(f: Function) -> Function:
        """A peer may add in 16 bits."""
        return lambda *inputs: f(
            *jax.tree.map(lambda x: x.astype("f") if x.dtype.itemsize == 2 else x, inputs)
        )

    with case.x64():
        types = jax.eval_shape(case.draw)
    ours = case.implementations if jax.default_backend() == "gpu" else ("auto",)
    jobs = {name: (case.ours, name) for name in ours}
    jobs |= {name: (f, "auto") for name, f in {**case.variants, **case.peers}.items()}
    jobs |= {f"expected {name}": (widened(f), "xla") for name, f in case.variants.items()}
    if case.exact:
        jobs["expected"] = case.exact, "auto"
    elif case.widens and case.name.endswith("float16"):
        jobs["expected"] = widened(next(iter(case.peers.values()))), "auto"
    return {name: lower(case, types, name, *job) for name, job in jobs.items()}


def rehearse(case: Case) -> None:
    """Compiles what draws the inputs and compares the results, which takes longer than timing."""
    with case.x64():
        for y in jax.tree.leaves(jax.eval_shape(next(iter(case.peers.values())), *case.draw())):
            relative_error(*[jnp.zeros(y.shape, y.dtype)] * 2)


def measure(case: Case, programs: Mapping[str, Program]) -> dict[str, Any]:
    """Returns the case's sizes, and each contender's figures."""
    with case.x64():
        inputs = jax.block_until_ready(case.draw())
        expected = {
            name: p.executable(*inputs) for name, p in programs.items() if "expected" in name
        }
        baseline, tolerance = programs[next(iter(case.peers))].executable, case.tolerance
        if "expected" not in expected:
            expected["expected"] = baseline(*inputs)
        if case.exact:
            rounding = errors(case, baseline(*inputs), expected["expected"])
            tolerance = np.clip(ROUNDING_MARGIN * rounding, tolerance, LOOSEST_TOLERANCE)
        figures, calls, first_with_source = {}, {}, {}
        for name, program in programs.items():
            if name in expected:
                continue
            call = functools.partial(program.executable, *inputs)
            start = time.perf_counter()
            result = jax.block_until_ready(call())
            first_call_s = program.compile_s + time.perf_counter() - start
            right = expected.get(f"expected {name}", expected["expected"])
            sets_tolerance = case.exact and program.executable is baseline
            error = check(
                name, errors(case, result, right), np.inf if sets_tolerance else tolerance
            )
            figures[name] = dict(
                first_call_s=first_call_s, error=error, **describe(program.executable)
            )
            if first_with_source.setdefault(program.source, name) == name:
                calls[name] = call, jax.block_until_ready
        output_bytes = total_bytes(result)
        if case.torch and torch and torch.cuda.is_available() and jax.default_backend() == "gpu":
            call, figures["torch"] = prepare_torch(case, inputs, expected["expected"])
            calls["torch"] = call, lambda _: torch.cuda.synchronize()
        del result, expected
        times = race(calls, case.seconds)

    for name, entry in figures.items():
        entry["time_us"] = times[
            first_with_source[programs[name].source] if name in programs else name
        ]
    summary = dict(
        name=case.name,
        baseline=next(iter(case.peers)),
        input_bytes=total_bytes(inputs),
        contenders=figures,
    )
    if case.read is not None:
        moved = case.read * total_bytes(inputs) + output_bytes
        summary["floor_us"] = 1e6 * moved / copy_bytes_per_second()
    return summary


def prepare_torch(case: Case, inputs: Any, expected: Any) -> tuple[Function, dict[str, Any]]:
    torch.cuda.empty_cache()
    call = case.torch(*jax.tree.map(torch.from_dlpack, inputs))
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = jax.tree.leaves(call())
    torch.cuda.synchronize()
    figures = {
        "first_call_s": time.perf_counter() - start,
        "peak_bytes": total_bytes(inputs) + torch.cuda.max_memory_allocated(),
    }
    arrays = [jnp.from_dlpack(tensor.detach().contiguous()) for tensor in result]
    torch.cuda.synchronize()
    check("torch", errors(case, arrays, jax.tree.leaves(expected)[: len(arrays)]), case.tolerance)
    return call, figures


def describe(executable: Any) -> dict[str, Any]:
    memory = executable.memory_analysis()
    calls = [line for line in executable.as_text().splitlines() if 'target="jax_cudnn_ops' in line]
    workspaces = [
        re.findall(r"u8\[(\d+),(\d+)\]", line.split("custom-call(")[0])[-1] for line in calls
    ]
    return {
        "peak_bytes": memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        + memory.temp_size_in_bytes,
        "workspace_bytes": max((int(groups) * int(size) for groups, size in workspaces), default=0),
        "custom_calls": len(calls),
        "runs_on": sorted(
            {re.search(r'target="jax_cudnn_ops_([a-z]+)', line)[1] for line in calls}
        ),
    }


def race(
    contenders: Mapping[str, tuple[Function, Function]], repeat_s: float = SECONDS_PER_REPEAT
) -> dict[str, float]:
    """Microseconds per call, queued back to back. Turns make drift hit all alike."""

    def seconds(name: str, calls: int) -> float:
        call, wait = contenders[name]
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    def warm_up(name: str) -> int:
        calls = 4
        for _ in range(2):
            calls = max(2, round(repeat_s / seconds(name, calls)))
        return calls

    counts = {name: warm_up(name) for name in contenders}
    rounds = [{name: seconds(name, counts[name]) for name in contenders} for _ in range(REPEATS)]
    return {name: 1e6 * statistics.median(times[name] for times in rounds) for name in contenders}


@functools.cache
def copy_bytes_per_second() -> float:
    x = jnp.ones(2**28 if jax.default_backend() == "gpu" else 2**22, jnp.float32)
    copy = functools.partial(jax.jit(jnp.negative), x)
    return 2e6 * x.nbytes / race({"copy": (copy, jax.block_until_ready)})["copy"]


def total_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


@jax.jit
def relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = (x.astype(jnp.promote_types(x.dtype, "float32")) for x in (actual, expected))
    distance = jnp.linalg.vector_norm(actual - expected)
    return jnp.where(distance == 0, 0, distance / jnp.linalg.vector_norm(expected))


def errors(case: Case, actual: Any, expected: Any) -> np.ndarray:
    pairs = zip(case.compared(actual), case.compared(expected), strict=True)
    return np.array([relative_error(a, e) if a.shape == e.shape else np.inf for a, e in pairs])


def check(contender: str, found: np.ndarray, tolerance: Any) -> float:
    """Returns the largest error of any array. Each may have a tolerance of its own."""
    if (is_off := ~(found <= tolerance)).any():
        raise AssertionError(f"{contender} is off by {found[is_off].max():.1e}")
    return float(found.max())

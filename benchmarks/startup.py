"""Seconds to the first step of each contender, in new processes, with a cold and a warm cache."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax

from benchmarks import cases
from benchmarks.measure import Case, Function


def first_step(case: Case, contender: str) -> dict[str, float]:
    """The clock starts when the inputs are on the device."""
    seconds = {}

    def timed(stage: str, f: Function) -> Any:
        start = time.perf_counter()
        result = f()
        seconds[stage] = time.perf_counter() - start
        return result

    with case.x64():
        inputs = jax.block_until_ready(case.draw())
        step = jax.jit({"auto": case.ours, **case.peers}[contender])
        lowered = timed("lower", timed("trace", lambda: step.trace(*inputs)).lower)
        executable = timed("compile", lowered.compile)
        timed("run", lambda: jax.block_until_ready(executable(*inputs)))
    return seconds | {"total": sum(seconds.values())}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["resnet-50/train"], help="of cases")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every batch size")
    parser.add_argument("--only", help="time this contender, in this process")
    args = parser.parse_args()
    try:
        chosen = cases.select(args.patterns, args.scale)
    except ValueError as error:
        parser.error(str(error))
    for case in chosen:
        if args.only:
            print(json.dumps(first_step(case, args.only)))
            continue
        for contender in (next(iter(case.peers)), "auto"):
            options = [case.name, f"--only={contender}", f"--scale={args.scale}"]
            command = [sys.executable, "-m", __spec__.name, *options]
            with tempfile.TemporaryDirectory() as folder:
                # CUDA keeps a cache of its own, which NVRTC uses too.
                caches = dict(
                    JAX_COMPILATION_CACHE_DIR=f"{folder}/jax", CUDA_CACHE_PATH=f"{folder}/cuda"
                )
                for cache in ("cold", "warm"):
                    figures = json.loads(subprocess.check_output(command, env=os.environ | caches))
                    stages = (f"{stage}={seconds:.2f}" for stage, seconds in figures.items())
                    print(case.name, contender, cache, *stages, flush=True)


if __name__ == "__main__":
    main()

"""Seconds to ResNet-50's first training step, in new processes, with a cold and a warm cache."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax

from benchmarks.cases import resnet
from benchmarks.measure import describe, race

NETWORKS = {"flax": resnet.FlaxResNet, "ours": resnet.ResNet}


def first_step(network: str, batch: int) -> dict[str, float]:
    """The clock starts when the weights and the images are on the device."""
    inputs, seconds = jax.block_until_ready(resnet.draw(batch)), {}

    def timed(stage: str, f: Any) -> Any:
        start = time.perf_counter()
        result = f()
        seconds[stage] = time.perf_counter() - start
        return result

    step = jax.jit(resnet.training_step(NETWORKS[network]))
    lowered = timed("lower", timed("trace", lambda: step.trace(*inputs)).lower)
    executable = timed("compile", lowered.compile)
    timed("run", lambda: jax.block_until_ready(executable(*inputs)))
    call = functools.partial(executable, *inputs)
    return seconds | {
        "total": sum(seconds.values()),
        "step_ms": race({"step": (call, jax.block_until_ready)}, 0.3)["step"] / 1e3,
        "peak_mb": describe(executable)["peak_bytes"] / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--only", choices=NETWORKS, help="time this network, in this process")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(first_step(args.only, args.batch)))
        return
    for network in NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            # CUDA keeps a cache of its own, which NVRTC uses too.
            caches = dict(
                JAX_COMPILATION_CACHE_DIR=f"{folder}/jax", CUDA_CACHE_PATH=f"{folder}/cuda"
            )
            command = [sys.executable, "-m", __spec__.name, f"--only={network}", *sys.argv[1:]]
            for cache in ("cold", "warm"):
                figures = json.loads(subprocess.check_output(command, env=os.environ | caches))
                print(network, cache, *(f"{k}={v:.2f}" for k, v in figures.items()), flush=True)


if __name__ == "__main__":
    main()

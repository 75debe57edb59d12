"""Mixed calls from eight threads on many shapes: right answers, and memory that stops growing.

Each round compiles the next shapes, calls them, and drops them. Prints one line of JSON for each.
"""

import argparse
import ctypes
import gc
import json
import os
import pathlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # So that growth shows.

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from benchmarks.measure import UNTUNED, Function, relative_error
from jax_cudnn_ops.runtime import device, library

THREADS, TOLERANCE = 8, 1e-3
BATCHES, LENGTHS = range(2, 43), range(4, 57)  # Of coprime sizes, so that pairs seldom repeat.


def ctc(x):
    labels = jnp.tile(jnp.array([1, 5]), (len(x), 1))
    return jco.ctc_loss(x, jnp.zeros(x.shape[:2]), labels, 0 * labels)


def quantized(groups: int, x):
    kernel = (np.arange(96).reshape(3, 8 // groups, -1) * 37 % 255 - 127).astype("int8")
    narrow = jco.quantize(x, 1 / 32, implementation="xla")
    return jco.quantized_conv(narrow, kernel, 1e-3, groups=groups)


def recurrent(cell: Function, gates: int, x):
    matrix = np.sin(np.arange(gates * 64, dtype="f")).reshape(-1, 8) / 4
    return cell(x, [jco.RNNWeights(matrix, matrix)], precision="highest")[0]


# Each takes `(batch, length, 8)`. Neither implementation can fall back.
OPS = [
    ("cudnn", lambda x: jco.band_bias(x, np.arange(8, dtype="f") / 8, activation="relu")),
    ("cudnn", lambda x: jco.conv(x, np.cos(np.arange(96.0)).reshape(3, 8, 4), precision="highest")),
    ("cudnn", jco.softmax),
    ("cudnn", partial(jco.local_response_norm, size=3, alpha=1.0)),
    ("cudnn", partial(jco.avg_pool, window_shape=(2,))),
    ("cudnn", ctc),
    ("cudnn", partial(quantized, 1)),
    ("cudnn", partial(recurrent, jco.lstm, 4)),
    ("native", partial(recurrent, jco.gru, 3)),
    ("native", partial(quantized, 2)),
    ("native", partial(jco.max_pool, window_shape=(3,))),
    ("native", lambda x: jco.batch_norm(x)[0]),
]


def prepare(number: int, on_xla: bool) -> tuple[Function, list]:
    """For the shape of that number: a call that checks itself, and two sets of its arguments."""
    (implementation, f), *sizes = (each[number % len(each)] for each in (OPS, BATCHES, LENGTHS))
    inputs = np.random.default_rng(number).standard_normal((2, *sizes, 8), "f")
    with jco.options(implementation="xla"), jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(jax.jit(jax.vmap(f))(inputs))

    def check(worst, x, expected):
        return jnp.maximum(worst, relative_error(f(x), expected))

    pairs = jax.device_put(list(zip(inputs, expected, strict=True)))
    with jco.options(implementation="xla" if on_xla else implementation):
        return jax.jit(check).lower(np.float32(0), *pairs[0]).compile(UNTUNED), pairs


def call_at_random(prepared: list, calls: int, seed: int) -> float:
    worst, rng = np.float32(0), np.random.default_rng(seed)
    for index, which in rng.integers([len(prepared), 2], size=(calls, 2)):
        check, pairs = prepared[index]
        worst = check(worst, *pairs[which])
    return float(worst)


def host_megabytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed memory counts.
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6)


def gpu_megabytes() -> int | None:
    """Of this process, as the driver counts them. In some containers it cannot tell."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    used = dict(line.split(", ") for line in lines).get(str(os.getpid()), "")
    return round(int(used) * 2**20 / 1e6) if used.isdigit() else None


def run_round(numbers: range, args: argparse.Namespace, pool: ThreadPoolExecutor) -> dict:
    start = time.perf_counter()
    prepared = list(pool.map(lambda number: prepare(number % args.distinct, args.xla), numbers))
    work = partial(call_at_random, prepared, -(-args.calls // THREADS))
    error = np.max(list(pool.map(work, range(numbers.start, numbers.start + THREADS))))
    plans = library.module().plans_alive()
    del prepared, work
    jax.clear_caches()
    gc.collect()
    return dict(
        compiled=numbers.stop,
        error=float(error),
        plans=plans,
        plans_left=library.module().plans_alive(),
        host_mb=host_megabytes(),
        gpu_mb=gpu_megabytes(),
        xla_pool_mb=round(jax.devices()[0].memory_stats().get("pool_bytes", 0) / 1e6),
        seconds=round(time.perf_counter() - start, 1),
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--shapes", type=int, default=20, help="in each round")
    parser.add_argument("--calls", type=int, default=10_000, help="in each round")
    parser.add_argument("--distinct", type=int, default=200, help="shapes before they repeat")
    parser.add_argument("--xla", action="store_true", help="run the references, to compare")
    args = parser.parse_args()
    if min(args.rounds, args.shapes, args.calls, args.distinct) < 1:
        parser.error("--rounds, --shapes, --calls and --distinct must be positive")
    if not device.target().is_attached:
        parser.error("JAX has no NVIDIA GPU")
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, args.rounds * args.shapes, args.shapes):
            figures = run_round(range(first, first + args.shapes), args, pool)
            print(json.dumps(figures), flush=True)
            if not figures["error"] <= TOLERANCE:
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Times the ops beside their peers and the memory floor. Prints tables and writes JSON."""

import argparse
import json
import os
import pathlib
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.

import jax

from benchmarks.cases import select
from benchmarks.measure import compilations, copy_bytes_per_second, measure, rehearse, torch
from benchmarks.results import gain


def cells(result: dict[str, Any]) -> dict[str, str]:
    contenders, baseline = result["contenders"], result["baseline"]
    ours = [name for name in ("cudnn", "auto") if name in contenders]
    times = {name: figures["time_us"] for name, figures in contenders.items()}
    if "floor_us" in result:
        times["floor"] = result["floor_us"]
    return {
        "case": result["name"].ljust(34),
        **{name: f"{time:.0f}" for name, time in times.items()},
        **{f"{name}/{baseline}": f"{times[name] / times[baseline]:.2f}" for name in ours},
        "auto runs": "+".join(contenders["auto"]["runs_on"]) or "xla",
        "auto first s": f"{contenders['auto']['first_call_s']:.1f}",
        **{
            f"{name} MB": f"{contenders[name]['peak_bytes'] / 1e6:.0f}"
            for name in ("auto", baseline)
        },
    }


def print_row(row: dict[str, str], *, with_header: bool) -> None:
    widths = [max(6, len(name), len(value)) for name, value in row.items()]
    for line in ([row, ["---:"] * len(row)] if with_header else []) + [row.values()]:
        print("\n" * (line is row) + f"| {' | '.join(map(str.rjust, line, widths))} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="an op, or a glob such as '*/first/float32'")
    parser.add_argument("--list", action="store_true", help="print the names and stop")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every batch size")
    parser.add_argument(
        "--threads",
        type=int,
        default=1,
        help="compile all cases first, on this many threads; first calls then seem longer",
    )
    parser.add_argument("--json", type=pathlib.Path, default="benchmark-results.json")
    args = parser.parse_args()
    if args.threads < 1:
        parser.error("--threads must be positive")
    try:
        cases = select(args.patterns or ["*"], args.scale)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    setting = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "torch": torch and torch.__version__,
        "threads": args.threads,
        "copy_gb_per_s": round(copy_bytes_per_second() / 1e9),
    }
    print(setting, "\nTimes are microseconds per call.")
    jobs: Any = map(compilations, cases)
    if args.threads > 1:
        jobs = list(jobs)
        with ThreadPoolExecutor(args.threads) as pool:
            jobs = [{name: pool.submit(job).result for name, job in each.items()} for each in jobs]
        with ThreadPoolExecutor(args.threads) as pool:
            pool.map(rehearse, cases)  # A failure recurs below.
    results, columns, failed = [], None, False
    for case, each in zip(cases, jobs, strict=True):
        try:
            results.append(measure(case, {name: job() for name, job in each.items()}))
        except (AssertionError, RuntimeError) as error:
            print(f"FAILED {case.name}: {error}", file=sys.stderr)
            failed = True
            continue
        row = cells(results[-1])
        print_row(row, with_header=list(row) != columns)
        columns = list(row)
        args.json.write_text(json.dumps({**setting, "cases": results}, indent=1))
    if results:
        worst = min(results, key=gain)
        print(f"\nWorst row: {worst['name']}, {gain(worst):.3f} times as fast as its baseline.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

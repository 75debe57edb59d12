"""Times the ops beside XLA, PyTorch and the memory floor. Prints a table and writes JSON."""

import argparse
import fnmatch
import json
import os
import pathlib
import sys
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.

import jax

from benchmarks.cases import all_cases, torch
from benchmarks.measure import copy_bytes_per_second, measure

CONTENDERS = ("cudnn", "auto", "xla", "torch")
COLUMNS = (
    *CONTENDERS,
    "floor",
    "cudnn/xla",
    "auto/xla",
    "auto runs",
    "first s",
    "peak MB",
    "xla MB",
)


def cells(result: dict[str, Any]) -> list[str]:
    times = {name: result[name]["time_us"] for name in CONTENDERS if name in result}
    ours = result.get("cudnn", result["auto"])
    return [
        *(f"{times[name]:.0f}" if name in times else "" for name in CONTENDERS),
        f"{result['floor_us']:.0f}",
        *(f"{times[name] / times['xla']:.2f}" if name in times else "" for name in CONTENDERS[:2]),
        "cudnn" if result["auto"]["custom_calls"] else "xla",
        f"{ours['first_call_s']:.1f}",
        *(f"{contender['peak_bytes'] / 1e6:.0f}" for contender in (ours, result["xla"])),
    ]


def print_row(name: str, values: list[str]) -> None:
    padded = (
        value.rjust(max(6, len(column))) for value, column in zip(values, COLUMNS, strict=True)
    )
    print(f"| {name:<34} | {' | '.join(padded)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="an op, or a glob such as '*/first/float32'")
    parser.add_argument("--list", action="store_true", help="print the names and stop")
    parser.add_argument("--batch", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--json", type=pathlib.Path, default="benchmark-results.json")
    args = parser.parse_args()
    if args.batch < 1:
        parser.error(f"--batch must be at least 1, got {args.batch}")

    def matches(name: str, pattern: str) -> bool:
        return fnmatch.fnmatch(name, pattern) or name.startswith(f"{pattern}/")

    cases = list(all_cases(args.batch))
    for pattern in args.patterns:
        if not any(matches(case.name, pattern) for case in cases):
            parser.error(f"no case matches {pattern!r}; see --list")
    cases = [c for c in cases if any(matches(c.name, p) for p in args.patterns or ["*"])]
    if args.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    setting = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "torch": torch and torch.__version__,
        "copy_gb_per_s": round(copy_bytes_per_second() / 1e9),
    }
    print(setting, "\nTimes are microseconds per call.\n")
    print_row("case", list(COLUMNS))
    print_row("---", ["---:"] * len(COLUMNS))
    results, failed = [], False
    for case in cases:
        try:
            results.append(measure(case))
        except (AssertionError, RuntimeError) as error:
            print(f"FAILED {case.name}: {error}", file=sys.stderr)
            failed = True
            continue
        print_row(case.name, cells(results[-1]))
        args.json.write_text(json.dumps({**setting, "cases": results}, indent=1))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

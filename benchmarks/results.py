"""Reads the results of a case, as `python -m benchmarks` writes them."""

from typing import Any


def gain(case: dict[str, Any], contender: str = "auto") -> float:
    """How many times as fast as the baseline a contender runs."""
    times = {name: figures["time_us"] for name, figures in case["contenders"].items()}
    return times[case["baseline"]] / times[contender]

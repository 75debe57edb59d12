"""The cases by family. Each module has `all_cases(scale)`, where `scale` multiplies each batch."""

import fnmatch
from collections.abc import Sequence

from benchmarks.cases import (
    attention,
    band,
    convolution,
    ctc,
    default,
    depthwise,
    dropout,
    layout,
    local_norm,
    models,
    norm,
    pointwise,
    pooling,
    quantized,
    recurrent,
    reduction,
    resize,
    resnet,
    sampling,
    scan,
    softmax,
    sweep,
)
from benchmarks.measure import Case

FAMILIES = (
    band,
    pointwise,
    reduction,
    layout,
    ctc,
    recurrent,
    scan,
    convolution,
    depthwise,
    pooling,
    norm,
    local_norm,
    softmax,
    dropout,
    sampling,
    resize,
    attention,
    models,
    resnet,
    quantized,
    default,
    sweep,
)


def select(patterns: Sequence[str], scale: float) -> list[Case]:
    """The cases whose names match a glob, or start with it and a slash."""

    def matches(name: str, pattern: str) -> bool:
        return fnmatch.fnmatch(name, pattern) or name.startswith(f"{pattern}/")

    if not scale > 0:
        raise ValueError("--scale must be positive")
    cases = [case for family in FAMILIES for case in family.all_cases(scale)]
    for pattern in patterns:
        if not any(matches(case.name, pattern) for case in cases):
            raise ValueError(f"no case matches {pattern!r}; see python -m benchmarks --list")
    return [case for case in cases if any(matches(case.name, p) for p in patterns)]

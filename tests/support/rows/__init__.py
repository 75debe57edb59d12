"""The table of ops. Each row is tested for its values, gradients and custom calls."""

import dataclasses

from support.rows import (
    band,
    convolution,
    ctc,
    dropout,
    layout,
    local_norm,
    norm,
    pointwise,
    pooling,
    quantized,
    recurrent,
    reduction,
    resize,
    sampling,
    scan,
    softmax,
)

FAMILIES = [
    band,
    pointwise,
    reduction,
    layout,
    recurrent,
    ctc,
    convolution,
    quantized,
    pooling,
    norm,
    local_norm,
    softmax,
    dropout,
    sampling,
    resize,
    scan,
]
_ALL = [
    dataclasses.replace(row, family=family.__name__) for family in FAMILIES for row in family.ROWS
]
ROWS = [row for row in _ALL if row.backend == "cudnn"]
NATIVE = [
    dataclasses.replace(row, name=f"{row}-native", backend="native", calls=row.native_calls)
    for row in ROWS
    if row.native_calls
]
NATIVE += [row for row in _ALL if row.backend == "native"]
ON_EACH_BACKEND = ROWS + NATIVE
TRANSFORMED = [row for row in ON_EACH_BACKEND if row.transformed]
BY_NAME = {row.name: row for row in ON_EACH_BACKEND}

"""Stored exports, which cover each FFI target and each kind of program.

In `tests/`, `python -m support.artifacts` writes any missing one. Write them with the oldest
supported JAX. Replace one only once JAX itself no longer reads it.
"""

from functools import partial

import jax
import numpy as np

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import library
from support.harness import ROOT, Row, normal, programs, value_and_pullback, wide
from support.rows import BY_NAME


def attention_oracle(q, k, v):
    weights = np.exp(np.einsum("btnh,bsnh->bnts", q, k) / 64) * np.tri(4)
    return np.einsum("bnts,bsnh->btnh", weights / weights.sum(-1, keepdims=True), v)


attention = partial(jco.dot_product_attention, scale=1 / 64, is_causal=True)
ROWS = BY_NAME | {"attention": Row("attention", attention, attention_oracle, ((1, 4, 2, 16),) * 3)}
FOLDER = ROOT / "tests" / "stored"
# A name starts with its target. Each artifact gives the results and the gradients of these rows,
# in float32 unless marked.
CONTENTS = {
    library.GRAPH_TARGET: [
        "band_bias-relu",
        "band_mean",
        "conv",
        "batch_norm-residual-relu",
        "layer_norm",
        "attention:float16",
    ],
    library.TENSOR_TARGET: [
        "space_to_depth",
        "max_pool",
        "softmax",
        "local_response_norm",
        "divisive_norm",
        "affine_grid",
        "grid_sample",
    ],
    library.CTC_TARGET: ["ctc_loss-blank_2"],
    library.RNN_TARGET: ["lstm-ragged"],
    library.KERNEL_TARGET: ["max_pool-native", "batch_norm-residual-relu-native"],
    f"{library.GRAPH_TARGET}-eight_bits": ["quantized_conv"],
    f"{library.KERNEL_TARGET}-eight_bits": ["quantized_conv-native"],
    f"{library.KERNEL_TARGET}-scans": ["linear_recurrence-native", "lstm-ragged-native"],
    f"{library.KERNEL_TARGET}-speech_and_images": [
        "ctc_loss-blank_2-native",
        "transducer_loss",
        "conv-depthwise-silu",
        "resize",
    ],
}


def load(name):
    """The export, its arguments, and its results as NumPy gives them in float64."""
    with np.load(FOLDER / f"{name}.npz") as stored:
        inputs, results = ([stored[k] for k in stored if k.startswith(n)] for n in ("in", "out"))
        return jax.export.deserialize(bytearray(stored["artifact"])), inputs, results


def stored_programs():
    return sorted({text for name in CONTENTS for text in programs(load(name)[0].mlir_module())})


def write(file):
    rows, arguments, results = [], [], []
    for name, _, dtype in (entry.partition(":") for entry in CONTENTS[file]):
        rows.append(row := ROWS[name])
        inputs = row.inputs(dtype or "float32")
        cotangent = normal(row.value(*inputs).shape, dtype or "float32")
        arguments.append((inputs, cotangent))
        results += [row.value(*inputs), *row.gradients(inputs, cotangent)]
    leaves, structure = jax.tree.flatten(arguments)

    def f(*leaves):
        found = []
        for row, given in zip(rows, structure.unflatten(leaves), strict=True):
            with jco.options(implementation=row.backend):
                found.append(value_and_pullback(row.call, *given))
        return jax.tree.leaves(found)

    # Without the platform's check a CPU can compile it. Tracebacks would hold this machine's paths.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    checks = [*jco.EXPORT_CHECKS, jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(jax.jit(f), platforms=["cuda"], disabled_checks=checks)(*leaves)
    np.savez_compressed(
        FOLDER / f"{file}.npz",
        artifact=np.frombuffer(exported.serialize(), np.uint8),
        **{f"in{i}": x for i, x in enumerate(leaves)},
        **{f"out{i}": wide(y) for i, y in enumerate(results)},
    )


if __name__ == "__main__":
    for name in CONTENTS:
        if not (FOLDER / f"{name}.npz").exists():
            write(name)

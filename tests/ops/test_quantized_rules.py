"""Which backend an eight-bit convolution takes."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support.eight_bits import FP8, draw
from support.harness import (
    lower_for_cuda,
    lowered_on,
    programs,
    targets,
)

import jax_cudnn_ops as jco


@pytest.mark.parametrize(
    ("narrow", "capability", "calls"), [("int8", (8, 0), 1), (FP8, (8, 0), 0), (FP8, (8, 9), 1)]
)
def test_a_gpu_without_fp8_gets_the_reference(narrow, capability, calls):
    inputs = draw((2, 6, 16), narrow), draw((3, 16, 16), narrow)
    with jco.options(compute_capability=capability):
        assert len(targets(lower_for_cuda(lambda *xs: jco.quantized_conv(*xs), *inputs))) == calls
        (entry,) = jco.explain(jco.quantized_conv, *inputs)
    assert ("FP8 needs compute capability 8.9" in entry.reason) == (not calls)


def test_a_gpu_without_fp8_neither_reads_nor_writes_it():
    def text(**after):
        return lower_for_cuda(lambda x: jco.quantized_conv(x, draw((3, 16, 16)), **after), x)

    x = draw((2, 6, 16))
    with jco.options(compute_capability=(8, 0)):
        (program,) = programs(text(residual=draw(x.shape, FP8)))
        assert FP8 not in program
        assert not programs(text(dtype=FP8))


def test_a_patched_product_takes_the_reference(monkeypatch):
    monkeypatch.setattr(jnp, "einsum", partial(jnp.einsum))
    (entry,) = jco.explain(jco.quantized_conv, draw((2, 6, 16)), draw((3, 16, 16)))
    assert (entry.implementation, "is patched" in entry.reason) == ("xla", True)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("narrow", "kernel", "groups", "backend"),
    [
        ("int8", (1, 256, 1024), 1, "native"),
        ("int8", (1, 512, 128), 1, "cudnn"),
        ("int8", (9, 64, 64), 1, "native"),
        ("int8", (9, 128, 64), 1, "cudnn"),
        ("int8", (1, 64, 60), 1, "cudnn"),
        (FP8, (1, 512, 128), 1, "cudnn"),
        (FP8, (1, 512, 1024), 1, "cudnn"),
        ("int8", (9, 1, 256), 256, "native"),
        ("int8", (961, 8, 256), 32, "native"),
        ("int8", (9, 16, 256), 16, "native"),
        ("int8", (9, 16, 16), 16, "cudnn"),
        ("int8", (9, 128, 256), 2, "cudnn"),
        ("int8", (2, 128, 256), 2, "native"),
        ("int8", (2, 128, 192), 2, "cudnn"),
        ("int8", (33, 128, 256), 2, "native"),
        (FP8, (9, 8, 256), 32, "xla"),
        (FP8, (9, 16, 256), 16, "cudnn"),
    ],
    ids=str,
)
def test_what_auto_takes(narrow, kernel, groups, backend):
    x = draw((2, 9, groups * kernel[1]), narrow)
    (entry,) = jco.explain(partial(jco.quantized_conv, groups=groups), x, draw(kernel, narrow))
    assert entry.implementation == backend


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("kernel", "alone", "mapped"), [((9, 8, 20), "cudnn", "xla"), ((9, 64, 8), "native", "cudnn")]
)
def test_auto_judges_the_groups_that_vmap_makes(kernel, alone, mapped):
    x, kernels = draw((8, 2, 6, kernel[1])), draw((8, *kernel))
    assert lowered_on(lambda *xs: jco.quantized_conv(*xs), x[0], kernels[0]) == {alone}
    assert lowered_on(jax.vmap(jco.quantized_conv), x, kernels) == {mapped}

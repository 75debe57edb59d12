"""A damaged or unknown attribute of a custom call is an error, and never a crash."""

import contextlib
import json
import random
import zlib

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import artifacts
from support.harness import ROOT, run_python

from jax_cudnn_ops.runtime import library, program
from jax_cudnn_ops.runtime.program import Step, View

BUFFERS = [(np.dtype("float32"), 8), (np.dtype("uint8"), 0)]
VALID = program.encode([Step("zero", [View.packed(0, (2, 4))])], BUFFERS, 1)
CHECKSUM = np.uint32(zlib.crc32(VALID.encode()))
ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 2**31, 2**47, 2**64, 0.5, 1e300, "", "x", [], [0], {}]


def compile_call(**attributes):
    types = [jax.ShapeDtypeStruct((1, size), dtype) for dtype, size in BUFFERS]
    call = jax.ffi.ffi_call(library.TENSOR_TARGET, types)
    return jax.jit(lambda: call(**attributes)).lower().compile()


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ('"offset":0', '"offset":1', "lies inside its buffer"),
        ('"strides":[4,1]', '"strides":[5,1]', "lies inside its buffer"),
        ('"strides":[4,1]', '"strides":[-4,1]', "out of range"),
        ('"dims":[2,4]', f'"dims":[{2**47},4]', "too large"),
        ('"buffer":0', '"buffer":2', "out of range"),
        ('"dtype":"float32","dims"', '"dtype":"float64","dims"', "dtype of its buffer"),
        ('"zero"', '"teleport"', "unknown name"),
        ('"steps"', '"future":1,"steps"', "unknown field future"),
        ('"parameters":{}', '"parameters":' + "[" * 10**5, "nested too deeply"),
        ("}", "", "parse error"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_program_is_an_error(old, new, rule):
    assert compile_call(program=VALID)
    with pytest.raises(jax.errors.JaxRuntimeError, match=rule):
        compile_call(program=VALID.replace(old, new))


@pytest.mark.parametrize(
    ("attributes", "rule"),
    [
        (dict(checksum=CHECKSUM), "program"),
        (dict(program=np.int32(1)), "attribute type"),
        (dict(program=VALID, checksum="x"), "attribute type"),
        (dict(program=VALID, future=np.int32(1)), "unknown attribute future"),
        (dict(program=b'{"\xff'), "parse error"),
    ],
    ids=["missing", "number", "text", "unknown", "bytes"],
)
def test_a_bad_attribute_is_an_error(attributes, rule):
    assert compile_call(program=VALID, checksum=CHECKSUM)
    with pytest.raises(jax.errors.JaxRuntimeError, match=rule):
        compile_call(**attributes)


@settings(max_examples=40)
@given(st.integers(0, len(VALID) - 1), st.integers(1, 255))
def test_any_damaged_byte_is_an_error(place, change):
    damaged = bytearray(VALID.encode())
    damaged[place] ^= change
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not match its checksum"):
        compile_call(program=bytes(damaged), checksum=CHECKSUM)


@settings(max_examples=200)
@given(st.integers(0, len(VALID) - 1))
def test_a_truncated_program_is_an_error(length):
    with pytest.raises(RuntimeError, match="parse error"):
        library.module().refusal(VALID[:length], 0)


@pytest.mark.gpu
def test_a_gradient_that_goes_nowhere_is_an_error():
    parsed = json.loads(next(p for p in artifacts.stored_programs() if '"wanted":"w"' in p))
    parsed["steps"][0]["plan"]["parameters"]["nodes"] *= 2
    with pytest.raises(ValueError, match="is an output"):
        library.module().refusal(json.dumps(parsed), 0)


def places(value):
    """Every `(container, key)` in parsed JSON."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(text, rng):
    parsed = json.loads(text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        own = [step.get("plan") for step in parsed.get("steps") or [] if isinstance(step, dict)]
        found = list(places(rng.choice([parsed, own, own]))) or [(parsed, "steps")]
        (container, key), (other, other_key) = rng.choices(found, k=2)
        match rng.randrange(4):
            case 0:
                container[key] = json.loads(json.dumps(rng.choice(ODD_VALUES)))
            case 1 if other_key != "steps":
                container[key] = json.loads(json.dumps(other[other_key]))
            case 2 if isinstance(container, list):
                container.append(json.loads(json.dumps(container[key])))
            case _ if key != "steps":
                del container[key]
        if not isinstance(parsed["steps"], list):
            break
    return json.dumps(parsed)


def fuzz(count):
    """Returns how many of the mutated programs got plans. With no GPU they are only parsed."""
    jax.devices()  # JAX loads its cuDNN.
    corpus, rng, planned = artifacts.stored_programs(), random.Random(0), 0
    for _ in range(count):
        with contextlib.suppress(IndexError, RuntimeError, ValueError):
            planned += library.module().refusal(mutate(rng.choice(corpus), rng), 0) is None
    return planned


@pytest.mark.long
def test_mutated_programs_never_crash():
    """These have no checksum, so they reach the parser, and on a GPU the planners and cuDNN."""
    code = """
        import jax_cudnn_ops as jco
        from runtime import test_decoder
        print(test_decoder.fuzz(3000), jco.band_mean([[[1.0] * 8, [3.0] * 8]])[0, 0])
    """
    planned, mean = run_python(code, ROOT / "tests").split()
    assert (int(planned) > 0, mean) == (jax.default_backend() == "gpu", "2.0")

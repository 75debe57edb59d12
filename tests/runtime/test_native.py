"""The compiled module without a GPU: its attribute, and its search for cuDNN."""

import json
import subprocess

import jax
import pytest
from support.harness import lower_for_cuda, run_python

import jax_cudnn_ops as jco


def test_the_attribute_is_the_same_in_every_process(tmp_path):
    code = """
        import json, jax, jax_cudnn_ops as jco
        x = jax.ShapeDtypeStruct((2, 3, 8), "float32")
        traced = jax.jit(lambda x: jco.band_mean(x, implementation="cudnn")).trace(x)
        print(json.dumps(traced.lower(lowering_platforms=("cuda",)).as_text()))
    """
    here = lower_for_cuda(
        lambda x: jco.band_mean(x, implementation="cudnn"),
        jax.ShapeDtypeStruct((2, 3, 8), "float32"),
    )
    assert "program" in here
    assert json.loads(run_python(code, tmp_path)) == here


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("library", "complaint"),
    [
        ("unsigned long cudnnGetVersion() { return 90800; }", "cuDNN 9.8 is too old"),
        (None, "cuDNN 9 was not found"),
    ],
)
def test_a_missing_or_old_cudnn_is_named(library, complaint, tmp_path):
    path = tmp_path / "libcudnn.so.9"
    if library is None:
        path.touch()  # Hides any real one.
    else:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
        subprocess.run(command, input=library, text=True, check=True)
    code = """
        import sys
        sys.modules["jax_plugins"] = None  # A CUDA plugin would load its own cuDNN.
        from jax_cudnn_ops import _xla_ffi
        try:
            _xla_ffi.cudnn_version()
        except _xla_ffi.Unavailable as error:
            print(error)
    """
    printed = run_python(code, tmp_path, LD_LIBRARY_PATH=str(tmp_path))
    assert complaint in printed
    assert "pip install --upgrade 'nvidia-cudnn-cu13" in printed


def test_without_the_module_the_reference_runs(tmp_path):
    code = """
        import sys, warnings
        sys.modules["jax_cudnn_ops._xla_ffi"] = None
        import jax, numpy as np, jax_cudnn_ops as jco
        from jax_cudnn_ops.runtime import device
        device.attached = lambda: device.Device(ordinal=0)
        with warnings.catch_warnings(record=True) as caught:
            traced = jax.jit(jco.dot_product_attention).trace(*np.ones((3, 2048, 2, 8), "e"))
            print("custom_call" in traced.lower(lowering_platforms=("cuda",)).as_text())
        print(*(warning.message for warning in caught))
    """
    printed = run_python(code, tmp_path)
    assert printed.startswith("False\n")
    assert "the compiled module of jax_cudnn_ops did not load" in printed


def test_the_command_line_check(tmp_path):
    printed = run_python(
        "import runpy; runpy.run_module('jax_cudnn_ops', run_name='__main__')", tmp_path
    )
    ran_on = "cuDNN" if jax.default_backend() == "gpu" else "the reference"
    assert f"passed on {ran_on}" in printed
    assert jax.__version__ in printed

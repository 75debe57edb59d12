"""The docs' samples, the example and the benchmark runner."""

import doctest
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from harness import run_python

import jax_cudnn_ops as jco

ROOT = pathlib.Path(__file__).parent.parent
NAMESPACE = {"jax": jax, "jnp": jnp, "jco": jco}
FUNCTIONS = [name for name in jco.__all__ if name.islower()]
SAMPLES = [
    pytest.param(sample, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for sample in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_example(name):
    docstring = getattr(jco, name).__doc__
    example = doctest.DocTestParser().get_doctest(docstring, NAMESPACE, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("sample", SAMPLES)
def test_docs_sample(sample):
    namespace = dict(NAMESPACE)
    exec(sample, namespace)
    arrays = [value for value in namespace.values() if isinstance(value, jax.Array)]
    assert all(jnp.isfinite(array).all() for array in arrays)


def test_the_example_learns(tmp_path):
    script = str(ROOT / "examples" / "train_digits.py")
    printed = run_python(f"import runpy; runpy.run_path({script!r}, run_name='__main__')", tmp_path)
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 97
    assert ("cuDNN custom calls" in printed) == (jax.default_backend() == "gpu")


def test_benchmarks_write_a_table_and_json(tmp_path):
    code = f"""
        import runpy, sys
        sys.path.append({str(ROOT)!r})
        sys.argv[1:] = ["--batch", "1", "bias_gradient/last/float32", "concat/first/bf*"]
        runpy.run_module("benchmarks", run_name="__main__")
    """
    printed = run_python(code, tmp_path)
    cases = json.loads((tmp_path / "benchmark-results.json").read_text())["cases"]
    assert [c["name"] for c in cases] == ["bias_gradient/last/float32", "concat/first/bfloat16"]
    for case in cases:
        assert case["name"] in printed
        assert case["auto"]["peak_bytes"] >= case["input_bytes"]
        assert min(case["auto"]["time_us"], case["xla"]["first_call_s"], case["floor_us"]) > 0

"""The manual and the benchmark runner."""

import doctest
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.harness import ROOT, run_script

import jax_cudnn_ops as jco

pytestmark = pytest.mark.real_rules
NAMESPACE = {"jax": jax, "jnp": jnp, "np": np, "jco": jco, "nnx": nnx}
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jco, jco.convert, jco.nnx, jco.equinox)
    for name in module.__all__
}
FUNCTIONS = [name for name in PUBLIC if name.islower() or name.count(".") == 2]
SAMPLES = [
    pytest.param(sample, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for sample in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_example(name):
    docstring = PUBLIC[name].__doc__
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


def test_the_manual_has_each_public_name_once():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert sorted(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == sorted(PUBLIC)


@pytest.mark.every_case
@pytest.mark.parametrize("chart", ["speed", "zoo"])
def test_the_chart_shows_the_stored_results(chart, tmp_path):
    results = ROOT / "docs" / f"{chart}.json"
    run_script("benchmarks.chart", [str(results), f"{chart}.svg"], tmp_path)
    for folder in (tmp_path, ROOT / "docs"):
        labels = set(re.findall(r">([^<>]+)</text>", (folder / f"{chart}.svg").read_text()))
        for case in json.loads(results.read_text())["cases"]:
            ours, peer = (case["contenders"][n]["time_us"] for n in ("auto", case["baseline"]))
            assert {case["name"], f"{peer / ours:#.3g}"} <= labels


@pytest.mark.long
def test_benchmarks_write_a_table_and_json(tmp_path):
    names = ["bias_gradient/last/float32", "concat/first/bfloat16", "ctc/1x200x32x40/float32"]
    arguments = ["--scale", "0.01", names[0], "concat/first/bf*", "ctc/*x40/*"]
    printed = run_script("benchmarks", arguments, tmp_path)
    cases = json.loads((tmp_path / "benchmark-results.json").read_text())["cases"]
    assert [case["name"] for case in cases] == names
    assert cases[0]["floor_us"] > 0
    for case in cases:
        assert case["name"] in printed
        assert case["contenders"]["auto"]["peak_bytes"] >= case["input_bytes"]
        assert all(min(c["time_us"], c["first_call_s"]) > 0 for c in case["contenders"].values())


@pytest.mark.gpu
@pytest.mark.long
def test_the_first_step_is_timed_by_stage(tmp_path):
    arguments = ["bias/last/float32", "--scale=0.02", "--only=auto"]
    seconds = json.loads(run_script("benchmarks.startup", arguments, tmp_path))
    assert list(seconds) == ["trace", "lower", "compile", "run", "total"]
    assert seconds["total"] > seconds["compile"] > 0

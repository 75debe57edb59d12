"""Long runs, a full GPU, and runs that repeat. Each needs a process of its own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.harness import ROOT, run_python, run_script

pytestmark = [pytest.mark.gpu, pytest.mark.long]


def test_plans_go_with_their_executables(tmp_path):
    code = """
        import gc, jax, numpy as np, jax_cudnn_ops as jco
        from jax_cudnn_ops._xla_ffi import plans_alive, plans_built

        def run():
            f = jax.jit(lambda x: jco.softmax(x, implementation="cudnn") + 0)
            f(np.ones((3, 8), "f")).block_until_ready()
            return f

        def show():
            gc.collect()
            print(plans_built(), plans_alive())

        first, second = run(), run()
        show()
        first.clear_cache()
        del first
        show()
        del second
        jax.clear_caches()
        show()
    """
    built, *rest = map(int, run_python(code, tmp_path).split())
    assert built > 0
    assert rest == [built, built, built, built, 0]


def test_a_short_soak(tmp_path):
    arguments = ["--rounds", "2", "--shapes", "10", "--calls", "1000"]
    rounds = list(map(json.loads, run_script("benchmarks.soak", arguments, tmp_path).splitlines()))
    assert [(r["plans"] >= 10, r["plans_left"]) for r in rounds] == [(True, 0)] * 2


def test_the_call_after_running_out_of_memory_works(tmp_path):
    code = """
        import jax, jax.numpy as jnp, numpy as np, jax_cudnn_ops as jco

        def f(x, rows):
            y = jco.conv(jnp.tile(x, (rows, 1, 1)), np.ones((1, 8, 8), "f"), implementation="cudnn")
            return jco.max_pool(y, (2,), implementation="native")[-1].max()

        for rows in (2**13, 4, 2**13, 2):  # 4 GiB an array, in a pool of under 1 GB.
            try:
                print(jax.jit(f, static_argnums=1)(np.ones((1, 2**14, 8), "f"), rows))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                print("RESOURCE_EXHAUSTED" in str(error))
    """
    printed = run_python(code, tmp_path, XLA_PYTHON_CLIENT_MEM_FRACTION="0.01")
    assert printed.split() == ["True", "8.0"] * 2


def test_two_deterministic_training_runs_end_in_the_same_bits(tmp_path):
    code = f"""
        import hashlib, sys, jax, numpy as np, jax_cudnn_ops as jco
        sys.path.append({str(ROOT / "tests")!r})
        from support import rules
        rules.lift()
        rng = np.random.default_rng(0)
        x, labels = rng.standard_normal((32, 48, 32, 3), "f"), rng.integers(1, 16, (32, 4))
        kernels = [rng.standard_normal(s, "f") / 8 for s in [(5, 5, 3, 32), (3, 3, 32, 32)]]
        layers = [jco.init_rnn(jax.random.key(0), c, n, 16) for c, n in [("lstm", 32), ("gru", 16)]]

        def loss(weights):
            (stem, kernel), (lstm, gru) = weights
            y = jco.batch_norm(jco.conv(x, stem, strides=2), activation="relu")[0]
            y = jco.conv(y.astype("bfloat16"), kernel.astype("bfloat16"))
            y = jco.max_pool(jco.group_norm(y, 4, activation="silu"), (3, 3), 2, "SAME")
            y = jco.dot_product_attention(y, y, y).astype("f").mean(2)
            y = jco.gru(jco.lstm(jco.layer_norm(y), lstm)[0], gru, implementation="cudnn")[0]
            return jco.ctc_loss(y, np.zeros(y.shape[:2]), labels, 0 * labels).mean()

        def step(weights):
            value, gradients = jax.value_and_grad(loss)(weights)
            return jax.tree.map(lambda w, g: w - 0.02 * g, weights, gradients), value

        weights, losses = (kernels, layers), []
        with jco.options(deterministic=True):
            assert "xla" not in [entry.implementation for entry in jco.explain(loss, weights)]
            step = jax.jit(step).lower(weights).compile()
        for _ in range(50):
            weights, value = step(weights)
            losses.append(value)
        assert losses[-1] < losses[0]
        print([hashlib.sha256(np.asarray(w)).hexdigest() for w in jax.tree.leaves(weights)])
    """
    with ThreadPoolExecutor() as pool:
        flags = dict(XLA_FLAGS="--xla_gpu_deterministic_ops=true")
        first, second = pool.map(lambda _: run_python(code, tmp_path, **flags), range(2))
    assert first == second

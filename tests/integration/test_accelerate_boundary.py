"""What goes into an accelerated call, what comes out of it, and what it leaves behind."""

import collections
import dataclasses
import enum
import functools
import pickle
import random
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.harness import assert_close, lower_for_cuda, normal, replaced, targets

import jax_cudnn_ops as jco

X = normal((2, 4, 8))
LOG = []


@pytest.fixture(autouse=True)
def no_leaks(young_heap):
    with jax.checking_leaks():
        yield


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")


def assert_pooled(found, x=X):
    assert not isinstance(found, jax.core.Tracer)
    np.testing.assert_array_equal(found, np.maximum(x[:, ::2], x[:, 1::2]))


def test_dicts_keep_their_order_and_keys():
    side = enum.Enum("Side", "LEFT")

    def f(inputs):
        joined = pool(jnp.concatenate(list(inputs.values()), -1))
        return {"z": joined, 1: -joined, side.LEFT: None, "a": list(inputs)}

    inputs = {"rgb": X, "depth": -X, 0: 2 * X}
    found = jco.accelerate(f)(inputs)
    assert (list(found), found["a"]) == (["z", 1, side.LEFT, "a"], ["rgb", "depth", 0])
    assert_pooled(found["z"], np.concatenate([X, -X, 2 * X], -1))
    assert replaced(lambda: f(inputs)["z"]) == ["max_pool"]


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    y: object


Named = collections.namedtuple("Named", "y")


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: types.SimpleNamespace(y=y), lambda x: x.y),
        (Slotted, lambda x: x.y),
        (lambda y: (Named(y),), lambda x: x[0].y),
        (lambda y: collections.OrderedDict(b=1, a=y), lambda x: x.popitem()[1]),
        (lambda y: collections.deque([y], 1), lambda x: x.pop()),
        (lambda y: {1: y}.values(), lambda x: next(iter(x))),
        (lambda y: types.MappingProxyType({1: y}), lambda x: x[1]),
        (lambda y: zip([y], strict=True), lambda x: next(x)[0]),
        (lambda y: [y].pop, lambda x: x()),
        (lambda y: lambda: y, lambda x: x()),
        (lambda y: jax.tree_util.Partial(lambda y: y, y), lambda x: x()),
    ],
    ids=[
        "attribute",
        "slot",
        "tuple",
        "ordered",
        "deque",
        "view",
        "proxy",
        "zip",
        "method",
        "closure",
        "partial",
    ],
)
def test_results_need_not_be_pytrees(pack, unpack):
    assert_pooled(unpack(jco.accelerate(lambda x: pack(pool(x)))(X)))


def test_a_pullback_can_be_returned():
    y, pullback = jco.accelerate(lambda x: jax.vjp(pool, x))(X)
    assert_close(pullback(y), jax.vjp(pool, X)[1](y))


def test_constants_come_back_as_they_would():
    def f():
        return jnp.asarray(2.0), jnp.asarray(X), jnp.float32(1), 2.0, X

    def kinds(results):
        return [(type(x), jax.typeof(x)) for x in results]

    assert kinds(jco.accelerate(f)()) == kinds(f())


def test_arguments_are_the_objects_passed():
    def f(cache, steps, same):
        steps.append(pool(cache.pop("x")))
        cache["y"] = steps[-1]
        return steps, same is steps

    cache, steps = {"x": X}, []
    returned, is_same = jco.accelerate(f)(cache, steps, steps)
    assert (returned is steps, is_same, list(cache)) == (True, True, ["y"])
    assert cache["y"] is steps[0]
    assert_pooled(steps[0])


class Recorder:
    last = None

    def __call__(self, x):
        self.own = Recorder.last = pool(x)
        LOG.append(self.own)


def test_what_is_closed_over_or_global_can_change(monkeypatch):
    monkeypatch.setattr(Recorder, "last", None)
    recorder, total = Recorder(), 0

    @functools.cache
    def table():
        return pool(X)

    def f(x):
        nonlocal total
        recorder(x)
        total += table()

    jco.accelerate(f)(X)
    for found in (recorder.own, Recorder.last, LOG.pop(), total, table()):
        assert_pooled(found)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.checkpoint], ids=lambda f: f.__name__)
def test_an_effect_belongs_to_the_trace_around_it(transform):
    def f(wrap, x):
        seen = [x]
        wrap(lambda: seen.append(pool(x)))()
        return (seen[1] ** 2).sum() + seen[0].sum()

    def gradient(wrap):
        return jax.grad(lambda x: transform(functools.partial(f, wrap))(x).sum())

    x = X[None] if transform is jax.vmap else X
    assert_close(gradient(jco.accelerate)(x), gradient(lambda f: f)(x))
    assert targets(lower_for_cuda(functools.partial(f, jco.accelerate), X))


def test_a_call_keeps_no_array_alive():
    state = {"x": jnp.asarray(X)}
    old = weakref.ref(state["x"])
    with jax.check_tracer_leaks(False):  # It turns JAX's caches off.
        jco.accelerate(lambda: state.update(x=pool(state["x"])))()
    assert old() is None


def test_refs_are_written_once():
    total = jax.new_ref(jnp.zeros_like(pool(X)))

    def f(x):
        total[...] += pool(x)
        return jax.new_ref(x)

    assert_close(jco.accelerate(f)(X)[...], X)
    assert_pooled(total[...])


def test_an_error_leaves_no_tracer():
    def f(state, names):
        state["x"], state["new"] = pool(state["x"]), [pool(X)]
        names.append("f")
        raise KeyError("mine")

    state, names = {"x": X}, []
    with pytest.raises(KeyError, match="mine"):
        jco.accelerate(f)(state, names)
    assert (list(state), state["x"] is X, names) == (["x"], True, ["f"])


def test_a_generator_can_hold_an_array_only_in_a_plain_run():
    def generate(y):
        yield y

    assert_pooled(next(jco.accelerate(lambda x: generate(pool(x)))(X)))
    calls = []
    with jax.check_tracer_leaks(False), pytest.raises(TypeError, match=r"generator\. Keep it"):
        jco.accelerate(lambda x: calls.append(1) or generate(pool(x)))(X)


def test_python_can_branch_on_values(caplog):
    def branches(x, repeats, seen):
        seen.append(y := pool(x))
        return y * 2 if repeats > 1 and float(y.max()) > 0 else y

    seen, repeats = [], jnp.array(2)
    assert_pooled(jco.accelerate(branches)(X, repeats, seen) / 2)
    (y,) = seen
    assert_pooled(y)
    assert "branches ran unchanged" in caplog.text
    gradient = jax.grad(lambda x: jco.accelerate(lambda: x**2 if x > 0 else x)())
    assert gradient(3.0) == 6


@pytest.mark.parametrize("effect", ["count", "iterator", "array", "random"])
def test_nothing_happens_twice(effect):
    counts, batches, array = collections.Counter(), iter([X, X]), np.zeros(1)
    take = {
        "count": lambda: counts.update("a") or X,
        "iterator": lambda: next(batches),
        "array": lambda: X * np.add(array, 1, array),
        "random": lambda: X * random.random(),
    }[effect]
    with (
        jax.check_tracer_leaks(False),
        pytest.raises(jax.errors.ConcretizationTypeError, match="wrap only the part"),
    ):
        jco.accelerate(lambda: float(pool(take()).sum()))()
    assert counts["a"] + 2 - len(list(batches)) + array[0] == (effect != "random")


def test_another_threads_change_stays():
    state = {"mine": None, "theirs": 0}

    def f(x):
        state["mine"] = pool(x)
        with ThreadPoolExecutor() as threads:
            threads.submit(state.update, theirs=1).result()

    jco.accelerate(f)(X)
    assert_pooled(state["mine"])
    assert state["theirs"] == 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    scale: object

    def __call__(self, x):
        return pool(x * self.scale)


def test_a_callable_pytree_keeps_its_leaves_and_attributes():
    fast = pickle.loads(pickle.dumps(jco.accelerate(Scaled(2.0))))
    assert_close(jax.grad(lambda f: f(X).sum())(fast).scale, pool(X).sum())
    assert targets(lower_for_cuda(lambda f: f(X), fast))
    with pytest.raises(TypeError, match=r"got Scaled\. Pass an instance"):
        jco.accelerate(Scaled)


@pytest.mark.cpu
def test_a_jitted_function_keeps_its_options():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    rows, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P()))

    def step(x, shift, sign, *, name):
        return {name: pool(x * sign), "x": x + shift}

    options = dict(
        static_argnums=2,
        donate_argnums=0,
        in_shardings=(rows, None),
        out_shardings={"y": whole, "x": rows},
    )
    plain = jax.jit(functools.partial(step, name="y"), **options)
    fast, x = jco.accelerate(plain), jax.device_put(X, rows)
    texts = [f.trace(x, 0, -1).lower(lowering_platforms=("cuda",)).as_text() for f in (fast, plain)]
    heads = [next(line for line in text.splitlines() if "@main" in line) for text in texts]
    assert (heads[0], [bool(targets(text)) for text in texts]) == (heads[1], [True, False])
    found = fast(x, 0, -1)
    assert_pooled(found["y"], -X)
    assert (found["y"].sharding, x.is_deleted(), jco.accelerate(plain)) == (whole, True, fast)


def test_a_jitted_function_whose_options_are_hidden_is_still_accelerated(monkeypatch):
    plain = jax.jit(pool)
    monkeypatch.setattr(type(plain), "__getstate__", lambda self: {})
    fast = jco.accelerate(plain)
    assert targets(lower_for_cuda(fast, X))
    with pytest.raises(AttributeError, match=r"Use jax\.jit"):
        fast.lower(X)


def test_a_jitted_function_may_wear_the_name_of_another():
    plain = functools.wraps(pool)(jax.jit(lambda x: 2 * pool(x)))
    plain.tag = "mine"
    fast = jco.accelerate(plain)
    assert_pooled(fast(X) / 2)
    assert fast.tag == "mine"


def test_a_patch_leaves_no_trace_in_the_caches(monkeypatch):
    f = jax.jit(lambda x: lax.conv_transpose(x, jnp.ones((2, 8, 24)), (2,), "VALID"))
    with jax.check_tracer_leaks(False):
        with monkeypatch.context() as patch:
            patch.setattr(jnp, "einsum", lambda: None)
            assert not targets(lower_for_cuda(jco.accelerate(lambda x: f(x)), X))
        assert targets(lower_for_cuda(jco.accelerate(lambda x: f(x)), X))


def test_explain_keeps_the_order_of_a_dict():
    inputs = {"rgb": X, "depth": X[..., :1], 0: X[0]}
    (entry,) = jco.explain(lambda d: jco.band_mean(next(iter(d.values()))), inputs)
    assert entry.shapes == (X.shape,)


def test_compiler_options_reach_the_compiler():
    def step(**options):
        return jco.accelerate(jax.jit(pool, compiler_options=options))

    assert_pooled(step(xla_embed_ir_in_executable=True)(X))
    inner = jax.jit(pool, compiler_options={"xla_embed_ir_in_executable": True})
    assert_pooled(jco.accelerate(lambda x: inner(x))(X))
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_unheard_of"):
        step(xla_unheard_of=True).lower(X).compile()


def test_a_call_without_jit_spoils_no_other():
    x = normal((3, 14, 8))
    with jax.disable_jit():
        assert_pooled(jco.accelerate(pool)(x), x)
    assert targets(lower_for_cuda(jco.accelerate(pool), x))

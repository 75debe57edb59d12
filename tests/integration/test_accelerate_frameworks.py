"""A model of each framework, accelerated from outside or inside, is the plain one but for kernels.

Each test runs one program twice, with `accelerate` and with nothing in its place.
"""

import copy
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.errors import TraceContextError
from support.harness import assert_close, lower_for_cuda, normal, run_python, targets

import jax_cudnn_ops as jco

X = normal((2, 4, 8))
KEY = jax.random.key(0)
PLAIN = {}


@pytest.fixture(autouse=True)
def exact_and_without_leaks(young_heap):
    with jax.default_matmul_precision("highest"), jax.checking_leaks():
        yield


def plain(f):
    return f


def check(program):
    """`program(wrap)` gives a pytree to compare, and a function of `X` that must have kernels."""
    if program.__code__ not in PLAIN:  # It is the same for every case of a test.
        PLAIN[program.__code__], slow = program(plain)
        assert not targets(lower_for_cuda(slow, X))
    (actual, fast), expected = program(jco.accelerate), PLAIN[program.__code__]
    actual, expected = (
        {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}
        for tree in (actual, expected)
    )
    assert list(actual) == list(expected)
    for name, x in actual.items():
        assert not isinstance(x, jax.core.Tracer)
        assert jax.typeof(x) == jax.typeof(expected[name])
        np.testing.assert_allclose(x, expected[name], 1e-4, 1e-4, err_msg=name)
    assert targets(lower_for_cuda(fast, X))


def only(chosen, wrap):
    """Gives `at(place, f)`, which wraps `f` at the chosen place alone."""
    return lambda place, f: wrap(f) if place == chosen else f


def pool(x):
    return linen.max_pool(x, (2,), (1,), "SAME")


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        init = linen.with_partitioning(linen.initializers.normal(1), (None,))
        x = linen.BatchNorm(False, momentum=0.5)(x * self.param("scale", init, (8,)))
        self.sow("seen", "x", x)
        return pool(linen.Dropout(0.5, deterministic=False)(x))


@pytest.mark.parametrize("where", ["model", "instance", "class", "closure", "setup", "lifted"])
def test_linen(where):
    def program(wrap):
        at = only(where, wrap)

        class Model(linen.Module):
            def setup(self):
                self.first = at("setup", LinenBlock())

            @linen.compact
            def __call__(self, x):
                block = at("instance", at("class", LinenBlock)())
                x = at("closure", lambda x: LinenBlock()(x))(block(block(self.first(x))))
                return linen.remat(at("lifted", LinenBlock))()(x)

        model = at("model", Model())
        variables = model.init(KEY, X)

        def loss(params, x):
            given = variables | {"params": params}
            y, state = model.apply(given, x, rngs=KEY, mutable=["batch_stats", "seen"])
            return (y**2).mean(), state

        step = functools.partial(jax.grad(loss, has_aux=True), variables["params"])
        return (variables, step(X)), step

    check(program)


class Coder(linen.Module):
    def encode(self, x):
        return pool(x)

    @jco.accelerate
    @linen.compact
    def decode(self, x):
        return pool(linen.Dense(2)(x))


def test_linens_other_methods():
    fast = pickle.loads(pickle.dumps(jco.accelerate(Coder())))
    assert isinstance(fast, Coder)
    for method in ("encode", Coder.encode):
        assert targets(lower_for_cuda(functools.partial(fast.apply, {}, method=method), X))
    assert targets(lower_for_cuda(fast.bind({}).encode, X))
    assert list(Coder().init(KEY, X, method="decode")["params"]) == ["Dense_0"]


def test_a_linen_model_can_branch_on_values():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return y if (y := x * self.param("scale", lambda _: 2.0)).sum() > 0 else -y

    fast = jco.accelerate(Model())
    assert_close(fast.apply(fast.init(KEY, X), -np.abs(X)), 2 * np.abs(X))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return pool(self.dropout(self.norm(x)))


def arrays(*objects):
    return nnx.to_pure_dict(nnx.state(objects, nnx.Not(nnx.RngKey)))


@pytest.mark.parametrize("where", ["model", "part", "class", "closure", "step", "jitted"])
def test_nnx(where):
    def program(wrap):
        at, rngs = only(where, wrap), nnx.Rngs(0)
        model = at("model", nnx.Sequential(at("part", at("class", NnxBlock)(rngs))))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

        def loss(model, x):
            return (at("closure", lambda: model(x))() ** 2).mean()

        def step(model, optimizer, x):
            value, gradients = nnx.value_and_grad(loss)(model, x)
            optimizer.update(model, gradients)
            return value

        jitted = at("jitted", nnx.jit(at("step", step)))
        losses = at("step", step)(model, optimizer, X), jitted(model, optimizer, X)
        return (losses, arrays(model, optimizer)), lambda x: jitted(
            *nnx.clone((model, optimizer)), x
        )

    check(program)


def test_nnx_keeps_changes_of_structure():
    def program(wrap):
        model = wrap(lambda: NnxBlock(nnx.Rngs(0)))()
        model.attention = nnx.MultiHeadAttention(1, 8, decode=True, rngs=nnx.Rngs(1))
        mean = model.norm.mean

        def change(x):
            model.y = nnx.Intermediate(model(x))
            model.attention.init_cache(x.shape)
            model.eval()
            return nnx.pop(model, nnx.Intermediate)

        popped = wrap(change)(X)
        assert (model.dropout.deterministic, hasattr(model, "y")) == (True, False)
        assert model.norm.mean is mean
        y = model.attention(model(X)[:, :1])
        return (popped, y, arrays(model)), wrap(model)

    check(program)


def test_nnx_under_jaxs_own_transformations():
    def program(wrap):
        model = NnxBlock(nnx.Rngs(0))
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params, x):
            return (nnx.merge(graph, params, rest, copy=True)(x) ** 2).mean()

        with pytest.raises(TraceContextError):
            jax.jit(wrap(model))(X)
        gradients = jax.grad(wrap(loss))(params, X)
        model.eval()
        ys = jax.jit(wrap(model))(X), jax.vmap(wrap(model))(X[None])
        model.train()
        return (gradients, ys, model(X), arrays(model)), functools.partial(wrap(loss), params)

    check(program)


def test_an_nnx_model_and_its_copies():
    class Opaque(NnxBlock, pytree=False):
        pass

    model = NnxBlock(nnx.Rngs(0))
    fast = jco.accelerate(model)
    copied = copy.deepcopy(fast)
    fast(X)
    assert model.norm.mean[...].any()
    assert not copied.norm.mean[...].any()
    assert type(copied) is type(fast) is type(jco.accelerate(fast))
    assert len(jax.tree.leaves(jco.accelerate(Opaque(nnx.Rngs(0))))) == 1


class EquinoxBlock(eqx.Module):
    conv: eqx.nn.ConvTranspose1d
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.conv = eqx.nn.ConvTranspose1d(4, 4, 2, 2, key=key)
        self.norm, self.dropout = eqx.nn.BatchNorm(4, "batch", mode="batch"), eqx.nn.Dropout(0.5)

    def __call__(self, x, state):
        x, state = self.norm(jnp.tanh(self.conv(x)), state)
        return self.dropout(x, key=KEY), state


@pytest.mark.parametrize("where", ["model", "part", "class", "jitted"])
def test_equinox(where, tmp_path):
    def program(wrap):
        at = only(where, wrap)
        model, state = eqx.nn.make_with_state(at("class", EquinoxBlock))(KEY)
        model = at("model", eqx.tree_at(lambda m: m.conv, model, at("part", model.conv)))

        def loss(model, x):
            y, new = jax.vmap(model, (0, None), (0, None), "batch")(x, state)
            return (y**2).mean(), new

        step = at("jitted", eqx.filter_jit(eqx.filter_grad(loss, has_aux=True)))
        gradients, new = step(model, X)
        eqx.tree_serialise_leaves(tmp_path / "model", eqx.apply_updates(model, gradients))
        restored = eqx.nn.inference_mode(eqx.tree_deserialise_leaves(tmp_path / "model", model))
        found = gradients.conv.weight, jax.tree.leaves(new), loss(restored, X)[0]
        return (found, eqx.filter(restored, eqx.is_array)), functools.partial(step, restored)

    check(program)


@pytest.mark.parametrize("where", ["transformed", "forward", "instance", "class", "closure"])
def test_haiku(where):
    hk = pytest.importorskip("haiku")

    class Block(hk.Module):
        def __call__(self, x):
            x *= hk.get_parameter("scale", (8,), init=hk.initializers.RandomNormal())
            x = hk.BatchNorm(True, True, 0.5)(x, is_training=True)
            return pool(hk.dropout(hk.next_rng_key(), 0.5, x))

    def program(wrap):
        at = only(where, wrap)

        def forward(x):
            block = at("instance", at("class", Block)())
            return Block()(at("closure", lambda x: Block()(x))(block(block(x))))

        model = at("transformed", hk.transform_with_state(at("forward", forward)))
        params, state = model.init(KEY, X)

        def loss(params, x):
            y, new = model.apply(params, state, KEY, x)
            return (y**2).mean(), new

        step = functools.partial(jax.grad(loss, has_aux=True), params)
        return (params, state, step(X)), step

    check(program)


@pytest.mark.parametrize("where", ["model", "layer", "closure"])
def test_keras(keras, where):
    def program(wrap):
        at, layers = only(where, wrap), keras.layers
        keras.utils.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)

        class Block(keras.Layer):
            def __init__(self):
                super().__init__()
                self.dense = layers.Dense(8, activity_regularizer="l2")
                self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.5)

            def build(self, shape):
                self.dense.build(shape)
                self.norm.build(shape)

            def call(self, x, training=False):
                return at("closure", lambda: pool(self.dropout(self.norm(self.dense(x)))))()

        inputs = keras.Input(X.shape[1:])
        model = at("model", keras.Model(inputs, at("layer", Block())(inputs)))
        model.compile("sgd", "mse")
        history = model.fit(X, -X, epochs=2, shuffle=False, verbose=0).history
        y = model(X, training=True)
        state = model.trainable_variables, model.non_trainable_variables
        apply = functools.partial(model.stateless_call, *state)
        return (history, y, {v.path: v.value for v in model.variables}), apply

    check(program)


def test_keras_masks_reach_the_loss(keras):
    def program(wrap):
        model = wrap(keras.Sequential([keras.layers.Masking(), keras.layers.Identity()]))
        x = X * (np.arange(4) < 2)[:, None]

        def loss(x):
            return keras.losses.MeanSquaredError()(jnp.ones_like(x), model(x))

        return (loss(x), jax.jit(loss)(x)), wrap(keras.layers.MaxPooling1D())

    check(program)


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # In Keras.
def test_a_keras_model_that_has_run_is_accelerated_and_saved(keras, tmp_path):
    model = keras.Sequential([keras.layers.Conv1DTranspose(8, 2, 2)])
    expected, fast = model.predict(X, verbose=0), jco.accelerate(model)
    compiled = model.predict_function
    assert_close(fast.predict(X, verbose=0), expected)
    assert compiled is not (compiled := fast.predict_function)
    fast.predict(X, verbose=0)
    assert compiled is fast.predict_function
    fast.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is keras.Sequential
    assert_close(loaded(X), expected)


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_a_keras_model_of_the_users_own(keras, tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class Net(keras.Model):
        def call(self, x):
            return pool(x)

        def generate(self, x):
            return self.predict(x, verbose=0)

    fast = jco.accelerate(Net())
    assert_close(fast.generate(X), pool(X))
    fast.save(tmp_path / "model.keras")
    assert type(keras.saving.load_model(tmp_path / "model.keras")) is Net


def test_a_keras_layer_is_quantized(keras):
    (layer := keras.layers.Dense(8)).build(X.shape)
    jco.accelerate(layer).quantize("int8")
    assert layer.kernel.dtype == "int8"


def test_explain_leaves_a_keras_model_as_it_was(keras):
    (norm := keras.layers.BatchNormalization()).build(X.shape)
    entries = jco.explain(jco.accelerate(lambda x: pool(norm(x, training=True))), X)
    assert [entry.op for entry in entries] == ["batch_norm", "max_pool"]
    assert not np.any(norm.moving_mean.numpy())


def test_explain_leaves_the_owner_of_a_method_as_it_was():
    model = jco.nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    assert [entry.op for entry in jco.explain(model.__call__, X)] == ["batch_norm"]
    assert not model.mean[...].any()


@pytest.mark.every_case
@pytest.mark.parametrize("how", ["explained", "explained accelerated", "untraceable"])
def test_a_dropped_trace_of_an_nnx_transform_leaves_the_model_usable(how):
    """The transform ties each module that it was given to the trace around it."""

    @nnx.scan(in_axes=(None, 0), out_axes=0)
    def run(model, x):
        return model(x)

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    expected = run(model, X)
    if how == "untraceable":
        jco.accelerate(lambda x: float(run(model, x).sum()))(X)
    else:
        wrap = jco.accelerate if how == "explained accelerated" else lambda f: f
        jco.explain(wrap(lambda x: run(model, x)), X)
    assert_close(run(model, X), expected)


@pytest.mark.every_case
@pytest.mark.parametrize("has_weights", [False, True])
def test_explain_takes_back_a_lazy_layer_with_its_flag(has_weights):
    class Lazy(nnx.Module):
        def __init__(self):
            self.layers, self.is_built = nnx.List(), False

        def __call__(self, x):
            if not self.is_built:
                linear = functools.partial(nnx.Linear, 8, 8, rngs=nnx.Rngs(0))
                self.layers.append(linear() if has_weights else nnx.Sequential(jax.nn.relu))
                self.is_built = True
            return self.layers[0](x)

    model = Lazy()
    jco.explain(lambda x: model(x), X)
    assert_close(model(X), Lazy()(X))


def test_explain_leaves_alone_the_object_that_holds_a_model():
    class Owner:
        def __init__(self):
            self.model, self.calls = nnx.BatchNorm(8, rngs=nnx.Rngs(0)), 0

        def run(self, x):
            self.calls += 1
            return self.model(x)

    owner = Owner()
    jco.explain(lambda x: owner.run(x), X)
    assert owner.calls == 1
    assert not owner.model.mean[...].any()


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("base", "jit"), [(nnx.Module, nnx.jit), (eqx.Module, eqx.filter_jit), (eqx.Module, jax.jit)]
)
def test_a_jitted_method_is_accelerated(base, jit):
    class Model(base):
        @jit
        def __call__(self, x):
            return pool(x)

    assert [entry.op for entry in jco.explain(jco.accelerate(Model()), X)] == ["max_pool"]


@pytest.mark.cpu
def test_no_framework_is_imported(tmp_path):
    code = """
        import sys, jax_cudnn_ops as jco
        jco.accelerate(abs)(1.0)
        print(*{"flax", "equinox", "haiku", "keras"} & set(sys.modules))
    """
    assert run_python(code, tmp_path).split() == []

"""The models of the zoo, with and without `accelerate`: the loss, its gradients and the state."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax

import jax_cudnn_ops as jco
from benchmarks.layer import TOLERANCES
from benchmarks.measure import Case, scaled
from benchmarks.widening import in_float32
from benchmarks.zoo import MODELS


def without_biases(results) -> list[jax.Array]:
    """Before a norm or a softmax, a bias has no gradient but rounding."""
    leaves = jax.tree.leaves_with_path(results)
    return [x for path, x in leaves if "bias" not in jax.tree_util.keystr(path)]


def conditioned(path: jax.tree_util.KeyPath, weights: jax.Array) -> jax.Array:
    """As initialised, batch norms and relus magnify rounding, and a scale of 0 hides gradients."""
    name = jax.tree_util.keystr(path)
    if "BatchNorm" not in name:
        return weights
    return weights + (2 if "bias" in name else 0.1 * (weights == 0))


def model_case(name: str, model: ModuleType, scale: float) -> Case:
    @jax.jit
    def draw() -> tuple[Any, Any]:
        parameters, inputs = model.setup(jax.random.key(0), scaled(model.BATCH, scale))
        return jax.tree.map_with_path(conditioned, parameters), inputs

    plain = jax.value_and_grad(model.loss, has_aux=True)
    return Case(
        f"accelerate/{name}/{model.DTYPE}",
        draw,
        jax.value_and_grad(jco.accelerate(model.loss), has_aux=True),
        {"plain": plain},
        tolerance=TOLERANCES[model.DTYPE],
        exact=in_float32(plain) if model.DTYPE == "bfloat16" else None,
        compared=without_biases,
        implementations=["auto"],
    )


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `accelerate/model/dtype`. `scale` multiplies each batch."""
    return (model_case(name, model, scale) for name, model in MODELS.items())

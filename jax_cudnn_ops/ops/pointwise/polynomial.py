"""A sum of products of arrays: one primitive, closed under JVP and transposition.

Biases, weighted sums, squares and scalings are all of this form, and so are their derivatives.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_cudnn_ops.core import FLOATS, Backend, Context, Op, accumulator, is_linear, jvp_of
from jax_cudnn_ops.ops.common import elementwise
from jax_cudnn_ops.ops.common.shapes import with_rank
from jax_cudnn_ops.ops.reduction.primitives import broadcast_as, sum_as
from jax_cudnn_ops.runtime import Value, legacy

T = TypeVar("T")
Terms = tuple[tuple[int, ...], ...]
"""For each term, its factors as indices of operands."""

_TERMS_PER_GRAPH = 8  # cuDNN limits the nodes and tensors of a graph.


def polynomial(terms: Sequence[Sequence[Array]], dtype: np.dtype, context: Context) -> Array:
    """The sum of each term's product, broadcasting. It is rounded to `dtype` once, at the end."""
    operands, indices = _index(terms)
    if indices == ((0,),) and operands[0].dtype == dtype:
        return operands[0].astype(dtype)
    rank = max(x.ndim for x in operands)
    operands = [with_rank(as_operand(x, dtype), rank) for x in operands]
    return _polynomial(*operands, terms=indices, dtype=dtype, context=context)


def as_operand(x: Array, dtype: np.dtype) -> Array:
    """Converts what cuDNN could not read into a result of `dtype`. Floats of any width it can."""
    if x.dtype in FLOATS and dtype in FLOATS and not x.weak_type:
        return x
    return x.astype(accumulator(dtype) if x.weak_type else dtype)


def _index(terms: Sequence[Sequence[Array]]) -> tuple[list[Array], Terms]:
    """Lists each array once, so that a square reads its operand once."""
    operands = {id(x): x for term in terms for x in term}
    position = {key: index for index, key in enumerate(operands)}
    return list(operands.values()), tuple(tuple(position[id(x)] for x in term) for term in terms)


def _evaluate(
    terms: Terms, values: Sequence[T], add: Callable[[T, T], T], multiply: Callable[[T, T], T]
) -> T:
    products = (functools.reduce(multiply, (values[i] for i in term)) for term in terms)
    return functools.reduce(add, products)


def _are_narrow(operands: Sequence[Array], dtype: np.dtype) -> bool:
    return dtype in FLOATS and dtype.itemsize == 2 and all(x.dtype == dtype for x in operands)


def is_narrow_bias(addends: Sequence[Array], dtype: np.dtype) -> bool:
    """Whether this is `x + bias` in 16 bits, which one rounding gets right without float32."""
    if len(addends) != 2 or not _are_narrow(addends, dtype):
        return False
    x, bias = addends
    return x.shape == jnp.broadcast_shapes(x.shape, bias.shape)


def add_narrow_bias(x: Array, bias: Array) -> Array:
    """XLA fuses only this form into a convolution. The bias's gradient is still a float32 sum."""
    return x + jnp.broadcast_to(bias.astype(accumulator(x.dtype)), x.shape).astype(x.dtype)


@jax.custom_jvp
def _narrow_product(x: Array, y: Array) -> Array:
    """One product rounds once anyway. With casts around it, XLA splits the step's kernel in two."""
    return x * y


@functools.partial(_narrow_product.defjvp, symbolic_zeros=True)
def _narrow_product_jvp(operands: Any, tangents: Any) -> tuple[Array, Array]:
    """The derivative has sums, so it stays in float32."""
    product = functools.partial(_widened, terms=((0, 1),), dtype=operands[0].dtype)
    moving = tuple(None if isinstance(t, SymbolicZero) else t for t in tangents)
    return _narrow_product(*operands), jvp_of(product, operands, moving)[1]


def _reference(*operands: Array, terms: Terms, dtype: np.dtype) -> Array:
    if terms == ((0,), (1,)) and is_narrow_bias(operands, dtype):
        return add_narrow_bias(*operands)
    if terms == ((0, 1),) and _are_narrow(operands, dtype):
        return _narrow_product(*operands)
    return _widened(*operands, terms=terms, dtype=dtype)


def _widened(*operands: Array, terms: Terms, dtype: np.dtype) -> Array:
    wide = max([accumulator(dtype), *(x.dtype for x in operands)], key=lambda t: t.itemsize)
    values = [x.astype(wide) for x in operands]
    return _evaluate(terms, values, operator.add, operator.mul).astype(dtype)


def _on_cudnn(context: Context, *operands: Array, terms: Terms, dtype: np.dtype) -> Array:
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    wide = accumulator(dtype)

    def arrange(factors: list[Array]) -> list[Array]:
        """cuDNN broadcasts only a second input, so a term without a full factor is left to XLA."""
        factors.sort(key=lambda x: x.shape != shape)
        if factors[0].shape == shape or len(factors) == 1:
            return factors
        return [functools.reduce(operator.mul, (x.astype(wide) for x in factors))]

    products = [[operands[i] for i in term] for term in terms]
    products.sort(key=lambda factors: all(x.shape != shape for x in factors))
    if all(x.shape != shape for x in products[0]):
        products[0][0] = jnp.broadcast_to(products[0][0], shape)
    products = [arrange(factors) for factors in products]

    while len(products) > _TERMS_PER_GRAPH:
        head, tail = products[:_TERMS_PER_GRAPH], products[_TERMS_PER_GRAPH:]
        products = [[_run(context, head, wide)], *tail]
    return _run(context, products, dtype)


def _run(context: Context, products: Sequence[Sequence[Array]], dtype: np.dtype) -> Array:
    operands, terms = _index(products)

    def on_graph(*values: Value) -> Value:
        return _evaluate(terms, values, operator.add, operator.mul)

    def on_legacy(*arrays: Array) -> Array:
        add, multiply = (functools.partial(legacy.op_tensor, mode) for mode in ("add", "mul"))
        return _evaluate(terms, arrays, add, multiply)

    return elementwise.run(context, elementwise.Formula(on_graph, on_legacy), operands, dtype)


_polynomial = Op("polynomial", _reference, [Backend("cudnn", _on_cudnn)])
_polynomial.def_batch(_polynomial, broadcasts=True)


@_polynomial.def_jvp
def _product_rule(
    result: Array, operands: Any, tangents: Any, *, terms: Terms, dtype: np.dtype, context: Context
) -> Array:
    """d(a b c) = da b c + a db c + a b dc, for each term."""
    derivative = [
        [tangent, *(operands[i] for i in term[:position] + term[position + 1 :])]
        for term in terms
        for position, index in enumerate(term)
        if (tangent := tangents[index]) is not None
    ]
    return broadcast_as(polynomial(derivative, dtype, context), jax.typeof(result), context)


@_polynomial.def_transpose
def _transpose(
    cotangent: Array, operands: Any, *, terms: Terms, dtype: np.dtype, context: Context
) -> list[Array]:
    """The term `t a b` gives its linear factor `t` the cotangent `g a b`, summed to its shape."""
    if any(sum(is_linear(operands[i]) for i in term) > 1 for term in terms):
        raise ValueError(
            "Only a linear function has a transpose, and this one multiplies its inputs."
        )

    def of(index: int, target: Any) -> Array:
        others = [[operands[i] for i in term if i != index] for term in terms if index in term]
        products, wide = [[cotangent, *factors] for factors in others], dtype
        if target.shape == cotangent.shape and target.dtype in FLOATS and dtype in FLOATS:
            wide = target.dtype
        elif sum(map(len, products)) > 1:
            wide = accumulator(dtype)  # Products that go into a sum must not round or overflow.
        return sum_as(polynomial(products, wide, context), target, context)

    return [of(index, x) for index, x in enumerate(operands) if is_linear(x)]

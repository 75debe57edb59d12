"""Activation functions, alone or fused with a bias."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.core.backend import dispatch, unsupported
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.ops.common import activations as formulas
from jax_cudnn_ops.ops.pointwise import cudnn as elementwise
from jax_cudnn_ops.ops.pointwise.polynomial import as_operand, polynomial
from jax_cudnn_ops.ops.reduction.primitives import broadcast_as, sum_as
from jax_cudnn_ops.runtime import legacy
from jax_cudnn_ops.runtime.graph import Value

_REFERENCES: dict[str, Callable[[Array, Any], Array]] = {
    "relu": lambda x, _: jax.nn.relu(x),
    # As `jax.nn.relu6`, it passes no gradient at either corner.
    "clipped_relu": lambda x, ceiling: jnp.where(x >= ceiling, ceiling, jax.nn.relu(x)),
    "elu": jax.nn.elu,
    "sigmoid": lambda x, _: jax.nn.sigmoid(x),
    "tanh": lambda x, _: jnp.tanh(x),
    "silu": lambda x, _: jax.nn.silu(x),
    "gelu": lambda x, _: jax.nn.gelu(x, approximate=True),
    "softplus": lambda x, _: jax.nn.softplus(x),
    "sqrt": lambda x, _: jnp.sqrt(x),
}
_KINDS = ("identity", *_REFERENCES, "complement")  # The two affine ones are polynomials.
_DEFAULT_COEFS = {"clipped_relu": 6.0, "elu": 1.0}


def activation(
    x: ArrayLike,
    kind: str,
    *,
    coef: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Applies an activation function to each element of `x`.

    Args:
        x: any array.
        kind: `"identity"`, `"relu"`, `"clipped_relu"`, `"elu"`, `"sigmoid"`, `"tanh"`, `"silu"`,
            `"gelu"` (the tanh form), `"softplus"`, `"sqrt"` or `"complement"` (`1 - x`).
        coef: the ceiling of `"clipped_relu"` (6) or the alpha of `"elu"` (1). A traced one is
            differentiable, and runs on XLA.

    Examples:
        >>> print(jco.activation(jnp.array([-1.0, 2.0, 9.0]), "clipped_relu"))
        [0. 2. 6.]
    """
    x = arguments.array("activation", "x", x)
    function = Activation.parse("activation", "kind", kind, coef)
    dtype = function.result_dtype(x.dtype)

    def objection() -> str | None:
        if kind in ("elu", "tanh", "complement"):
            return f"cuDNN is slower than XLA for {kind}"
        return function.limit() or elementwise.objection([x], dtype)

    compute = functools.partial(function.apply, [x], dtype)
    return dispatch("activation", compute, [x], implementation, objection)


def custom_activation(
    fn: Callable[[Array], Array],
    derivative: Callable[[Array], Array],
    *,
    implementation: Implementation | None = None,
) -> Callable[..., Array]:
    """Returns an elementwise op that computes `fn(x)` and has the slope `derivative(x)`.

    Where the slope is not finite, no gradient passes. The op always runs on XLA.

    Examples:
        >>> root = jco.custom_activation(jnp.sqrt, lambda x: 0.5 / jnp.sqrt(x))
        >>> print(jax.grad(root)(4.0), jax.grad(root)(0.0))
        0.25 0.0
    """
    op = "custom_activation"
    for name, value in (("fn", fn), ("derivative", derivative)):
        if not callable(value):
            raise TypeError(f"{op}: {name} must be a function, got {value!r}. Pass one of x.")

    @jax.custom_jvp
    def function(x: Array) -> Array:
        y = jnp.asarray(fn(x))
        if y.shape != x.shape:
            raise ValueError(
                f"{op}: fn must keep the shape of x {x.shape}, got {y.shape}. Make it elementwise."
            )
        return y

    @function.defjvp
    def _(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        (x,), (tangent,) = primals, tangents
        y, slope = function(x), derivative(lax.stop_gradient(x))
        if jnp.shape(slope) not in ((), x.shape):
            raise ValueError(
                f"{op}: derivative must keep the shape of x {x.shape}, got {jnp.shape(slope)}. "
                "Make it elementwise."
            )
        # Masking the argument too keeps NaN out of the second derivative.
        finite = jnp.isfinite(slope)
        slope = jnp.where(finite, derivative(jnp.where(finite, x, lax.stop_gradient(x))), 0)
        return y, (jnp.where(finite, tangent, 0) * slope).astype(y.dtype)

    def apply(x: ArrayLike, *, implementation: Implementation | None = implementation) -> Array:
        x = arguments.inexact(arguments.array(op, "x", x))
        if implementation == "cudnn":
            raise unsupported(op, "cuDNN cannot run a Python function")
        return dispatch(
            op, lambda _: function(x), [x], implementation or "auto", lambda: "always XLA"
        )

    return apply


@dataclasses.dataclass(frozen=True)
class Activation:
    """A checked activation. It is a primitive's parameter unless its `coef` is traced."""

    kind: str
    coef: float | Array

    @classmethod
    def parse(cls, op: str, name: str, kind: Any, coef: Any = None) -> "Activation":
        arguments.choice(op, name, kind, _KINDS)
        if coef is None:
            return cls(kind, _DEFAULT_COEFS.get(kind, 0.0))
        if kind not in _DEFAULT_COEFS:
            raise ValueError(
                f'{op}: coef must go with "clipped_relu" or "elu", got {kind!r}. Leave it out.'
            )
        traced = arguments.scalar(op, "coef", coef)
        if isinstance(coef, jax.core.Tracer):
            return cls(kind, traced)
        if kind == "clipped_relu" and not float(coef) >= 0:
            raise ValueError(f"{op}: coef must not be negative, got {coef}. Pass the ceiling.")
        return cls(kind, float(coef))

    @classmethod
    def after(cls, op: str, kind: Any) -> "Activation":
        """From another op's `activation=`."""
        return cls.parse(op, "activation", "identity" if kind is None else kind)

    def result_dtype(self, dtype: np.dtype) -> np.dtype:
        if self.kind == "identity":
            return dtype
        if self.kind in ("relu", "complement"):
            return jnp.result_type(dtype, 1)
        return arguments.inexact_dtype(dtype)

    def limit(self) -> str | None:
        if isinstance(self.coef, float) and abs(self.coef) < 1e38:
            return None
        return "cuDNN takes coef as a finite constant"

    def apply(self, addends: Sequence[Array], dtype: np.dtype, options: Options) -> Array:
        """Activates the sum of `addends`, which have one rank and broadcast to the first."""
        if self.kind == "identity":
            return polynomial([[x] for x in addends], dtype, options)
        if self.kind == "complement":
            terms = [[x, jnp.asarray(-1)] for x in addends]
            return polynomial([*terms, [jnp.asarray(1)]], dtype, options)
        if options.implementation != "xla" and (limit := self.limit()):
            raise UnsupportedError(limit)
        operands = [as_operand(x, dtype) for x in addends]
        return _activate(*operands, function=self, dtype=dtype, options=options)

    @property
    def is_read_off_its_result(self) -> bool:
        """Whether `tangent` serves."""
        return self.kind in ("identity", "relu")

    def tangent(self, result: Array, tangents: Sequence[Array], options: Options) -> Array:
        """The tangent of `apply`, given those of its addends."""
        tangent = _total_tangent(result, tangents, options)
        if self.kind == "identity":
            return tangent
        return _gradient(tangent, result, function=self, dtype=result.dtype, options=options)

    def on_graph(self, x: Value) -> Value:
        if self.kind == "complement":
            return x * -1 + 1
        return (
            x if self.kind == "identity" else formulas.graph_value(self.kind, float(self.coef), x)
        )

    def __call__(self, x: Array) -> Array:
        coef = self.coef.astype(x.dtype) if isinstance(self.coef, Array) else self.coef
        return _REFERENCES[self.kind](x, coef)


def _argument(addends: Sequence[Array], dtype: np.dtype) -> Array:
    return functools.reduce(operator.add, (x.astype(accumulator(dtype)) for x in addends))


def _reference(*addends: Array, function: Activation, dtype: np.dtype) -> Array:
    return function(_argument(addends, dtype)).astype(dtype)


def _gradient_reference(
    tangent: Array, *addends: Array, function: Activation, dtype: np.dtype
) -> Array:
    x, tangent = jnp.broadcast_arrays(_argument(addends, dtype), _argument([tangent], dtype))
    return jax.jvp(function, [x], [tangent])[1].astype(dtype)


def _formula(
    function: Activation,
    graph_form: Callable[..., Value],
    legacy_form: Callable[..., Array],
    addends: int,
) -> elementwise.Formula:
    """Adds its first `addends` operands, and gives the sum and any others to the forms."""

    def evaluate(form: Callable[..., Any], add: Callable[..., Any], *values: Any) -> Any:
        x = functools.reduce(add, values[:addends])
        return form(function.kind, function.coef, x, *values[addends:])

    return elementwise.Formula(
        functools.partial(evaluate, graph_form, operator.add),
        functools.partial(evaluate, legacy_form, functools.partial(legacy.op_tensor, "add")),
    )


def _route(
    context: Context, x: Array, *biases: Array, function: Activation, dtype: np.dtype
) -> Array:
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, *(b.shape for b in biases)))
    formula = _formula(function, formulas.graph_value, formulas.legacy_value, 1 + len(biases))
    return elementwise.run(context, formula, [x, *biases], dtype)


def _gradient_route(
    context: Context,
    tangent: Array,
    x: Array,
    *biases: Array,
    function: Activation,
    dtype: np.dtype,
) -> Array:
    x, tangent, *_ = jnp.broadcast_arrays(x, tangent, *biases)
    formula = _formula(function, formulas.graph_gradient, formulas.legacy_gradient, 1 + len(biases))
    return elementwise.run(context, formula, [x, *biases, tangent], dtype)


_activate = Op("activation", _reference, _route)
_activate.def_batch(_activate, broadcasts=True)

# Scales a tangent by the slope. Its JVP, the second derivative, comes from the reference.
_gradient = Op("activation_gradient", _gradient_reference, _gradient_route)
_gradient.def_batch(_gradient, broadcasts=True)


def _total_tangent(result: Array, tangents: Sequence[Array | None], options: Options) -> Array:
    tangent = polynomial([[t] for t in tangents if t is not None], result.dtype, options)
    return broadcast_as(tangent, jax.typeof(result), options)


@_activate.def_jvp
def _jvp(
    result: Array, addends: Sequence[Array], tangents: Sequence[Array | None], **params: Any
) -> Array:
    # The next layer keeps the result anyway.
    at = [result] if params["function"].is_read_off_its_result else addends
    return _gradient(_total_tangent(result, tangents, params["options"]), *at, **params)


@_gradient.def_transpose
def _transpose(cotangent: Array, operands: Sequence[Any], index: int, **params: Any) -> Array:
    return sum_as(_gradient(cotangent, *operands[1:], **params), operands[0], params["options"])

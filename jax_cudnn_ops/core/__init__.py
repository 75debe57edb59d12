"""What JAX needs: primitives, derivatives, sharding, options and the choice of a backend."""

# ruff: noqa: F401
from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.backend import XLA, Backend, Context, Need, choose, walk
from jax_cudnn_ops.core.batch_axes import BatchAxes
from jax_cudnn_ops.core.batch_op import BatchOp
from jax_cudnn_ops.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.functions import jvp_of, type_of
from jax_cudnn_ops.core.primitive import AnyDtypeOp, Op, is_linear, linear_op, saveable, spread
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.core.vjp import CustomVjp, Saved

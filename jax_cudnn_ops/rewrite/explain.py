"""`explain`: traces a call for its records, and leaves the caller's arrays as they were."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

from jax_cudnn_ops.core.explanation import Explanation, trace_with_records
from jax_cudnn_ops.rewrite import frameworks
from jax_cudnn_ops.rewrite.heap import Snapshot, is_tracer_of


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which implementation each op in a call of `f` takes on a GPU, without running it.

    Args:
        f: any function that JAX can trace. The answer is for `jax.jit(f)`, and given a gradient,
            for both passes. A jitted function inside it is listed once for each set of shapes that
            it is called with.
        *args: its arguments. A `jax.ShapeDtypeStruct` may stand for an array.
        **kwargs: its keywords.

    Returns:
        A printable sequence. Each entry has `.op`, `.shapes`, `.implementation`, `.reason` and
        `.source`, which is the `file:line` of the call in your program.

    Examples:
        >>> x = jax.ShapeDtypeStruct((2048, 2, 8), "bfloat16")
        >>> (entry,) = jco.explain(jco.dot_product_attention, x, x, x)
        >>> entry.op, entry.shapes, entry.implementation
        ('dot_product_attention', ((2048, 2, 8), (2048, 2, 8)), 'cudnn')
    """
    whole, arrays = (f, args, kwargs), list[Any]()
    _map_arrays(arrays.append, whole)
    before, outer = Snapshot([whole, *frameworks.ambient_state()]), find_top_trace(())

    def call(*traced: jax.Array) -> list[jax.Array]:
        remaining = iter(traced)
        g, given, named = _map_arrays(lambda _: next(remaining), whole)
        inner = find_top_trace(())
        try:
            with frameworks.sharing(before, outer):
                return [x for x in Snapshot([g(*given, **named)]) if is_tracer_of(inner, x)]
        finally:
            before.undo(inner, frameworks.models(before))

    records = trace_with_records(call, *arrays)
    # JAX and Flax may trace a loop's body twice, and drop the first trace.
    live = {(r.op, r.shapes) for r in records if r.taken}
    return Explanation(r.decision() for r in records if r.taken or (r.op, r.shapes) not in live)


def _map_arrays(change: Callable[[Any], Any], tree: Any) -> Any:
    """Unlike `jax.tree.map`, it keeps the order of a dict's keys."""

    def on_leaf(x: Any) -> Any:
        if type(x) is dict:
            return {key: _map_arrays(change, item) for key, item in x.items()}
        return change(x) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct) else x

    return jax.tree.map(on_leaf, tree, is_leaf=lambda x: type(x) is dict)

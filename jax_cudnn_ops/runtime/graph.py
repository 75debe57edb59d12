"""A cuDNN graph as plain data, which `xla_ffi/cudnn/graph.cc` builds and runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax_cudnn_ops.core import Options
from jax_cudnn_ops.runtime import grid
from jax_cudnn_ops.runtime.program import Step, View


class Graph:
    """Nodes over input views."""

    def __init__(self, *views: View) -> None:
        self._views = views
        self._nodes: list[dict[str, Any]] = []
        self._count = len(views)
        self.inputs = [Value(self, index) for index in range(len(views))]

    def add(self, op: str, inputs: Sequence["Value | float"], **attributes: Any) -> "Value":
        return self.add_many(op, inputs, 1, **attributes)[0]

    def add_many(
        self, op: str, inputs: Sequence["Value | float"], results: int, **attributes: Any
    ) -> list["Value"]:
        values = [x if isinstance(x, Value) else self.add("constant", [], value=x) for x in inputs]
        self._nodes.append({"op": op, "inputs": [x.index for x in values], **attributes})
        self._count += results
        return [Value(self, index) for index in range(self._count - results, self._count)]

    def step(
        self,
        values: Sequence["Value"],
        views: Sequence[View],
        options: Options,
        *,
        exclude: Sequence[str] = (),
        **parameters: Any,
    ) -> Step:
        """One launch that writes each value to its view, by a plan with no note in `exclude`."""
        notes = [*exclude, "NONDETERMINISTIC"] if options.deterministic else exclude
        graph = {"nodes": self._nodes, "outputs": [x.index for x in values], "exclude": notes}
        return Step("graph", [*self._views, *views], graph | parameters)

    def store(
        self, value: "Value", view: View, options: Options, *, exact: bool = False
    ) -> list[Step]:
        """The steps that write `value` to `view`. If `exact`, a plan in TF32 is refused."""
        if value.index < len(self._views):
            value = value.apply("IDENTITY")
        whole = self.step([value], [view], options, exact=exact)
        is_pointwise = all(node["op"] in ("constant", "pointwise") for node in self._nodes)
        arrange = grid.pointwise if is_pointwise else grid.batches
        return [dataclasses.replace(whole, views=views) for views in arrange(whole.views)]


@dataclasses.dataclass(frozen=True)
class Value:
    """An input or the float32 result of a node. Only a right-hand operand may broadcast."""

    graph: Graph
    index: int

    def apply(self, mode: str, *others: "Value | float", **attributes: Any) -> "Value":
        """A pointwise node. `mode` is a `CUDNN_POINTWISE_` name without that prefix."""
        return self.graph.add("pointwise", [self, *others], mode=mode, **attributes)

    def __add__(self, other: "Value | float") -> "Value":
        return self.apply("ADD", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.apply("MUL", other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self.apply("CMP_LT", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self.apply("CMP_GT", other)

    def __matmul__(self, other: "Value") -> "Value":
        return self.graph.add("matmul", [self, other])


def where(condition: Value, x: Value, y: Value | float) -> Value:
    return x.apply("BINARY_SELECT", y, condition)


def extreme(kind: str, values: Sequence[Value]) -> Value:
    """The `"min"` or `"max"` of `values`, and NaN if any is. cuDNN's own modes drop NaN."""
    first, *rest = values
    result = functools.reduce(lambda a, b: a.apply(kind.upper(), b), values)
    # A sum of squares is NaN only if a term is.
    witness = functools.reduce(lambda a, b: a.apply("ADD_SQUARE", b), rest, first * first)
    return where(witness.apply("CMP_NEQ", witness), witness, result)

"""Writes a plan as the C++ class `Body`, which `scan_elementwise.cu` and `scan_cell.cu` run.

    Start(matrix, row, unit, is_real)   finds the thread's place, and reads the initial carry
    Load(t), Prefetch(t)                read a step's `Inputs`, or bring them into L2
    Prepare(inputs)                     computes all that is `Known` without the carry
    Step(t, known, meanwhile)           advances the carry, and writes the step's outputs
    Finish()                            writes the last carry and the totals

A cell calls `meanwhile` while it waits for the other blocks.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_cudnn_ops.core import BFLOAT16, FLOAT16, Shape, accumulator
from jax_cudnn_ops.ops.scan import indices, operations, scalars
from jax_cudnn_ops.ops.scan.cells import Division
from jax_cudnn_ops.ops.scan.graph import Kind
from jax_cudnn_ops.ops.scan.indices import Affine, Index, Lane
from jax_cudnn_ops.ops.scan.plan import Output, Plan, When
from jax_cudnn_ops.ops.scan.scalars import Node
from jax_cudnn_ops.runtime import kernels
from jax_cudnn_ops.runtime.program import packed_strides

_WRAPPING = {*operations.SUMS, "integer_pow", "mul", "neg", "square", "sub"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An argument of the kernel, as one device has it."""

    name: str
    shape: Shape
    dtype: np.dtype
    steps_axis: int | None

    def at(self, index: Index, partial: tuple[Lane, int] | None = None) -> str:
        strides, terms = list(packed_strides(self.shape)), []
        if self.steps_axis is not None:
            terms.append(f"t * {strides.pop(self.steps_axis)}LL")
        place = sum(map(Affine.__mul__, index, strides), Affine())
        for lane, factor in place.terms:
            divisor = f" / {partial[1]}" if partial and partial[0] == lane else ""
            terms.append(f"lane{lane.number}{divisor} * {factor}")
        return f"{self.name}[{' + '.join([*terms, str(place.offset)])}]"


def _type(x: Any) -> str:
    """Registers hold a 16-bit float as a `float`, rounded."""
    return kernels.TYPES[accumulator(x.dtype).name]


def _name(node: Node) -> str:
    return f"v{node.number}"


def _rounded(text: str, dtype: np.dtype) -> str:
    return f"Rounded<{kernels.TYPES[dtype.name]}>({text})" if dtype in (BFLOAT16, FLOAT16) else text


def _literal(number: Any) -> str:
    if number.dtype.kind == "c":
        return f"{{{_literal(number.real)}, {_literal(number.imag)}}}"
    if number.dtype.kind in "biu":
        return f"{int(number) % 2**64}ULL"
    number = number.astype(accumulator(number.dtype))
    bits, suffix = int(number.view(f"u{number.itemsize}")), "U" if number.itemsize == 4 else "ULL"
    return f"BitCast<{_type(number)}>({bits:#x}{suffix})"


def _expression(node: Node) -> str:
    operands = list(map(_name, node.operands))
    if node.op == "constant":
        return _literal(np.frombuffer(node.detail, node.dtype)[0])
    if node.op == "shuffle":
        return f"Shuffle({operands[0]}, {node.detail})"
    if node.op == "tanh" and node.dtype == BFLOAT16:
        return _rounded(f"CoarseTanh({operands[0]})", node.dtype)
    if node.dtype.kind in "iu" and node.op in _WRAPPING:
        operands = [f"Unsigned({x})" for x in operands]
    fields = dict(type=_type(node), detail=node.detail, all=", ".join(operands))
    return _rounded(operations.ELEMENTWISE[node.op].format(*operands, **fields), node.dtype)


def _assign(node: Node, text: str | None = None) -> str:
    text = text or _expression(node)
    cast = f"{_type(node)}{text}" if text[0] == "{" else f"static_cast<{_type(node)}>({text})"
    return f"{_name(node)} = {cast};"


def _declare(nodes: Iterable[Node]) -> list[str]:
    return [f"{_type(node)} {_name(node)} = {{}};" for node in nodes]


def _block(head: str, lines: Iterable[str], end: str = "") -> list[str]:
    return [f"{head} {{", *lines, f"}}{end}"]


def _method(signature: str, lines: Iterable[str]) -> list[str]:
    return _block(f"__forceinline__ {signature}", lines)


@dataclasses.dataclass
class Body:
    """Attributes:
    plan: what a thread does.
    tensors: for each of the plan's inputs, and then for each of its outputs.
    sizes: of the lanes on one device.
    division: of a cell. Each stage has two more tensors between those: its weights and board.
    """

    plan: Plan
    tensors: Mapping[Any, Tensor]
    sizes: Mapping[Lane, int]
    division: Division | None

    def __post_init__(self) -> None:
        plan = self.plan
        self._fixed = [x for x in plan.nodes if x.kind <= Kind.FIXED]
        self._stepwise = [x for x in plan.nodes if x.kind == Kind.STEPWISE]
        self._recurrent = [x for x in plan.nodes if x.kind == Kind.RECURRENT]
        self._loads = [x for x in self._stepwise if x.op == "load"]
        self._stages = self.division.cell.stages if self.division else []
        elements = [(y, *element) for y in plan.outputs.values() for element in y.elements]
        self._writes = {when: [each for each in elements if each[0].when == when] for when in When}
        read = {*(x for y in self._recurrent for x in y.operands), *plan.registers.values()}
        read |= {node for *_, node in elements}
        self._known = [x for x in self._stepwise if x in read]

    def __str__(self) -> str:
        def parameter(x: Tensor, const: str) -> tuple[str, str]:
            return f"Tensor<{const}{kernels.TYPES[x.dtype.name]}>", x.name

        parameters = [parameter(self.tensors[x], "const ") for x in self.plan.inputs]
        for n, stage in enumerate(self._stages):
            parameters.append((f"Tensor<const {kernels.TYPES[stage.dtype.name]}>", f"weights{n}"))
        parameters += [("Tensor<unsigned char>", f"board{n}") for n in range(len(self._stages))]
        parameters += [parameter(self.tensors[y], "") for y in self.plan.outputs.values()]
        members = [
            *(f"{kind} {name};" for kind, name in parameters),
            "bool is_real, has_cell;",
            *(f"long long lane{lane.number};" for lane in self.plan.lanes),
            *_declare(self._fixed),
            *(f"{_type(x)} carry{x.number};" for x in self.plan.registers),
            *(f"{_type(x)} total{n};" for n, (*_, x) in enumerate(self._writes[When.TOTAL])),
        ]
        methods = [*self._start(), *self._inputs(), *self._step(), *self._finish(), *self._cell()]
        return "\n".join(
            [
                f"#define PARAMETERS {', '.join(map(' '.join, parameters))}",
                f"#define ARGUMENTS {', '.join(name for _, name in parameters)}",
                *_block("struct Body", [*members, *methods], ";"),
            ]
        )

    def _read(self, node: Node) -> str:
        value, index = node.detail
        return self.tensors[value].at(index)

    def _write(self, output: Output, index: Index, text: str) -> str:
        """Of the threads that have the same element, the first writes it."""
        used = indices.lanes_of(index)
        tests = [
            "is_real",
            *(f"lane{lane.number} == 0" for lane in self.plan.lanes if lane not in used),
        ]
        tests += (
            [f"lane{output.partial[0].number} % {output.partial[1]} == 0"] if output.partial else []
        )
        return f"if ({' && '.join(tests)}) Write({self.tensors[output].at(index, output.partial)}, {text});"

    def _start(self) -> list[str]:
        cell = self.division and self.division.cell
        digits = (
            {"matrix": cell.matrix_lanes, "row": cell.row_lanes, "unit": [cell.unit]}
            if cell
            else {"row": self.plan.lanes}
        )
        lines = [
            f"lane{lane.number} = TakeDigit<{self.sizes[lane]}>({number});"
            for number, lanes in digits.items()
            for lane in reversed(lanes)
            if lane in self.plan.lanes
        ]
        lines += [
            _assign(x, f"Read({self._read(x)})" if x.op == "load" else None) for x in self._fixed
        ]
        lines += [f"carry{x.number} = Read({self._read(x)});" for x in self.plan.registers]
        lines += [f"total{n} = {{}};" for n in range(len(self._writes[When.TOTAL]))]
        return _method("void Start(long long matrix, long long row, int unit)", lines)

    def _inputs(self) -> Iterator[str]:
        loads = self._loads
        yield from _block(
            "struct Inputs", (f"{kernels.TYPES[x.dtype.name]} {_name(x)};" for x in loads), ";"
        )
        yield from _block("struct Known", (f"{_type(x)} {_name(x)};" for x in self._known), ";")
        yield from _method(
            "Inputs Load(int t) const", [f"return {{{', '.join(map(self._read, loads))}}};"]
        )
        yield from _method(
            "void Prefetch(int t) const", (f"PrefetchToL2(&{self._read(x)});" for x in loads)
        )
        lines = [
            _assign(x, f"Read(inputs.{_name(x)})" if x.op == "load" else None)
            for x in self._stepwise
        ]
        result = f"return {{{', '.join(map(_name, self._known))}}};"
        yield from _method(
            "Known Prepare(const Inputs& inputs) const", [*_declare(self._stepwise), *lines, result]
        )

    def _step(self) -> list[str]:
        """Each stage's operands go out as early as they can, and other work fills the wait."""
        lines = [*_declare([*self._known, *self._recurrent])]
        lines += [f"{_name(x)} = known.{_name(x)};" for x in self._known]
        lines += [f"{_name(x)} = carry{x.number};" for x in self.plan.registers]
        done = {*self._fixed, *self._stepwise, *self.plan.registers}
        waiting = [
            (node, self._write(y, index, _name(node)))
            for y, index, node in self._writes[When.EACH_STEP]
        ]
        waiting += [
            (x, f"total{n} = total{n} + {_name(x)};")
            for n, (*_, x) in enumerate(self._writes[When.TOTAL])
        ]

        def compute(nodes: Sequence[Node], *, writes: bool) -> list[str]:
            found = []
            for node in nodes:
                if node not in done and node.op != "product" and done.issuperset(node.operands):
                    found.append(_assign(node))
                    done.add(node)
            if writes:
                found += [line for node, line in waiting if node in done]
                waiting[:] = [(node, line) for node, line in waiting if node not in done]
            return _block("if (has_cell)", found)

        for n, stage in enumerate(self._stages):
            lines += compute(scalars.reachable(stage.operands), writes=False)
            lines.append(f"stage{n}.Send({{{', '.join(map(_name, stage.operands))}}});")
            lines += [*compute(self._recurrent, writes=True), *["meanwhile();"] * (n == 0)]
            lines.append(f"const auto sums{n} = stage{n}.Receive();")
            lines += [
                _assign(y, _rounded(f"sums{n}.at[{i}]", y.dtype))
                for i, y in enumerate(stage.products)
            ]
            done.update(stage.products)
        lines += compute(self._recurrent, writes=True)
        lines += [f"carry{x.number} = {_name(y)};" for x, y in self.plan.registers.items()]
        return [
            "template <typename F>",
            *_method("void Step(int t, const Known& known, F meanwhile)", lines),
        ]

    def _finish(self) -> list[str]:
        lines = [
            self._write(y, index, f"carry{x.number}") for y, index, x in self._writes[When.LAST]
        ]
        lines += [
            self._write(y, index, f"total{n}")
            for n, (y, index, _) in enumerate(self._writes[When.TOTAL])
        ]
        return _method("void Finish()", lines)

    def _cell(self) -> Iterator[str]:
        if not self.division:
            return
        numbers = range(len(self._stages))
        for n, stage in enumerate(self._stages):
            exchange, _, inputs, splits = self.division.tiling(stage)
            shape = len(stage.operands), len(stage.products), inputs, splits, int(stage.is_exact)
            yield f"{exchange}<{kernels.TYPES[stage.dtype.name]}, {', '.join(map(str, shape))}> stage{n};"
        yield from _block(
            "struct Shared", (f"decltype(stage{n})::Shared of{n};" for n in numbers), ";"
        )
        visits = (
            f"f(stage{n}, shared.of{n}, weights{n}.data(), board{n}.data());" for n in numbers
        )
        yield "template <typename F>"
        yield from _method("void ForEachStage(Shared& shared, F f)", visits)

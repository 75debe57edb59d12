"""Writes a plan as the C++ class `Body`, which `scan_elementwise.cu` and `scan_cell.cu` run.

    Start(matrix, row, unit)            finds the thread's place, and reads the initial carry
    Load(t), Prefetch(t)                read a step's `Inputs`, or bring them into L2
    Prepare(inputs)                     computes all that is `Known` without the carry
    Step(t, known, meanwhile)           advances the carry, and writes the step's outputs
    Flush(t)                            writes those outputs that `Step` has put off
    Finish()                            writes the last carry and the totals

A cell calls `meanwhile` while it waits for the other blocks. What it computes after its last wait
it puts off, so that the next step's operands go out first.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_cudnn_ops.core import BFLOAT16, FLOAT16, accumulator
from jax_cudnn_ops.ops.scan import indices, operations, scalars
from jax_cudnn_ops.ops.scan.cells import Cell
from jax_cudnn_ops.ops.scan.division import Division
from jax_cudnn_ops.ops.scan.graph import Kind
from jax_cudnn_ops.ops.scan.indices import Affine, Index, Lane
from jax_cudnn_ops.ops.scan.plan import Output, Plan, When
from jax_cudnn_ops.ops.scan.scalars import Node
from jax_cudnn_ops.ops.scan.tensors import Layout
from jax_cudnn_ops.runtime import kernels
from jax_cudnn_ops.runtime.program import packed_strides

_WRAPPING = {
    *operations.SUMS,
    "fmuladd",
    "integer_pow",
    "mul",
    "neg",
    "polynomial",
    "square",
    "sub",
}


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
    if node.op == "tanh" and (node.detail or node.dtype == BFLOAT16):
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


def _stored(x: Any) -> str:
    return kernels.TYPES[x.dtype.name]


class Body:
    """Its `str` is the source.

    The kernel's arguments are the plan's inputs, each stage's weights, each stage's board, and the
    plan's outputs.
    """

    def __init__(
        self, plan: Plan, layout: Layout, cell: Cell | None = None, division: Division | None = None
    ) -> None:
        self.plan, self.cell, self.division = plan, cell, division
        self.tensors, self.sizes = layout.tensors, layout.sizes
        self._fixed = [x for x in plan.nodes if x.kind <= Kind.FIXED]
        self._stepwise = [x for x in plan.nodes if x.kind == Kind.STEPWISE]
        self._recurrent = [x for x in plan.nodes if x.kind == Kind.RECURRENT]
        self._stages = cell.stages if cell else []
        elements = [(y, *element) for y in plan.written for element in y.elements]
        self._writes = {when: [each for each in elements if each[0].when == when] for when in When}
        self._totals = list(dict.fromkeys(node for *_, node in self._writes[When.TOTAL]))
        read = {*(x for y in self._recurrent for x in y.operands), *plan.registers.values()}
        read |= {node for *_, node in elements}
        self._known = [x for x in self._stepwise if x in read]
        # The methods add to these. A pointer leaves one instruction for each address in a step.
        self._pointers: dict[str, str] = {}
        self._late: list[Node] = []

    def __str__(self) -> str:
        inputs, stages = map(self.tensors.get, self.plan.inputs), list(enumerate(self._stages))
        parameters = {x.name: f"const {_stored(x)}" for x in inputs if x}
        parameters |= {f"weights{n}": f"const {_stored(stage)}" for n, stage in stages}
        parameters |= {f"board{n}": "unsigned char" for n, _ in stages}
        parameters |= {self.tensors[y].name: _stored(y) for y in self.plan.written}
        declared = [f"Tensor<{kind}> {name}" for name, kind in parameters.items()]
        methods = [*self._inputs(), *self._step(), *self._finish(), *self._start(), *self._cell()]
        members = [
            *(f"{each};" for each in declared),
            "bool is_real, has_cell;",
            *(f"long long lane{lane.number};" for lane in self.plan.lanes),
            *(f"decltype({place}) {name};" for place, name in self._pointers.items()),
            *_declare(self._fixed),
            *(f"{_type(x)} carry{x.number};" for x in self.plan.registers),
            *(f"{_type(x)} total{x.number};" for x in self._totals),
            *(f"{_type(x)} late{x.number};" for x in self._late),
        ]
        macros = (
            f"#define PARAMETERS {', '.join(declared)}",
            f"#define ARGUMENTS {', '.join(parameters)}",
        )
        return "\n".join([*macros, *_block("struct Body", [*members, *methods], ";")])

    def _element(self, key: Any, index: Index, partial: tuple[Lane, int] | None = None) -> str:
        tensor = self.tensors[key]
        strides = list(packed_strides(tensor.shape))
        step = None if tensor.steps_axis is None else strides.pop(tensor.steps_axis)
        place, terms = sum(map(Affine.__mul__, index, strides), Affine()), ["0"]
        for lane, factor in place.terms:
            divisor = f" / {partial[1]}" if partial and partial[0] == lane else ""
            terms.append(f"lane{lane.number}{divisor} * {factor}")
        if step is None:
            return f"{tensor.name}[{' + '.join(terms)} + {place.offset}]"
        pointer = f"{tensor.name} + ({' + '.join(terms)})"
        name = self._pointers.setdefault(pointer, f"at{len(self._pointers)}")
        return f"({name} + t * {step}LL)[{place.offset}]"

    def _read(self, node: Node) -> str:
        return self._element(*node.detail)

    def _write(self, output: Output, index: Index, text: str) -> str:
        """Of the threads that have the same element, the first writes it."""
        spare = [lane for lane in self.plan.lanes if lane not in indices.lanes_of(index)]
        tests = ["is_real", *(f"lane{lane.number} == 0" for lane in spare)]
        if output.partial:
            tests.append(f"lane{output.partial[0].number} % {output.partial[1]} == 0")
        place = self._element(output, index, output.partial)
        return f"if ({' && '.join(tests)}) Write({place}, {text});"

    def _start(self) -> Iterator[str]:
        digits: dict[str, Sequence[Lane]] = {"row": self.plan.lanes}
        if cell := self.cell:
            digits = {"matrix": cell.matrix_lanes, "row": cell.row_lanes, "unit": [cell.unit]}
        lines = [
            f"lane{lane.number} = TakeDigit<{self.sizes[lane]}>({number});"
            for number, lanes in digits.items()
            for lane in reversed(lanes)
        ]
        lines += [f"{name} = Opaque({place});" for place, name in self._pointers.items()]
        for x in self._fixed:
            lines.append(_assign(x, f"Read({self._read(x)})" if x.op == "load" else None))
        lines += [f"carry{x.number} = Read({self._read(x)});" for x in self.plan.registers]
        lines += [f"total{x.number} = {{}};" for x in self._totals]
        yield from _method("void Start(long long matrix, long long row, int unit)", lines)

    def _inputs(self) -> Iterator[str]:
        loads = {x: self._read(x) for x in self._stepwise if x.op == "load"}
        yield from _block("struct Inputs", (f"{_stored(x)} {_name(x)};" for x in loads), ";")
        yield from _block("struct Known", (f"{_type(x)} {_name(x)};" for x in self._known), ";")
        yield from _method("Inputs Load(int t) const", [f"return {{{', '.join(loads.values())}}};"])
        prefetches = (f"PrefetchToL2(&{place});" for place in loads.values())
        yield from _method("void Prefetch(int t) const", prefetches)
        lines = _declare(self._stepwise)
        for x in self._stepwise:
            lines.append(_assign(x, f"Read(inputs.{_name(x)})" if x in loads else None))
        lines += [
            f"Settle({_name(x)});" for x in self._known if self._stages and _type(x) == "float"
        ]
        lines.append(f"return {{{', '.join(map(_name, self._known))}}};")
        yield from _method("Known Prepare(const Inputs& inputs) const", lines)

    def _step(self) -> Iterator[str]:
        """Each stage's operands go out as early as they can, and other work fills the wait."""
        done = {*self._fixed, *self._stepwise, *self.plan.registers}
        writes = list(self._writes[When.EACH_STEP])

        def compute(nodes: Sequence[Node]) -> Iterator[str]:
            for node in nodes:
                if node not in done and node.op != "product" and done.issuperset(node.operands):
                    done.add(node)
                    yield _assign(node)

        def write() -> list[str]:
            ready = [self._write(y, index, _name(x)) for y, index, x in writes if x in done]
            writes[:] = [each for each in writes if each[2] not in done]
            return ready

        lines = _declare([*self._known, *self._recurrent])
        lines += [f"{_name(x)} = known.{_name(x)};" for x in self._known]
        lines += [f"{_name(x)} = carry{x.number};" for x in self.plan.registers]
        for n, stage in enumerate(self._stages):
            lines += _block("if (has_cell)", compute(scalars.reachable(stage.operands)))
            lines.append(f"stage{n}.Send({{{', '.join(map(_name, stage.operands))}}});")
            others = [*compute(self._recurrent), *write(), *["meanwhile();"] * (n == 0)]
            lines += [*_block("if (has_cell)", others), f"const auto sums{n} = stage{n}.Receive();"]
            for i, y in enumerate(stage.products):
                lines.append(_assign(y, _rounded(f"sums{n}.at[{i}]", y.dtype)))
            done.update(stage.products)
        last = [*compute(self._recurrent), *([] if self._stages else write())]
        self._late += dict.fromkeys(node for *_, node in writes)
        last += [f"late{x.number} = {_name(x)};" for x in self._late]
        last += [f"total{x.number} = total{x.number} + {_name(x)};" for x in self._totals]
        last += [f"carry{x.number} = {_name(y)};" for x, y in self.plan.registers.items()]
        yield "template <typename F>"
        signature = "void Step(int t, const Known& known, F meanwhile)"
        yield from _method(signature, [*lines, *_block("if (has_cell)", last)])
        late = (self._write(y, index, f"late{x.number}") for y, index, x in writes)
        yield from _method("void Flush(int t)", late)

    def _finish(self) -> Iterator[str]:
        lines = (
            self._write(y, index, f"{name}{x.number}")
            for when, name in [(When.LAST, "carry"), (When.TOTAL, "total")]
            for y, index, x in self._writes[when]
        )
        yield from _method("void Finish()", lines)

    def _cell(self) -> Iterator[str]:
        if not self.division:
            return
        numbers = range(len(self._stages))
        for n, stage in enumerate(self._stages):
            exchange, _, inputs, splits = self.division.tiling(stage.shape)
            shape = len(stage.operands), len(stage.products), inputs, splits, int(stage.is_exact)
            yield f"{exchange}<{_stored(stage)}, {', '.join(map(str, shape))}> stage{n};"
        yield from _block(
            "struct Shared", (f"decltype(stage{n})::Shared of{n};" for n in numbers), ";"
        )
        visits = (
            f"f(stage{n}, shared.of{n}, weights{n}.data(), board{n}.data());" for n in numbers
        )
        yield "template <typename F>"
        yield from _method("void ForEachStage(Shared& shared, F f)", visits)

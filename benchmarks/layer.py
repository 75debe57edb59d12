"""Cases of the layers, beside what Flax or plain JAX compiles to, and PyTorch."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

import jax_cudnn_ops as jco
from benchmarks.measure import Case, Function, normal, scaled, step, torch, total_bytes

functional = torch and torch.nn.functional
TOLERANCES = {"float64": 1e-6, "float32": 2e-2, "bfloat16": 6e-2}  # A relu may flip on rounding.
HALF, SINGLE, BOTH = ["bfloat16"], ["float32"], ["float32", "bfloat16"]
EITHER, NATIVE = ["native", "cudnn"], ["native"]
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layer:
    """Its inputs are data, which has the batch first, and then parameters."""

    name: str
    data: Sequence[Shape]
    parameters: Sequence[Shape]
    ours: Function
    xla: Function
    torch: Function | None = None  # On data whose channels are axis 1, if `torch_layout` is set.
    torch_layout: str | None = "last"  # Where those channels lie in memory.
    training: bool = True
    prepare: Function = lambda *inputs: inputs
    peers: Mapping[str, Function] = dataclasses.field(default_factory=dict)  # Beside `xla`.
    reads: int | None = None  # For a floor: how many of the two passes must read the inputs.
    is_accelerated: bool = False  # Whether `accelerate(xla)` runs too.
    backends: Sequence[str] = ("cudnn",)  # Those that run beside `"auto"`.

    def case(self, dtype: str, scale: float) -> Case:
        shapes = [(scaled(shape[0], scale), *shape[1:]) for shape in self.data]

        def draw() -> Sequence[jax.Array]:
            data = [normal(i, shape, dtype) for i, shape in enumerate(shapes)]
            own = dtype if "conv" in self.name or dtype == "float64" else "float32"
            inputs = self.prepare(*data, *(normal(9, shape, own) for shape in self.parameters))
            if not self.training:
                return inputs
            return normal(8, jax.eval_shape(self.xla, *inputs).shape, dtype), *inputs

        wrap = step if self.training else lambda f: f
        peers = {"xla": self.xla, **self.peers}
        if self.is_accelerated:
            peers["accelerate"] = jco.accelerate(self.xla)
        read = None
        if self.reads:
            types = jax.eval_shape(draw)
            read = 1 + (self.reads - 1) * total_bytes(types[1:]) / total_bytes(types)
        return Case(
            f"{self.name}/{dtype}",
            draw,
            wrap(self.ours),
            {name: wrap(f) for name, f in peers.items()},
            self.torch and self.in_torch,
            TOLERANCES[dtype],
            read,
            implementations=["auto", *self.backends],
        )

    def duel(self, dtype: str, scale: float) -> Case:
        """With no contenders but the default and the baseline."""
        bare = dataclasses.replace(self, torch=None, peers={}, reads=None, is_accelerated=False)
        return dataclasses.replace(bare.case(dtype, scale), implementations=["auto"], widens=False)

    def in_torch(self, *tensors: Any) -> Function:
        def arranged(x: Any) -> Any:
            if self.torch_layout is None:
                return x
            return (
                x.movedim(-1, 1).contiguous() if self.torch_layout == "first" else x.movedim(-1, 1)
            )

        count = self.training + len(self.data)
        inputs = [*map(arranged, tensors[:count]), *tensors[count:]]
        dy = inputs.pop(0) if self.training else None
        inputs = [x.detach().requires_grad_(self.training) for x in inputs]

        def call() -> Any:
            y = self.torch(*inputs)
            if self.training:
                torch.autograd.grad(y, inputs, dy)
            return y.movedim(1, -1) if self.torch_layout else y

        return call


def cases(layers: Iterable[tuple[Layer, Sequence[str]]], scale: float) -> Iterator[Case]:
    """Each layer in each of its dtypes. Names are `op/variant/dtype`."""
    return (layer.case(dtype, scale) for layer, dtypes in layers for dtype in dtypes)

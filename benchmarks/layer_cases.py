"""The layers, beside what Flax or plain JAX compiles to, and PyTorch."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax

import jax_cudnn_ops as jco
from benchmarks.measure import Case, Function, normal, step, torch, total_bytes

functional = torch and torch.nn.functional
TOLERANCES = {"float64": 1e-6, "float32": 2e-2, "bfloat16": 6e-2}  # A relu may flip on rounding.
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

    def case(self, dtype: str, scale: float) -> Case:
        shapes = [(max(1, round(scale * shape[0])), *shape[1:]) for shape in self.data]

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
        )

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


def numbers(rank: int, channels_first: bool = False) -> tuple[str, str, str]:
    spatial = "DHW"[-rank:]
    data = f"NC{spatial}" if channels_first else f"N{spatial}C"
    return data, f"{spatial}IO", data


def conv(
    name: str,
    x: Shape,
    kernel: Shape,
    *,
    stride: int = 1,
    dilation: int = 1,
    relu: bool = False,
    **options: Any,
) -> Layer:
    rank, first = len(kernel) - 2, name.endswith("first")
    groups = x[1 if first else -1] // kernel[-2]
    padding = [size // 2 * dilation for size in kernel[:rank]]

    def ours(x, w, bias=None):
        geometry = dict(
            strides=stride, padding=padding, dilation=dilation, groups=groups, channels_first=first
        )
        return jco.conv(x, w, bias, activation="relu" if relu else None, **geometry)

    def xla(x, w, bias=None):
        geometry = (stride,) * rank, [(p, p) for p in padding], None, (dilation,) * rank
        y = lax.conv_general_dilated(x, w, *geometry, numbers(rank, first), groups)
        return jax.nn.relu(y + bias) if relu else y

    def in_torch(x, w, bias=None):
        f = getattr(functional, f"conv{rank}d")
        y = f(x, w.movedim((-1, -2), (0, 1)), bias, stride, padding, dilation, groups)
        return y.relu_() if relu else y

    options["is_accelerated"] = groups > 1 or dilation > 1
    return Layer(name, [x], [kernel, kernel[-1:]][: 1 + relu], ours, xla, in_torch, **options)


def conv_transpose(name: str, x: Shape, kernel: Shape, stride: int, layout: str) -> Layer:
    """The kernel is in the form of Flax's `ConvTranspose`."""
    axes = tuple(range(len(kernel) - 2))

    def ours(x, w):
        return jco.conv_transpose(x, jnp.flip(w, axes).swapaxes(-1, -2), strides=stride)

    def xla(x, w):
        layer = linen.ConvTranspose(kernel[-1], kernel[:-2], [stride] * len(axes), use_bias=False)
        return layer.apply({"params": {"kernel": w}}, x)

    def in_torch(x, w):
        f, w = getattr(functional, f"conv_transpose{len(axes)}d"), w.flip(axes)
        y = f(x, w.movedim((-2, -1), (0, 1)), None, stride, (kernel[0] - stride) // 2)
        return y[(..., *(slice(size * stride) for size in x.shape[2:]))]

    return Layer(
        f"conv_transpose/{name}", [x], [kernel], ours, xla, in_torch, layout, is_accelerated=True
    )


def flax(module: Function, **options: Any) -> Function:
    def apply(x, *parameters):
        variables = {"params": dict(zip(("scale", "bias"), parameters, strict=False))}
        return module(dtype=x.dtype, **options).apply(variables, x, mutable=True)[0]

    return apply


def batch_norm(name: str, shape: Shape, *, relu: bool = False, residual: bool = False) -> Layer:
    axis = 1 if name == "first" else -1

    def ours(x, *rest):
        options = dict(residual=rest[0] if residual else None, activation="relu" if relu else None)
        return jco.batch_norm(x, *rest[-2:], axis=axis, **options)[0]

    def around(norm: Function, activation: Function) -> Function:
        def layer(x, *rest):
            y = norm(x, *rest[-2:]) + rest[0] if residual else norm(x, *rest)
            return activation(y) if relu else y

        return layer

    module = partial(linen.BatchNorm, use_running_average=False, axis=axis)
    return Layer(
        f"batch_norm/{name}",
        [shape] * (1 + residual),
        [(shape[axis],)] * 2,
        ours,
        around(flax(module), jax.nn.relu),
        around(lambda x, *p: functional.batch_norm(x, None, None, *p, True), lambda y: y.relu_()),
        None if axis == 1 else "last",
        peers={"stable": around(flax(module, use_fast_variance=False), jax.nn.relu)},
    )


def row_norm(name: str, rows: int, size: int) -> Layer:
    op = name.split("/")[0]
    module, count = (linen.LayerNorm, 2) if op == "layer_norm" else (linen.RMSNorm, 1)

    def in_torch(x, *parameters):
        return getattr(functional, op)(x, (size,), *(p.to(x.dtype) for p in parameters), eps=1e-6)

    return Layer(
        name, [(rows, size)], [(size,)] * count, getattr(jco, op), flax(module), in_torch, None
    )


def bilinear(image: jax.Array, grid: jax.Array) -> jax.Array:
    ys, xs = ((grid[..., 1 - i] + 1) / 2 * (image.shape[i] - 1) for i in (0, 1))
    total = 0
    for dy, dx in itertools.product((0, 1), repeat=2):
        row, column = jnp.floor(ys) + dy, jnp.floor(xs) + dx
        weight = (ys - row + 1 if dy else row + 1 - ys) * (
            xs - column + 1 if dx else column + 1 - xs
        )
        at = image.at[row.astype(int), column.astype(int)]
        total += weight[..., None] * at.get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return total


def grid_sample(name: str, shape: Shape) -> Layer:
    first = name.endswith("first")
    at, size = (1, shape[2:]) if first else (3, shape[1:3])

    def prepare(x):
        cos, sin = jnp.cos(0.2), jnp.sin(0.2)
        theta = jnp.tile(jnp.array([[cos, -sin, 0], [sin, cos, 0]]), (len(x), 1, 1))
        return x, jco.affine_grid(theta, size, True, implementation="xla")

    ours = partial(jco.grid_sample, align_corners=True, channels_first=first)
    return Layer(
        f"grid_sample/{name}",
        [shape],
        [],
        ours,
        lambda x, grid: jnp.moveaxis(jax.vmap(bilinear)(jnp.moveaxis(x, at, 3), grid), 3, at),
        lambda x, grid: functional.grid_sample(x, grid, align_corners=True),
        None if first else "last",
        prepare=prepare,
        reads=2,
    )


def local_energy(x: jax.Array, window: Shape) -> jax.Array:
    sums = lax.reduce_window(x * x, 0.0, lax.add, window, (1,) * x.ndim, "SAME")
    return x / (1 + 1e-4 * sums / jnp.prod(jnp.array(window))) ** 0.75


def pool(name: str, size: int, *, training: bool = True) -> Layer:
    op, first, padding = name.split("/")[0], name.endswith("first"), (size - 1) // 2
    window = dict(window_shape=(size, size), strides=(2, 2), padding=[(padding, padding)] * 2)
    xla = partial(getattr(linen, op), **window)
    return Layer(
        name,
        [(128, 64, 112, 112) if first else (128, 112, 112, 64)],
        [],
        partial(getattr(jco, op), channels_first=first, **window),
        (lambda x: jax.vmap(xla)(x[..., None])[..., 0]) if first else xla,
        lambda x: getattr(functional, f"{op}2d")(x, size, 2, padding),
        None if first else "last",
        training,
        reads=1,
        is_accelerated=True,
    )


def group_norm(name: str, activation: str | None) -> Layer:
    def in_torch(x, *parameters):
        y = functional.group_norm(x, 32, *(p.to(x.dtype) for p in parameters), 1e-6)
        return getattr(functional, activation)(y) if activation else y

    return Layer(
        f"group_norm/{name}",
        [(16, 128, 128, 256)],
        [(256,)] * 2,
        lambda x, *parameters: jco.group_norm(x, 32, *parameters, activation=activation),
        lambda *inputs: getattr(jax.nn, activation or "identity")(flax(linen.GroupNorm)(*inputs)),
        in_torch,
        "first",
        reads=2,
    )


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    half, single, both = ["bfloat16"], ["float32"], ["float32", "bfloat16"]
    maps, bands, forward = (128, 56, 56, 64), (64, 56, 56, 256), dict(relu=True, training=False)
    yield conv_transpose("3d", (1, 64, 64, 32, 64), (3, 3, 3, 64, 1), 2, "last"), half
    yield conv_transpose("1d", (16, 2048, 256), (16, 256, 128), 8, "first"), half
    yield conv_transpose("2d", (32, 32, 32, 256), (4, 4, 256, 128), 2, "first"), half
    yield conv("conv/depthwise-1d", (32, 1024, 512), (5, 1, 512), torch_layout="first"), half
    yield conv("conv/depthwise-2d", (128, 56, 56, 96), (3, 3, 1, 96)), half
    yield conv("conv/depthwise-7x7", (64, 28, 28, 192), (7, 7, 1, 192)), half
    yield conv("conv/depthwise-strided", (128, 56, 56, 144), (3, 3, 1, 144), stride=2), half
    yield conv("conv/depthwise-dilated", (32, 56, 56, 144), (3, 3, 1, 144), dilation=2), half
    yield conv("conv/depthwise-3d", (4, 16, 56, 56, 64), (3, 3, 3, 1, 64)), half
    yield conv("conv/dilated-1d", (16, 8192, 128), (3, 128, 128), dilation=3), half
    yield conv("conv/dilated-2d", (16, 64, 64, 256), (3, 3, 256, 256), dilation=2), half
    yield conv("conv/3d", (2, 32, 64, 64, 64), (3, 3, 3, 64, 64), torch_layout="first"), half
    yield conv("conv/3x3-relu", maps, (3, 3, 64, 64), relu=True), both
    yield conv("conv/3x3", (8, 28, 28, 64), (3, 3, 64, 64)), ["float64"]
    yield conv("conv/stem", (64, 224, 224, 3), (7, 7, 3, 64), stride=2), half
    yield conv("conv/first", (128, 64, 56, 56), (3, 3, 64, 64), torch_layout=None), half
    yield conv("conv_forward/3x3", maps, (3, 3, 64, 64), **forward), half
    yield conv("conv_forward/1x1", maps, (1, 1, 64, 256), **forward), half
    yield conv("conv_forward/stem", (64, 224, 224, 3), (7, 7, 3, 64), stride=2, **forward), half
    yield conv("conv_forward/depthwise", (128, 56, 56, 96), (7, 7, 1, 96), **forward), half
    patches = partial(lax.conv_general_dilated_patches, dimension_numbers=numbers(2))
    im2col = partial(jco.im2col, window_shape=(3, 3)), lambda x: patches(x, (3, 3), (1, 1), "VALID")
    yield Layer("im2col/3x3", [(16, 56, 56, 64)], [], *im2col), half
    for op in ("max_pool", "avg_pool"):
        for variant, size in [("3x3", 3), ("2x2", 2), ("first", 3)]:
            yield pool(f"{op}/{variant}", size), half
    yield pool("max_pool/forward", 3, training=False), half

    yield batch_norm("last", bands), both
    yield batch_norm("relu", bands, relu=True), half
    yield batch_norm("residual-relu", bands, relu=True, residual=True), both
    yield batch_norm("30-channels", (512, 56, 56, 30)), half
    yield batch_norm("first", (64, 256, 56, 56)), half
    yield (
        Layer(
            "batch_norm_inference/last",
            [bands],
            [(256,)] * 2,
            lambda x, a, b: jco.batch_norm_inference(x, a, b * b, a, b),
            lambda x, a, b: ((x - a) * (lax.rsqrt(b * b + 1e-5) * a) + b).astype(x.dtype),
            training=False,
        ),
        half,
    )
    yield row_norm("layer_norm/4096", 16384, 4096), both
    yield row_norm("layer_norm/768", 65536, 768), single
    yield row_norm("layer_norm/1001", 32768, 1001), single
    yield row_norm("rms_norm/4096", 16384, 4096), both
    images, affine = [(16, 128, 128, 256)], [(256,)] * 2
    instance_norm = jco.instance_norm, flax(linen.InstanceNorm)
    yield Layer("instance_norm/last", images, affine, *instance_norm, reads=2), half
    yield group_norm("last", None), half
    yield group_norm("silu", "silu"), half
    lrn = partial(jco.local_response_norm, size=5), partial(local_energy, window=(1, 1, 1, 5))
    in_torch = functional and partial(functional.local_response_norm, size=5)
    yield (
        Layer("local_response_norm/last", [(128, 55, 55, 96)], [], *lrn, in_torch, "first"),
        single,
    )
    divisive = partial(jco.divisive_norm, size=5), partial(local_energy, window=(1, 5, 5, 1))
    yield Layer("divisive_norm/last", [(32, 55, 55, 96)], [], *divisive), single

    for rows, size in [(16384, 4096), (2048, 50257)]:
        functions = jco.softmax, jax.nn.softmax, lambda x: x.softmax(-1)
        yield Layer(f"softmax/{size}", [(rows, size)], [], *functions, None), half
    yield (
        Layer(
            "dropout/last",
            [bands],
            [],
            lambda x: jco.dropout(jax.random.key(0), x, 0.1),
            lambda x: linen.Dropout(0.1).apply({}, x, False, jax.random.key(0)),
            training=False,
        ),
        single,
    )
    yield grid_sample("3-channels", (64, 256, 256, 3)), single
    yield grid_sample("8-channels", (32, 256, 256, 8)), single
    yield grid_sample("64-channels", (32, 128, 128, 64)), single
    yield grid_sample("64-first", (32, 64, 128, 128)), single

    def points(theta):
        ys, xs = jnp.meshgrid(*[jnp.linspace(-1, 1, 256)] * 2, indexing="ij")
        base = jnp.stack([xs, ys, jnp.ones_like(xs)])
        return jnp.einsum("nij,jhw->nhwi", theta, base).astype(theta.dtype)

    ours = partial(jco.affine_grid, size=(256, 256), align_corners=True)
    yield Layer("affine_grid/256", [(256, 2, 3)], [], ours, points), both


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `op/variant/dtype`. `scale` multiplies each batch."""
    return (layer.case(dtype, scale) for layer, dtypes in layers() for dtype in dtypes)

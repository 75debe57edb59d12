"""Which element of an array a thread means: indices that are affine in the threads' coordinates."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_cudnn_ops.core import Shape, UnsupportedError
from jax_cudnn_ops.ops.scan.graph import Value
from jax_cudnn_ops.runtime.program import packed_strides

MOST_ELEMENTS = 64
"""Of one array, in one thread."""


class Lane(NamedTuple):
    """An axis of the threads."""

    number: int
    size: int


class Unsuited(UnsupportedError):
    """These lanes do not suit the body, though others may."""


class Mixes(Exception):
    """An operation moves elements between threads."""


@dataclasses.dataclass(frozen=True)
class Affine:
    """`offset + sum(factor * lane)`, for each `(lane, factor)` of `terms`."""

    offset: int = 0
    terms: tuple[tuple[Lane, int], ...] = ()

    def __add__(self, other: "Affine | int") -> "Affine":
        other = other if isinstance(other, Affine) else Affine(int(other))
        factors = dict(self.terms)
        for lane, factor in other.terms:
            factors[lane] = factors.get(lane, 0) + factor
        return Affine(self.offset + other.offset, tuple(sorted(t for t in factors.items() if t[1])))

    def __mul__(self, scale: int) -> "Affine":
        scale = int(scale)
        return Affine(self.offset * scale, tuple((lane, n * scale) for lane, n in self.terms))

    @property
    def lanes(self) -> set[Lane]:
        return {lane for lane, _ in self.terms}

    def bound(self, extreme: Callable[[int, int], int]) -> int:
        return self.offset + sum(extreme(0, n * (lane.size - 1)) for lane, n in self.terms)

    def is_within(self, start: int, stop: int) -> bool:
        """Whether it lies there in all threads. It may not do so in only some."""
        if self.bound(max) < start or self.bound(min) >= stop or start >= stop:
            return False
        if self.bound(min) < start or self.bound(max) >= stop:
            raise Mixes
        return True

    def divmod(self, size: int) -> tuple["Affine", "Affine"]:
        rest = Affine(self.offset % size, tuple((lane, n) for lane, n in self.terms if n % size))
        rest.is_within(0, size)
        terms = tuple((lane, n // size) for lane, n in self.terms if n % size == 0)
        return Affine(self.offset // size, terms), rest

    def at(self, coordinates: Any) -> Any:
        return sum((n * coordinates[lane] for lane, n in self.terms), self.offset)


Index = tuple[Affine, ...]


def along(lane: Lane) -> Affine:
    return Affine(0, ((lane, 1),) if lane.size > 1 else ())


def lanes_of(index: Index) -> set[Lane]:
    return {lane for each in index for lane in each.lanes}


def flat(index: Index, shape: Shape) -> Affine:
    return sum(map(Affine.__mul__, index, packed_strides(shape)), Affine())


def broadcast(index: Sequence[Affine], shape: Shape) -> Index:
    """Into an operand of this shape, which may be a scalar or have axes of size 1."""
    return tuple(i if size != 1 else Affine() for i, size in zip(index, shape, strict=False))


def merge(rank: int, placed: dict[int, Affine], others: Sequence[Affine]) -> Index:
    """The index that has `placed` on those axes, and `others` in order on the rest."""
    rest = iter(others)
    return tuple(placed[axis] if axis in placed else next(rest) for axis in range(rank))


def source(value: Value, index: Index) -> tuple[Value, Index]:
    """The element of an operand that a structural operation puts at `index`."""
    assert value.maker
    x, params, place = value.operands[0], value.params, value.maker.results.index(value)

    def moved(axis: int, by: int) -> Index:
        return (*index[:axis], index[axis] + by, *index[axis + 1 :])

    match value.op:
        case "broadcast_in_dim":
            return x, broadcast([index[axis] for axis in params["broadcast_dimensions"]], x.shape)
        case "transpose":
            return x, merge(len(index), dict(zip(params["permutation"], index, strict=True)), ())
        case "reshape" | "squeeze":
            order = params.get("dimensions") if value.op == "reshape" else None
            number, digits = flat(index, value.shape), {}
            for axis in reversed(order or range(len(x.shape))):
                number, digits[axis] = number.divmod(x.shape[axis])
            return x, merge(len(x.shape), digits, ())
        case "slice":
            strides = params["strides"] or [1] * len(index)
            return x, tuple(
                i * n + at for i, n, at in zip(index, strides, params["start_indices"], strict=True)
            )
        case "split":
            return x, moved(params["axis"], sum(params["sizes"][:place]))
        case "unstack":
            return x, merge(len(x.shape), {params["axis"]: Affine(place)}, index)
        case "rev":
            flipped = (i * -1 + (size - 1) for i, size in zip(index, x.shape, strict=True))
            return x, tuple(
                i if a in params["dimensions"] else index[a] for a, i in enumerate(flipped)
            )
        case "tile":
            return x, tuple(i.divmod(size)[1] for i, size in zip(index, x.shape, strict=True))
        case "stack":
            if (which := index[axis := params["axis"]]).terms:
                raise Mixes
            return value.operands[which.offset], (*index[:axis], *index[axis + 1 :])
        case "concatenate":
            axis, start = params["dimension"], 0
            for x in value.operands:
                if index[axis].is_within(start, start + x.shape[axis]):
                    break
                start += x.shape[axis]
            return x, moved(axis, -start)
    inside = []
    for i, size, (low, _, gap) in zip(index, x.shape, params["padding_config"], strict=True):
        number, rest = (i + -low).divmod(int(gap) + 1)
        if not (rest.is_within(0, 1) and number.is_within(0, size)):
            return value.operands[1], ()
        inside.append(number)
    return x, tuple(inside)


@functools.lru_cache(maxsize=256)
def covers(shape: Shape, lanes: tuple[Lane, ...]) -> list[list[Index]]:
    """The ways to share an array among the threads, as each thread's elements, the fewest first."""

    def ways(sizes: Shape, free: list[Lane], room: int) -> Iterator[list[list[Affine]]]:
        if not sizes:
            yield []
            return
        for used, own in _shares(sizes[0], free, room):
            others = [lane for lane in free if lane not in used]
            yield from ([own, *rest] for rest in ways(sizes[1:], others, room // len(own)))

    found = ways(shape, [lane for lane in lanes if lane.size > 1], MOST_ELEMENTS)
    best = sorted(itertools.islice(found, 4096), key=lambda axes: math.prod(map(len, axes)))
    return [list(itertools.product(*axes)) for axes in best[:32]]


def _shares(size: int, lanes: list[Lane], room: int) -> Iterator[tuple[Any, list[Affine]]]:
    """Some lanes span an axis in order. What is left of it lies before, between or after them."""
    for count in (1, 2, 3, 0):
        for used in itertools.combinations(lanes, count):
            left, rest = divmod(size, math.prod(lane.size for lane in used))
            if rest or not 0 < left <= room:
                continue
            for at in range(count + 1 if left > 1 else 1):
                sizes = [lane.size for lane in used]
                sizes.insert(at, left)
                digits = list(map(along, used))
                yield (
                    used,
                    [
                        flat((*digits[:at], Affine(i), *digits[at:]), tuple(sizes))
                        for i in range(left)
                    ],
                )

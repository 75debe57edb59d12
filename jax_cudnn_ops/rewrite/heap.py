"""The Python objects that a call can reach, and the tracers that it leaves in them.

A traced function stores tracers wherever it would have stored arrays: in its result, in a list
that it was passed, in a framework's variables. Changing them for arrays where they lie keeps all
else about those objects, such as their identity and the order of their keys.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import io
import queue
import random
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, MappingView, Sequence
from typing import Any

import jax
import numpy as np

Contents = dict[Any, Any]

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SEQUENCES = (list, tuple, collections.deque)
_SEALED = (
    *(set, frozenset, queue.SimpleQueue, type(functools.cache(id)), types.MappingProxyType),
    *(types.BuiltinMethodType, contextvars.ContextVar, np.ndarray),
)
_LARGEST_CHECKSUM = 2**16  # Bytes. A larger NumPy array is taken for data, and not for state.
_LEAVES = (jax.core.Tracer, jax.core.Trace, types.FrameType)
_STREAMS = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
# These may run from a checkout.
_LIBRARIES = {"jax", "jax_cudnn_ops", "numpy", "flax", "haiku", "keras", "equinox"}
_MISSING = object()

_readers: weakref.WeakKeyDictionary[type, Callable[[Any], Contents]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _Hole:
    """Stands where a tracer was, until its value is known. JAX would call the tracer a leak."""

    index: int


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _Globals:
    """The part of a module that some code names."""

    namespace: dict[str, Any]
    names: Iterable[str]


class Snapshot:
    """What `roots` lead to, and what each of those objects held when it was found."""

    def __init__(self, roots: Iterable[Any], known: Iterable[int] = ()) -> None:
        self._found: list[tuple[Any, Contents]] = []
        seen, pending = set(known), list(roots)
        while pending:
            if type(x := pending.pop()) not in _ATOMS and id(x) not in seen:
                seen.add(id(x))
                self._found.append((x, contents := _read(x)))
                pending += [*contents.values(), *_links(x)]

    def __iter__(self) -> Iterator[Any]:
        return (x for x, _ in self._found)

    def take_out(self, tracers: Sequence[Any]) -> Callable[[Sequence[Any]], None]:
        """Removes `tracers` from the objects. Returns a function that puts values there."""
        holes = {id(tracer): _Hole(i) for i, tracer in enumerate(tracers)}
        places: list[Any] = []
        by_id: list[Any] = []

        def hole_for(x: Any) -> Any:
            return holes.get(id(x), x)

        for holder, contents in self._found:
            for key, old in () if issubclass(type(holder), tuple) else contents.items():
                new = _substitute(old, hole_for)
                if type(old) is int and old in holes and isinstance(holder, set):
                    set.remove(holder, old)
                    by_id.append((holder, holes[old], None))
                elif type(key) is int and key in holes and isinstance(holder, dict):
                    _write(holder, key, _MISSING)
                    by_id.append((holder, holes[key], new))
                elif new is not old:
                    _write(holder, key, new)
                    places.append((holder, key, new))
        return functools.partial(_fill, places, by_id)

    def undo(self, trace: Any, wholes: Iterable[set[int]]) -> bool:
        """Resets each object that has taken a tracer of `trace`, or as NNX's do, `trace` itself.

        Each of `wholes` has the ids of objects that are reset together. Returns whether all is as
        it was then.
        """
        known, changes, tainted = set(map(id, self)), [], set()
        for holder, old in self._found:
            new = _read(holder)
            if keys := [
                k for k in old | new if _differ(old.get(k, _MISSING), new.get(k, _MISSING))
            ]:
                changes.append((holder, old, keys))
                added = Snapshot(map(new.get, keys), known)
                if any(type(x) is _Hole or x is trace or is_tracer_of(trace, x) for x in added):
                    tainted.add(id(holder))
        if 0 < len(tainted) < len(changes):
            tainted.update(*(whole for whole in wholes if whole & tainted))
        is_as_it_was = not any(_is_stream(type(x)) for x in self)
        for holder, old, keys in changes:
            if id(holder) not in tainted or _is_sealed(type(holder)):
                is_as_it_was = False
            elif kind := _sequence_type(type(holder)):
                kind.clear(holder)
                kind.extend(holder, old.values())
            else:
                for key in keys:
                    _write(holder, key, old.get(key, _MISSING))
        return is_as_it_was


def is_tracer_of(trace: Any, x: Any) -> bool:
    """Not of a trace around it, nor of one in another thread."""
    if trace is None or not issubclass(type(x), jax.core.Tracer):
        return False
    return any(held is trace for held in gc.get_referents(x))


def _differ(a: Any, b: Any) -> bool:
    """A type written in C makes a new number each time that one of its fields is read."""
    return a is not b and not (type(a) is type(b) and type(a) in (int, float) and a == b)


def _fill(places: Sequence[Any], by_id: Sequence[Any], values: Sequence[Any]) -> None:
    def value_of(x: Any) -> Any:
        return values[x.index] if type(x) is _Hole else x

    holders = {id(holder): holder for holder, _, _ in places}
    current = {i: _read(holder) for i, holder in holders.items()}
    for holder, key, left in places:
        if current[id(holder)].get(key) is left:  # A finalizer or a thread may have come between.
            _write(holder, key, _substitute(left, value_of))
    # Arrays cannot be hashed, so they are filed by their ids, as Keras's masks and losses are.
    for holder, hole, left in by_id:
        key = id(value := value_of(hole))
        if isinstance(holder, set):
            set.add(holder, key)
        else:
            _write(holder, key, _substitute(left, value_of))
            weakref.finalize(value, holder.pop, key, None)


def _substitute(x: Any, change: Callable[[Any], Any]) -> Any:
    """A tuple cannot be changed in place, so its holder gets a new one."""
    if not issubclass(type(x), tuple):
        return change(x)
    old = list(tuple.__iter__(x))
    new = [_substitute(item, change) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return x
    rebuilt = tuple.__new__(type(x), new)
    if type(x).__dictoffset__:
        object.__setattr__(rebuilt, "__dict__", vars(x))
    return rebuilt


def _read(x: Any) -> Contents:
    if (reader := _readers.get(type(x))) is None:
        reader = _readers[type(x)] = _reader(type(x))
    return reader(x)


def _reader(kind: type) -> Callable[[Any], Contents]:
    """Gives what an object holds. As in `_write`, no method that its class overrides is called."""
    if kind is _Globals:
        return lambda x: {name: x.namespace[name] for name in x.names if name in x.namespace}
    if issubclass(kind, dict):
        return lambda x: dict(dict.items(x))
    if sequence := _sequence_type(kind):
        return lambda x: dict(enumerate(list(sequence.__iter__(x))))
    if issubclass(kind, type):
        return lambda x: dict(vars(x)) if _is_users(x.__module__) else {}
    if issubclass(kind, np.ndarray):
        return _read_array
    if kind is contextvars.ContextVar:
        return lambda x: {0: x.get(None)}
    if _is_sealed(kind):
        return lambda x: dict(enumerate(gc.get_referents(x)))
    return functools.partial(_read_slots, _slots(kind))


def _read_array(array: np.ndarray) -> Contents:
    if (x := np.asarray(array)).dtype == object:
        return dict(enumerate(x.flat))
    return {0: zlib.crc32(x.tobytes())} if x.nbytes <= _LARGEST_CHECKSUM else {}


def _read_slots(slots: Sequence[Any], x: Any) -> Contents:
    contents = {}
    for slot in slots:
        try:
            contents[slot] = slot.__get__(x)
        except (AttributeError, ValueError):
            continue  # It is empty.
    return contents


def _write(x: Any, key: Any, value: Any) -> None:
    kind, is_deletion = type(x), value is _MISSING
    if kind is _Globals:
        _write(x.namespace, key, value)
    elif issubclass(kind, dict):
        base: Any = collections.OrderedDict if isinstance(x, collections.OrderedDict) else dict
        if is_deletion:
            base.__delitem__(x, key)
        else:
            base.__setitem__(x, key, value)
    elif sequence := _sequence_type(kind):
        sequence.__setitem__(x, key, value)
    elif issubclass(kind, type):
        if is_deletion:
            type.__delattr__(x, key)
        else:
            type.__setattr__(x, key, value)
    elif _is_sealed(kind):
        raise TypeError(
            f"accelerate: arrays must be kept where they can be replaced, got one in a "
            f"{kind.__name__}. Keep it in a list, a dict or an attribute, or return it."
        )
    elif key is vars(functools.partial)["args"]:
        x.__setstate__((x.func, value, x.keywords, vars(x)))
    elif is_deletion:
        key.__delete__(x)
    else:
        key.__set__(x, value)


def _links(x: Any) -> Sequence[Any]:
    """Where else `x` leads. Of code, only the user's leads to globals, or all of Python would."""
    kind = type(x)
    if kind is types.FunctionType:
        is_users = _is_users(x.__globals__.get("__name__"))
        named = _Globals(x.__globals__, set(_names(x.__code__))) if is_users else None
        return vars(x), x.__closure__, x.__defaults__, x.__kwdefaults__, named
    if issubclass(kind, type):
        return x.__bases__ if _is_users(x.__module__) else ()
    if issubclass(kind, types.ModuleType):
        names = list(vars(x)) if _is_users(vars(x).get("__name__")) else []
        return [_Globals(vars(x), [name for name in names if not name.startswith("__")])]
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(x)]
    if issubclass(kind, threading.local):
        return [threading.local.__getattribute__(x, "__dict__")]
    if kind.__dictoffset__ and not issubclass(kind, _LEAVES):
        with contextlib.suppress(AttributeError):
            return kind, object.__getattribute__(x, "__dict__")
    return [kind]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _slots(kind: type) -> list[Any]:
    if kind is types.CellType:
        return [vars(kind)["cell_contents"]]
    if issubclass(kind, (*_LEAVES, types.FunctionType, types.ModuleType)):
        return []
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def _sequence_type(kind: type) -> Any:
    return next((base for base in _SEQUENCES if issubclass(kind, base)), None)


def _is_sealed(kind: type) -> bool:
    """Whether its contents can be seen but not replaced."""
    is_in_c = kind.__module__ in ("builtins", "itertools")
    return issubclass(kind, (*_SEALED, Iterator, MappingView) if is_in_c else _SEALED)


def _is_stream(kind: type) -> bool:
    """Whether it can move on unseen. Files are iterators, and every logger leads to one."""
    return issubclass(kind, _STREAMS) and not issubclass(kind, io.IOBase)


@functools.lru_cache(maxsize=4096)
def _is_users(module: Any) -> bool:
    """Whether it is neither part of Python nor installed."""
    package = str(module).partition(".")[0]
    files = " ".join(str(getattr(sys.modules.get(x), "__file__", "")) for x in (module, package))
    is_installed = "site-packages" in files or "dist-packages" in files
    return not (is_installed or package in _LIBRARIES or package in sys.stdlib_module_names)

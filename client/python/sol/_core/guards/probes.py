"""How to read, and to put back, the contents of objects that keep them in C."""

import array
import collections
import contextlib
import contextvars
import ctypes
import functools
import itertools
import mmap
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .snapshots import ABSENT, Probe, Snapshot

Read = Callable[[Any], Iterable[Any]]
Write = Callable[[Any, Sequence[Any]], object]

_CTYPES_DATA = ctypes.Array.__mro__[1]
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)


def _probe(value: Any, read: Read, write: Write | None) -> Callable[[], Iterable[Any]]:
    if write is None:
        return functools.partial(read, value)
    probe = Probe(read, value)
    probe.write = write
    return probe


def _pairs_of(table: Any) -> Iterable[Any]:
    return itertools.chain(*table.items())


def _refill_table(table: Any, items: Sequence[Any]) -> None:
    table.clear()
    table.update(zip(items[::2], items[1::2], strict=True))


def _refill(collection: Any, items: Sequence[Any]) -> None:
    collection.clear()
    add = collection.extend if isinstance(collection, collections.deque) else collection.update
    add(items)


def _rewrite_bytes(buffer: Any, items: Sequence[Any]) -> None:
    if isinstance(buffer, array.array):
        buffer[:] = array.array(buffer.typecode, items[0])
    elif isinstance(buffer, bytearray):
        buffer[:] = items[0]
    else:
        memoryview(buffer).cast("B")[:] = items[0]


def _reset_variable(variable: Any, items: Sequence[Any]) -> None:
    if items[0] is not ABSENT:  # A ContextVar can only be emptied with the token of its first `set`.
        variable.set(items[0])


def _read_array(value: Any) -> Iterable[Any]:
    layout = repr((value.shape, value.dtype.str))
    return (layout, *value.flat) if value.dtype.kind == "O" else (layout, value.tobytes())


def _rewrite_array(value: Any, items: Sequence[Any]) -> None:
    if value.dtype.kind != "O":
        value.flat = sys.modules["numpy"].frombuffer(items[1], value.dtype)
        return
    for position, element in enumerate(items[1:]):
        value.flat[position] = element


def _read_generator(value: Any) -> Iterable[Any]:
    state = value.get_state(legacy=False) if hasattr(value, "get_state") else value.bit_generator.state
    return (pickle.dumps(state),)


def _rewind_generator(value: Any, items: Sequence[Any]) -> None:
    state = pickle.loads(items[0])
    if hasattr(value, "set_state"):
        value.set_state(state)
    else:
        value.bit_generator.state = state


# The reader and the writer for each group of classes. The first match counts.
_WAYS: tuple[tuple[Any, Read, Write | None], ...] = (
    ((set, collections.deque, weakref.WeakSet), iter, _refill),
    (_WEAK_TABLES, _pairs_of, _refill_table),
    ((bytearray, array.array, memoryview, mmap.mmap, _CTYPES_DATA), lambda value: (bytes(value),), _rewrite_bytes),
    (weakref.ref, lambda value: (value(),), None),
    (contextvars.ContextVar, lambda value: (value.get(ABSENT),), _reset_variable),
    (threading.local, lambda value: _pairs_of(vars(value)), lambda value, items: _refill_table(vars(value), items)),
    (types.MappingProxyType, _pairs_of, None),
)


def of_contents(value: Any) -> Callable[[], Iterable[Any]] | None:
    """A probe of the value's contents. None for an unknown class."""
    kind, numpy = type(value), sys.modules.get("numpy")
    if numpy is not None and issubclass(kind, numpy.ndarray):
        return _probe(value, _read_array, _rewrite_array)
    if (random := sys.modules.get("numpy.random")) and issubclass(kind, (random.Generator, random.RandomState)):
        return _probe(value, _read_generator, _rewind_generator)
    return next((_probe(value, read, write) for classes, read, write in _WAYS if issubclass(kind, classes)), None)


def has_weak_table(snapshots: Iterable[Snapshot]) -> bool:
    return any(isinstance(target, Probe) and isinstance(target.args[0], _WEAK_TABLES) for _, target, _ in snapshots)


def of_order(table: collections.OrderedDict[Any, Any]) -> Callable[[], Iterable[Any]]:
    """A probe of an OrderedDict's order, which is separate from that of the underlying dict."""

    def reorder(value: Any, keys: Sequence[Any]) -> None:
        for key in keys:
            collections.OrderedDict.move_to_end(value, key)

    return _probe(table, collections.OrderedDict.keys, reorder)


def of_slots(owner: Any, names: Sequence[str]) -> Callable[[], Iterable[Any]]:
    def write(value: Any, items: Sequence[Any]) -> None:
        for name, item in zip(names, items, strict=True):
            with contextlib.suppress(AttributeError):  # It is read-only, or has stayed empty.
                if item is ABSENT:
                    object.__delattr__(value, name)
                else:
                    object.__setattr__(value, name, item)

    return _probe(owner, lambda value: [getattr(value, name, ABSENT) for name in names], write)

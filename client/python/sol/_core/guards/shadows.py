"""Shadows the built-ins whose arguments say what a model reads, such as the name that it computes for `getattr`.

A profile hook does not see arguments. So while a run is watched, each module of the user's that names one of these has
a global of that name, which tells the calling thread's listener and passes the call on. Replacing the built-ins
themselves would leave these versions in the tables of any library that is imported meanwhile.
"""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol


class Listener(Protocol):
    def read_attribute(self, owner: Any, name: str) -> None: ...
    def read_attributes(self, owner: Any) -> None: ...
    def read_identity(self, value: Any) -> None: ...
    def length_of(self, value: Any) -> Any: ...


class _Current(threading.local):
    listener: Listener | None = None


_current = _Current()
_lock = threading.Lock()
_users: collections.Counter[tuple[int, str]] = collections.Counter()  # By the id of a module's globals.


def _by_name(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def shadow(owner: Any, name: Any, /, *default: Any) -> Any:
        if _current.listener is not None and isinstance(name, str):
            _current.listener.read_attribute(owner, name)
        return builtin(owner, name, *default)

    return shadow


def _by_identity(builtin: Callable[[Any], int]) -> Callable[..., Any]:
    def shadow(value: Any, /) -> int:
        if _current.listener is not None:
            _current.listener.read_identity(value)
        return builtin(value)

    return shadow


def _vars(*owner: Any) -> Any:
    if _current.listener is not None and owner:
        _current.listener.read_attributes(owner[0])
    return vars(*owner) if owner else sys._getframe(1).f_locals


def _len(value: Any, /) -> Any:
    return len(value) if _current.listener is None else _current.listener.length_of(value)


SHADOWS: dict[str, Callable[..., Any]] = {
    "getattr": _by_name(getattr),
    "hasattr": _by_name(hasattr),
    "vars": _vars,
    "len": _len,
    "id": _by_identity(id),
    "hash": _by_identity(hash),
}


# Those that a framework's adapter adds, and places only where it chooses.
OPTIONAL_SHADOWS: dict[str, Callable[..., Any]] = {}


def _shadow_of(name: str) -> Any:
    return SHADOWS.get(name) or OPTIONAL_SHADOWS.get(name)


def is_shadow(name: str, value: Any) -> bool:
    return value is not None and value is _shadow_of(name)


@contextlib.contextmanager
def shadowing(listener: Listener) -> Iterator[Callable[[dict[str, Any], str], None]]:
    """Yields a function that shadows one name in a module's globals, until the block ends."""
    placed: dict[tuple[int, str], dict[str, Any]] = {}

    def place(scope: dict[str, Any], name: str) -> None:
        shadow = _shadow_of(name)
        with _lock:
            if (key := (id(scope), name)) not in placed and scope.setdefault(name, shadow) is shadow:
                placed[key] = scope
                _users[key] += 1

    enclosing, _current.listener = _current.listener, listener
    try:
        yield place
    finally:
        _current.listener = enclosing
        with _lock:
            for key, scope in placed.items():
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    if is_shadow(key[1], scope.get(key[1])):
                        del scope[key[1]]

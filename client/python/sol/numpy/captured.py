"""Finds the arrays that a function holds, and makes a copy of it that holds others."""

import copy
import functools
import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from sol._core.program.arrays import Array

Replace = Callable[[str, Array], Any]
_MOST_SEARCHED = 2000
_HOLDERS = (types.MethodType, types.SimpleNamespace, functools.partial)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)


def _is_own(kind: Any, home: str) -> bool:
    """Whether it is of the same package as the function, and no library's."""
    return str(getattr(kind, "__module__", "")).partition(".")[0] == home


class _Copier:
    def __init__(self, replace: Replace, home: str) -> None:
        self._replace = replace
        self._home = home
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, name: str) -> Any:
        """A copy with the arrays replaced. A value that holds no array is returned as it is."""
        if id(value) not in self._copies:
            self._copies[id(value)] = value
            self._copies[id(value)] = self._copy(value, name)
        return self._copies[id(value)]

    def _changes(self, items: Any, name: str) -> dict[Any, Any]:
        copies = [(key, value, self.copy(value, f"{name}.{key}" if name else str(key))) for key, value in items]
        return {key: new for key, old, new in copies if new is not old}

    def _copy(self, value: Any, name: str) -> Any:
        if type(value) is np.ndarray:
            return self._replace(name, value) if value.dtype.kind == "f" and value.ndim > 0 else value
        if isinstance(value, (list, tuple)):
            changes = self._changes(enumerate(value), name)
            parts = [changes.get(i, each) for i, each in enumerate(value)]
            return getattr(value, "_make", type(value))(parts) if changes else value
        if isinstance(value, types.FunctionType):
            return self._function(value) if _is_own(value, self._home) else value
        if isinstance(value, types.MethodType):
            return types.MethodType(self.copy(value.__func__, name), self.copy(value.__self__, name))
        if isinstance(value, functools.partial):
            return functools.partial(
                self.copy(value.func, name), *self.copy(value.args, name), **self.copy(value.keywords, name)
            )
        is_object = isinstance(value, types.SimpleNamespace) or _is_own(type(value), self._home)
        members = value if isinstance(value, dict) else getattr(value, "__dict__", {}) if is_object else {}
        if not (changes := self._changes(list(members.items()), name)):
            return value
        result = copy.copy(value)
        copied_members = result if isinstance(value, dict) else vars(result)
        copied_members.update(changes)
        return result

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        inner = self._changes([(name, cell.cell_contents) for name, cell in cells.items()], "")
        outer = self._changes([(name, scope[name]) for name in dict.fromkeys(_names_in(code)) if name in scope], "")
        defaults, keywords = self.copy(function.__defaults__, "default"), self.copy(function.__kwdefaults__, "")
        if not inner and not outer and defaults is function.__defaults__ and keywords is function.__kwdefaults__:
            return function
        closure = tuple(types.CellType(inner[name]) if name in inner else cell for name, cell in cells.items())
        result = types.FunctionType(code, scope | outer if outer else scope, function.__name__, defaults, closure)
        result.__kwdefaults__ = keywords
        return result


def reachable_arrays(function: Callable[..., Any]) -> Iterator[Array]:
    """The arrays that a bounded search finds from the function's closure, globals and defaults."""
    home, pending, seen = _home_of(function), list[Any]([function]), {id(function)}
    names: set[str] = set()
    for value in pending:
        parts: Iterable[Any] = ()
        if type(value) is np.ndarray:
            yield value
        elif isinstance(value, types.FunctionType) and _is_own(value, home):
            names.update(own := list(_names_in(value.__code__)))
            parts = [*map(value.__globals__.get, own), *gc.get_referents(*value.__closure__ or ()), value.__defaults__]
        elif type(value) is types.ModuleType:
            parts = map(vars(value).get, names) if value is not np else ()
        elif isinstance(value, (dict, list, tuple)):
            parts = value.values() if isinstance(value, dict) else value
        elif isinstance(value, _HOLDERS) or _is_own(type(value), home):
            parts = [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()]
        elif isinstance(value, type) and _is_own(value, home):
            parts = vars(value).values()
        for part in itertools.islice(parts, max(_MOST_SEARCHED - len(pending), 0)):
            if id(part) not in seen:
                seen.add(id(part))
                pending.append(part)


def _home_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0]


def with_arrays(function: Callable[..., Any], replace: Replace) -> Callable[..., Any]:
    """A copy of the function with `replace` applied to the float arrays in its closure, globals and defaults."""
    copier = _Copier(replace, _home_of(function))
    result: Callable[..., Any] = copier.copy(function, "")
    return result

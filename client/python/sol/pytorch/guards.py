"""Snapshots of the Python state that a recording may have read. Later calls skip the Python while they hold.

Modules are followed at once. Anything else under a name is followed only once code that mentions the name is about to
run, which a profile hook reports. So each snapshot is taken before the model could change what it shows.
"""

import array
import collections
import contextlib
import contextvars
import dis
import functools
import gc
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _native
from .symbolic import pinned

# A snapshot is (kind, target, items), where the items are:
_DICT = 0  # all of a dict's keys and values, alternating;
_ITEM = 1  # one key of a dict, and its value if it had one;
_LIST = 2  # all of a list's elements;
_CELL = 3  # a closure cell's value, if it had one;
_PROBE = 4  # what iterating over the result of calling the target gave;
_CLASS = 5  # the target's class.
Snapshot = tuple[int, Any, tuple[Any, ...]]

_TESTS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_HEAP_TYPE = 1 << 9
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, types.BuiltinFunctionType})
_CODE_HOLDERS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_OUTSIDE_WORLD = {"time", "random", "_random", "posix", "_io", "io", "_socket"}
_INNOCENT_CALLERS = {"logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib"}
_CLOCKS = {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}
_RECORDS = (types.SimpleNamespace, collections.UserDict, collections.UserList, collections.ChainMap, torch.nn.Module)
# How to read the objects whose contents lie in C. The first class that fits counts.
_READERS: tuple[tuple[Any, Callable[[Any], Iterable[Any]]], ...] = (
    ((set, collections.deque, weakref.WeakSet), iter),
    ((bytearray, array.array), lambda value: (bytes(value),)),
    (weakref.ref, lambda value: (value(),)),
    (contextvars.ContextVar, lambda value: (value.get(None),)),
    (threading.local, lambda value: itertools.chain(*vars(value).items())),
    (types.MappingProxyType, lambda value: itertools.chain(*value.items())),
)
_HARMLESS = {"fspath", "getpid", "stat", "getcwd"}


def _package(name: object) -> str:
    return name.partition(".")[0] if isinstance(name, str) else ""


def _is_library(name: object) -> bool:
    """Code whose own globals and classes no model changes."""
    package = _package(name)
    return package in ("torch", "numpy", "sol") or package in sys.stdlib_module_names


def _numpy_state() -> bytes:
    random = sys.modules.get("numpy.random")
    return b"" if random is None else repr(random.get_state()[2:]).encode() + random.get_state()[1].tobytes()


class NeedsPlainSizes(BaseException):
    """Ends a recording. It is no Exception, so that the model does not catch it."""


class StateWatch:
    """Collects the snapshots for one recording."""

    def __init__(self, model: object, give_up: Callable[[str], None], symbolic: bool) -> None:
        self.snapshots: list[Snapshot] = []
        self.tensors: dict[int, torch.Tensor] = {}  # By id. The snapshots guard their identity.
        self._give_up = give_up
        self._model = model
        self._symbolic = symbolic
        self._visited: dict[int, object] = {}
        self._names = {"forward"}
        self._waiting: dict[str, list[object]] = collections.defaultdict(list)
        self._namespaces: list[dict[str, Any]] = []
        self._items: set[tuple[int, str]] = set()
        self._functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        self._ran: dict[int, types.CodeType] = {}
        self._queue: list[object] = [model]
        self._drain()

    def unchanged(self) -> bool:
        return _native.snapshots_hold(self.snapshots)

    def replace_stored_sizes(self) -> None:
        """Puts plain integers where the model has stored symbolic ones."""
        for snapshot in [] if self.unchanged() else self.snapshots:
            kind, target, items = snapshot
            if kind in (_DICT, _ITEM, _LIST) and not _native.snapshots_hold([snapshot]):
                keys = range(len(target)) if kind == _LIST else list(target) if kind == _DICT else items[:1]
                for key in keys:
                    with contextlib.suppress(KeyError, TypeError):
                        if (number := pinned(target[key])) is not target[key]:
                            target[key] = number

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        numpy_state = _numpy_state()
        collecting = gc.isenabled()
        gc.disable()  # The finalizers of unrelated garbage would pass for the model's own code.
        _native.watch_calls(self._on_code, self._on_builtin)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # cProfile
                previous.enable()
            if collecting:
                gc.enable()
        if numpy_state != _numpy_state():
            self._give_up("the model draws random numbers from NumPy")

    def _on_builtin(self, frame: types.FrameType, callee: Any) -> bool:
        """Whether it reaches clocks, randomness or files. Logging, warnings and imports may do so freely."""
        home = callee.__module__ or type(callee.__self__).__module__
        outside = home in _OUTSIDE_WORLD and callee.__name__ not in _HARMLESS
        if not (outside or callee is print or callee.__qualname__ in _CLOCKS):
            return False
        caller: types.FrameType | None = frame
        while caller is not None and caller.f_globals.get("__name__") != f"{__package__}.recording":
            if _package(caller.f_globals.get("__name__")) in _INNOCENT_CALLERS:
                return True
            caller = caller.f_back
        self._give_up(f"the model calls {callee.__qualname__}(), whose effect cannot be recorded")
        return False

    def _on_code(self, frame: types.FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        self._ran[id(code)] = code
        module = scope.get("__name__")
        if _is_library(module) and _package(module) != "torch":
            return
        if not _is_library(module):
            if self._symbolic and _compares_a_type_with_int(code):
                raise NeedsPlainSizes(f"{code.co_name} can tell a symbolic size from an int")
            for name in _global_names(code, scope):
                self._guard_item(scope, name)
        for function in self._functions.pop(id(code), ()):
            self._guard_function(function)
        for name in {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))} - self._names:
            self._names.add(name)
            self._queue += self._waiting.pop(name, ())
            for namespace in self._namespaces:
                if name in namespace:
                    self._guard_item(namespace, name)
        self._drain()

    def _drain(self) -> None:
        while self._queue:
            value = self._queue.pop()
            if type(value) not in _ATOMS and id(value) not in self._visited:
                self._visited[id(value)] = value
                self._follow(value)

    def _follow(self, value: Any) -> None:
        kind = type(value)
        if kind in (dict, collections.OrderedDict):
            self._follow_contents(value)
        elif issubclass(kind, torch.Tensor):
            self.tensors[id(value)] = value
            self._guard_attributes(vars(value))
        elif kind is types.FunctionType:
            if not _is_library(value.__module__):
                self._guard_attributes(vars(value))
            if id(value.__code__) in self._ran:
                self._guard_function(value)
            else:
                self._functions[id(value.__code__)].append(value)
        elif issubclass(kind, types.ModuleType):
            if not _is_library(vars(value).get("__name__")):
                self._namespaces.append(vars(value))
                for name in self._names & vars(value).keys():
                    self._guard_item(vars(value), name)
        elif issubclass(kind, type):
            self._follow_class(value)
        elif kind in (types.MethodType, staticmethod, classmethod, property, functools.partial):
            parts = ("__self__", "__func__", "fget", "func", "args", "keywords")
            self._queue += (getattr(value, part, None) for part in parts)
        else:
            self._follow_contents(value)
            self._follow_object(value)

    def _follow_contents(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            self._guard_dict(value)
            self._queue += dict.values(value)
            if issubclass(kind, collections.OrderedDict) and len(value) > 1:  # It keeps an order of its own.
                self._guard_probe(functools.partial(collections.OrderedDict.keys, value))
        elif issubclass(kind, (list, tuple)):
            if issubclass(kind, list):
                self.snapshots.append((_LIST, value, tuple(value)))
            self._queue += value
        elif read := next((read for classes, read in _READERS if issubclass(kind, classes)), None):
            self._queue += self._guard_probe(functools.partial(read, value))
        elif _package(kind.__module__) == "numpy" and hasattr(kind, "tobytes"):
            self._guard_probe(lambda: (value.tobytes(),))
        elif kind.__module__.startswith("numpy.random") or hasattr(kind, "__next__"):
            self._give_up(f"the model may advance a {kind.__name__}, which cannot be recorded")

    def _follow_object(self, value: Any) -> None:
        kind = type(value)
        is_module = issubclass(kind, torch.nn.Module)
        if _is_library(kind.__module__) and not issubclass(kind, _RECORDS) and kind.__name__ != "Namespace":
            return
        self.snapshots.append((_CLASS, value, (kind,)))
        self._queue.append(kind)
        attributes = getattr(value, "__dict__", {})
        self._guard_attributes(attributes)
        if issubclass(kind, _RECORDS) and not is_module:
            self._queue += (attributes.get("data"), attributes.get("maps"))
        elif is_module:
            self._queue += (attributes.get(table) for table in _MODULE_TABLES)
            if value is not self._model and (attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks")):
                self._give_up(f"a {kind.__name__} in the model has a forward hook")
        elif slots := [n for c in kind.__mro__ for n, m in vars(c).items() if type(m) is types.MemberDescriptorType]:
            self._queue += self._guard_probe(lambda: [getattr(value, name, None) for name in slots])

    def _follow_class(self, kind: type) -> None:
        self._queue += kind.__mro__
        if kind.__flags__ & _HEAP_TYPE and (issubclass(kind, torch.nn.Module) or not _is_library(kind.__module__)):
            self._guard_attributes(gc.get_referents(vars(kind))[0])  # The dict behind the read-only proxy.

    def _guard_attributes(self, attributes: dict[str, Any]) -> None:
        self._guard_dict(attributes)
        for name, value in attributes.items():
            if type(value) in _ATOMS:
                continue
            if name in self._names or name.startswith("__") or issubclass(type(value), (torch.Tensor, torch.nn.Module)):
                self._queue.append(value)
            else:
                self._waiting[name].append(value)

    def _guard_dict(self, target: dict[Any, Any]) -> None:
        self.snapshots.append((_DICT, target, tuple(itertools.chain(*dict.items(target))) if target else ()))

    def _guard_item(self, target: dict[str, Any], name: str) -> None:
        if (id(target), name) not in self._items:
            self._items.add((id(target), name))
            self.snapshots.append((_ITEM, target, (name, target[name]) if name in target else (name,)))
            self._queue.append(target.get(name))

    def _guard_probe(self, probe: Callable[[], Iterable[Any]]) -> tuple[Any, ...]:
        items = tuple(probe())
        self.snapshots.append((_PROBE, probe, items))
        return items

    def _guard_function(self, function: types.FunctionType) -> None:
        if (function.__defaults__ or function.__kwdefaults__) and not _is_library(function.__module__):
            self._queue += self._guard_probe(lambda: (function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            contents = tuple(gc.get_referents(cell))  # Empty for a variable that has no value yet.
            self.snapshots.append((_CELL, cell, contents))
            self._queue += contents


def _compares_a_type_with_int(code: types.CodeType) -> bool:
    if "type" not in code.co_names or "int" not in code.co_names:
        return False
    steps = list(dis.get_instructions(code))
    return any(
        step.argval == "int" and any(later.opname in _TESTS for later in steps[position + 1 : position + 5])
        for position, step in enumerate(steps)
        if step.opname == "LOAD_GLOBAL"
    )


def _global_names(code: types.CodeType, scope: dict[str, Any]) -> list[str]:
    """Disassembling is slow, so it is kept for code in which a name might be a variable, or just an attribute."""
    names = [name for name in code.co_names if name in scope]
    stores = dis.opmap["STORE_GLOBAL"] in code.co_code[::2]
    if not stores and all(issubclass(type(scope[name]), _CODE_HOLDERS) for name in names):
        return names
    return [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]

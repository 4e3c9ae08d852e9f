"""Snapshots of the Python state that a recording may have read. Later calls skip the Python while they hold.

Modules are followed at once. Anything else under a name is followed only once code that mentions the name is about to
run, which a profile hook reports. So each snapshot is taken before the model could change what it shows.
"""

import array
import collections
import contextvars
import dis
import functools
import gc
import io
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .graph import tensors_in
from .objects import HEAP_TYPE
from .purity import package_of
from .refusals import NeedsPlainSizes
from .snapshots import CELL, CLASS, DICT, FUNCTION, ITEM, LIST, MEMBERS, PROBE, Snapshot
from .symbolic import is_symbolic

_TESTS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_CODE_HOLDERS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_RECORDS = (collections.UserDict, collections.UserList, collections.ChainMap)
# The objects of these packages keep caches and locks, and nothing that a model computes with.
_MACHINERY = frozenset(
    [
        "abc",
        "ast",
        "builtins",
        "contextlib",
        "dataclasses",
        "enum",
        "functools",
        "importlib",
        "_frozen_importlib",
        "_frozen_importlib_external",
        "inspect",
        "logging",
        "numpy",
        "pathlib",
        "re",
        "sol",
        "torch",
        "typing",
        "warnings",
        "weakref",
        "_weakrefset",
    ]
)
# How to read the objects whose contents lie in C. The first class that fits counts.
_READERS: tuple[tuple[Any, Callable[[Any], Iterable[Any]]], ...] = (
    ((set, collections.deque, weakref.WeakSet), iter),
    ((bytearray, array.array), lambda value: (bytes(value),)),
    (weakref.ref, lambda value: (value(),)),
    (contextvars.ContextVar, lambda value: (value.get(None),)),
    (threading.local, lambda value: itertools.chain(*vars(value).items())),
    (types.MappingProxyType, lambda value: itertools.chain(*value.items())),
)
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_MEMOIZED = type(functools.cache(len))


def _is_library(name: object) -> bool:
    """Code whose own globals and classes no model changes."""
    package = package_of(name)
    return package in ("torch", "numpy", "sol") or package in sys.stdlib_module_names


def _holds_users_state(value: object) -> bool:
    """Of an instance of a library's class, such as a queue, an optimizer or a distribution."""
    module = type(value).__module__
    if type(getattr(value, "__dict__", None)) is not dict or isinstance(value, threading.local):
        return False
    return package_of(module) not in _MACHINERY or module.startswith(("torch.optim", "torch.distributions"))


class StateWatch:
    """Collects the snapshots for one recording."""

    def __init__(self, roots: list[object], give_up: Callable[[str], None], symbolic: bool) -> None:
        self.snapshots: list[Snapshot] = []
        self.tensors: dict[int, torch.Tensor] = {}  # By id. The snapshots guard their identity.
        self._give_up = give_up
        self._symbolic = symbolic
        self._visited: dict[int, object] = {}
        self._names = {"forward"}
        self._users_names: set[str] = set()
        self._waiting: dict[str, list[object]] = collections.defaultdict(list)
        self._namespaces: list[dict[str, Any]] = []
        self._items: set[tuple[int, str]] = set()
        self._functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        self._ran: dict[int, types.CodeType] = {}
        self._queue = roots
        self._drain()

    def knows(self, value: object) -> bool:
        return id(value) in self._visited

    def guard_metadata(self, inputs: list[torch.Tensor]) -> None:
        """Python can read these unseen, and a plan checks them only in part, and only for its inputs."""
        used = set(map(id, inputs))
        if unused := [tensor for tensor in self.tensors.values() if id(tensor) not in used]:
            self._guard_probe(lambda: [part for t in unused for part in (t.dtype, t.ndim, t.is_cpu, t.get_device())])
        tensors = list(self.tensors.values())
        if "requires_grad" in self._users_names:
            self._guard_probe(lambda: [tensor.requires_grad for tensor in tensors])
        if "grad" in self._users_names:
            self._guard_probe(lambda: [tensor.is_leaf and tensor.grad is None for tensor in tensors])

    def on_code(self, frame: types.FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        self._ran[id(code)] = code
        module = scope.get("__name__")
        if _is_library(module) and package_of(module) != "torch":
            return
        if not _is_library(module):
            self._users_names.update(code.co_names)
            if self._symbolic and _compares_a_type_with_int(frame):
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
        elif kind is types.BuiltinFunctionType:
            self._queue.append(value.__self__)
        elif kind in _DICT_VIEWS:
            self._queue += gc.get_referents(value)
        elif kind is _MEMOIZED:
            self._queue += (value.__wrapped__, *_cached_tensors(value))
        else:
            self._follow_contents(value)
            self._follow_object(value)

    def _follow_contents(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            self._guard_dict(value)
            self._queue += dict.values(value)
            self._queue += (key for key in dict.keys(value) if type(key) is not str)
            if issubclass(kind, collections.OrderedDict) and len(value) > 1:  # It keeps an order of its own.
                self._guard_probe(functools.partial(collections.OrderedDict.keys, value))
        elif issubclass(kind, (list, tuple, frozenset)):
            if issubclass(kind, list):
                self.snapshots.append((LIST, value, tuple(value)))
            self._queue += value
        elif read := next((read for classes, read in _READERS if issubclass(kind, classes)), None):
            self._queue += self._guard_probe(functools.partial(read, value))
        elif package_of(kind.__module__) == "numpy" and hasattr(kind, "tobytes"):
            self._guard_probe(lambda: (value.tobytes(), repr((value.shape, value.dtype.str))))
        elif issubclass(kind, io.IOBase):
            return  # Any use of a file is noticed as it happens.
        elif kind.__module__.startswith("numpy.random") or hasattr(kind, "__next__"):
            self._give_up(f"the model may advance a {kind.__name__}, which cannot be recorded")

    def _follow_object(self, value: Any) -> None:
        kind = type(value)
        is_module = issubclass(kind, torch.nn.Module)
        from_library = _is_library(kind.__module__) and not is_module
        if from_library and not _holds_users_state(value):
            return
        self.snapshots.append((CLASS, value, (kind,)))
        self._queue.append(kind)
        attributes = getattr(value, "__dict__", {})
        self._guard_attributes(attributes)
        if from_library:  # The names in a library's code are not collected.
            self._queue += attributes.values()
        elif issubclass(kind, _RECORDS):
            self._queue += (attributes.get("data"), attributes.get("maps"))
        elif is_module:
            self._queue += (attributes.get(table) for table in _MODULE_TABLES)
        elif slots := [n for c in kind.__mro__ for n, m in vars(c).items() if type(m) is types.MemberDescriptorType]:
            self._queue += self._guard_probe(lambda: [getattr(value, name, None) for name in slots])

    def _follow_class(self, kind: type) -> None:
        self._queue += kind.__mro__
        if kind.__flags__ & HEAP_TYPE and (issubclass(kind, torch.nn.Module) or not _is_library(kind.__module__)):
            self.snapshots.append((MEMBERS, kind, tuple(itertools.chain(*vars(kind).items()))))
            self._follow_named(vars(kind))

    def _guard_attributes(self, attributes: dict[str, Any]) -> None:
        self._guard_dict(attributes)
        self._follow_named(attributes)

    def _follow_named(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            if type(value) in _ATOMS:
                continue
            if name in self._names or name.startswith("__") or issubclass(type(value), (torch.Tensor, torch.nn.Module)):
                self._queue.append(value)
            else:
                self._waiting[name].append(value)

    def _guard_dict(self, target: dict[Any, Any]) -> None:
        self.snapshots.append((DICT, target, tuple(itertools.chain(*dict.items(target))) if target else ()))

    def _guard_item(self, target: dict[str, Any], name: str) -> None:
        if (id(target), name) not in self._items:
            self._items.add((id(target), name))
            self.snapshots.append((ITEM, target, (name, target[name]) if name in target else (name,)))
            self._queue.append(target.get(name))

    def _guard_probe(self, probe: Callable[[], Iterable[Any]]) -> tuple[Any, ...]:
        items = tuple(probe())
        self.snapshots.append((PROBE, probe, items))
        return items

    def _guard_function(self, function: types.FunctionType) -> None:
        if not _is_library(function.__module__):  # A notebook's autoreload replaces the code.
            parts = function.__code__, function.__defaults__, function.__kwdefaults__
            self.snapshots.append((FUNCTION, function, parts))
            self._queue += parts[1:]
        for cell in function.__closure__ or ():
            contents = tuple(gc.get_referents(cell))  # Empty for a variable that has no value yet.
            self.snapshots.append((CELL, cell, contents))
            self._queue += contents


def _cached_tensors(function: Any) -> list[torch.Tensor]:
    """What functools.lru_cache holds counts as constant, unless it was made from tensors, which may be a call's."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    tables = [part for part in parts if type(part) is dict]
    if tensors_in([list(table) for table in tables]):
        return []
    return tensors_in([parts, [list(table.values()) for table in tables]])


def _compares_a_type_with_int(frame: types.FrameType) -> bool:
    """As in ``type(n) is int``. Where sizes are at hand, the call of `type` may be anywhere in the function."""
    code = frame.f_code
    if "type" not in code.co_names or "int" not in code.co_names:
        return False
    has_sizes = bool({"shape", "size", "numel"} & {*code.co_names}) or any(map(is_symbolic, frame.f_locals.values()))
    steps = list(dis.get_instructions(code))
    return any(
        any(later.opname in _TESTS for later in steps[position + 1 : position + 8])
        and (has_sizes or any(near.argval == "type" for near in steps[max(position - 8, 0) : position + 3]))
        for position, step in enumerate(steps)
        if step.opname == "LOAD_GLOBAL" and step.argval == "int"
    )


def _global_names(code: types.CodeType, scope: dict[str, Any]) -> list[str]:
    """Disassembling is slow, so it is kept for code in which a name might be a variable, or just an attribute."""
    names = [name for name in code.co_names if name in scope]
    stores = dis.opmap["STORE_GLOBAL"] in code.co_code[::2]
    if not stores and all(issubclass(type(scope[name]), _CODE_HOLDERS) for name in names):
        return names
    return [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]

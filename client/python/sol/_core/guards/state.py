"""Takes snapshots of the objects that a run can reach.

Layers and tensors are followed at once. Anything else under a name is followed only once code that mentions the name is
about to run. So each snapshot is taken before the model could change what it shows, and state that no code names, such
as a list of losses on the model, may change freely.
"""

import collections
import functools
import gc
import inspect
import io
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sol import _native

from . import probes
from .framework import Framework
from .purity import HEAP_TYPE, has_unknown_state, package_of, package_of_class
from .shadows import is_shadow
from .snapshots import CELL, CLASS, DICT, FUNCTION, LIST, Snapshot, of_dict, of_item, of_members, of_probe

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_ANNOTATIONS = (types.GenericAlias, types.UnionType)  # They never change, and there are hundreds.
_DICTS = (dict, collections.OrderedDict)
_WRAPPERS = (types.MethodType, staticmethod, classmethod, property, functools.partial, functools.partialmethod)
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_NAME_HOLDERS = (operator.attrgetter, operator.methodcaller)
_MEMOIZED = type(functools.cache(len))
# Of a memoized function's entries, the latest show whether it has been cleared.
_GUARDED_ENTRIES = 16


class State:
    def __init__(self, framework: Framework, give_up: Callable[[str], None]) -> None:
        self.snapshots: list[Snapshot] = []  # From before the run could change them.
        self.tensors: dict[int, Any] = {}  # By id. The snapshots guard their identity.
        self.names = {"forward", "call"}
        self.memoized: set[int] = set()  # The ids of the code objects of memoized functions.
        self.reaches_modules = False  # Whether the run can reach sys.modules.
        # By the id of a dict: the keys whose values the caller treats as arguments, and that need no guard.
        self.carried: Mapping[int, frozenset[str]] = {}
        self._framework = framework
        self._give_up = give_up
        self._atoms = _ATOMS | framework.atoms
        self._queue: list[Any] = []
        self._visited: dict[int, object] = {}
        self._named: dict[str, list[object]] = collections.defaultdict(list)  # Values by attribute name.
        self._opened: set[int] = set()
        self._layers: dict[int, int] = {}  # From a layer's id to that of its attribute dict.
        self._namespaces: dict[int, dict[str, Any]] = {}  # Module globals, any of whose names may be read.
        self._libraries: dict[int, dict[str, Any]] = {}  # Library globals, where only functions are guarded by name.
        self._items: set[tuple[int, str]] = set()
        self._late_items: dict[tuple[int, str], dict[str, Any]] = {}
        self._late: list[Callable[[], Iterable[Snapshot]]] = []
        self._functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        self._ran: set[int] = set()

    def knows(self, value: object) -> bool:
        return id(value) in self._visited

    def follow(self, *values: Any) -> None:
        self._queue += values
        while self._queue:
            value = self._queue.pop()
            if type(value) not in self._atoms and id(value) not in self._visited:
                self._visited[id(value)] = value
                if type(value) in _DICTS and not value:  # Each layer has a dozen, for hooks.
                    self.snapshots.append((DICT, value, ()))
                else:
                    self._follow(value)

    def runs(self, code: types.CodeType) -> None:
        self._ran.add(id(code))
        for function in self._functions.pop(id(code), ()):
            self._guard_function(function)

    def mention(self, names: Iterable[str]) -> None:
        new = set(names) - self.names
        self.names |= new
        for name in new:
            self._queue += self._named.get(name, ())
        for namespace in list(self._namespaces.values()):
            self._guard_present(namespace, new)
        for namespace in list(self._libraries.values()):
            self._guard_functions_in(namespace, new)
        self.follow()

    def read_global(self, scope: dict[str, Any], name: str, names: Iterable[str]) -> None:
        """Guards a global that the user's code reads. If it is a module, `names` may be attributes of it."""
        self._guard_item(scope, name)
        if issubclass(type(module := scope.get(name)), types.ModuleType):
            self.read_module(module, names)

    def read_module(self, module: Any, names: Iterable[str]) -> None:
        for namespace in _modules_under(module, names):
            if self._framework.is_library(namespace.get("__name__")):
                self._libraries[id(namespace)] = namespace
                self._guard_functions_in(namespace, self.names)
                self._guard_present(namespace, names)
            else:
                self._add_namespace(namespace)
                for name in set(names) - namespace.keys():
                    self.guard_late(namespace, name)

    def read_own_globals(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        """Guards the globals that the framework's code reads, and follows any function that the user has patched in."""
        modules = [scope[name] for name in names if issubclass(type(scope.get(name)), types.ModuleType)]
        for namespace in [scope, *(each for module in modules for each in _modules_under(module, names))]:
            for name in namespace.keys() & names:
                self.guard_late(namespace, name)
                if callable(value := namespace[name]) and not self._is_frameworks(value):
                    self._queue.append(value)

    def open(self, owner: Any) -> None:
        """Follows all of an object's attributes, whatever their names."""
        if id(owner) in self._opened or not self.knows(owner):
            return
        self._opened.add(id(owner))
        if issubclass(type(owner), types.ModuleType):
            self._guard_present(vars(owner), [name for name in vars(owner) if not name.startswith("__")])
        elif not self._framework.is_machinery(str(type(owner).__module__)) or issubclass(type(owner), type):
            attributes = _attributes_of(owner)
            unread = self._framework.unread | self.carried.get(id(attributes), frozenset())
            self._queue += (value for name, value in attributes.items() if name not in unread)
        self.follow()

    def closed_layers(self) -> set[int]:
        """The ids of the dicts of those layers whose attributes have been read by name only."""
        opened = {attributes for layer, attributes in self._layers.items() if layer in self._opened}
        return set(self._layers.values()) - opened

    def under(self, names: Iterable[str]) -> list[Any]:
        return [value for name in names for value in self._named.get(name, ())]

    def guard_late(self, namespace: dict[str, Any], name: str) -> None:
        if (id(namespace), name) not in self._items:
            self._late_items[id(namespace), name] = namespace

    def guard_probe(self, probe: Callable[[], Iterable[Any]]) -> tuple[Any, ...]:
        self.snapshots.append(snapshot := of_probe(probe))
        return snapshot[2]

    def late_snapshots(self) -> list[Snapshot]:
        """Snapshots to take after the run, of state that libraries fill in lazily or change for themselves."""
        items = [of_item(namespace, name) for (_, name), namespace in self._late_items.items()]
        items = [item for item in items if not (len(item[2]) == 2 and _is_sols(*item[2]))]
        return items + [snapshot for take in self._late for snapshot in take()]

    def _is_frameworks(self, value: Any) -> bool:
        if type(value) is types.FunctionType:  # A wrapper has the name and the module of what it wraps.
            return self._framework.is_library(value.__globals__.get("__name__"))
        if type(value) is types.BuiltinFunctionType or issubclass(type(value), type):
            return self._framework.is_library(value.__module__) or value.__module__ is None
        return self._framework.owns(package_of(type(value).__module__)) or type(value) is _MEMOIZED

    def _follow(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, _ANNOTATIONS):
            return
        if value is sys.modules:
            self.reaches_modules = True
        elif kind in _DICTS:
            self._follow_contents(value)
        elif issubclass(kind, self._framework.tensors):
            self.tensors[id(value)] = value
            if not self._framework.callers:  # A framework that traces keeps notes of its own on tensors.
                self._guard_attributes(vars(value))
        elif kind is types.FunctionType:
            self._follow_function(value)
        elif issubclass(kind, types.ModuleType):
            if self._framework.is_machinery(str(vars(value).get("__name__"))):
                self.read_module(value, ())
            elif id(vars(value)) not in self._libraries:
                self._add_namespace(vars(value))
        elif issubclass(kind, type):
            self._follow_class(value)
        elif kind in _WRAPPERS:
            parts = ("__self__", "__func__", "fget", "func", "args", "keywords")
            if not _is_numpys_own_generator(getattr(value, "__self__", None)):
                self._queue += (getattr(value, part, None) for part in parts)
        elif kind is types.BuiltinFunctionType:
            if not issubclass(type(value.__self__), types.ModuleType) and not _is_numpys_own_generator(value.__self__):
                self._queue.append(value.__self__)
        elif kind in _DICT_VIEWS or kind in weakref.ProxyTypes:
            self._queue += gc.get_referents(value) if kind in _DICT_VIEWS else _referent_of(value)
        elif kind in _NAME_HOLDERS:
            self.mention(part for path in value.__reduce__()[1] if type(path) is str for part in path.split("."))
        elif kind is _MEMOIZED:
            self._follow_memoized(value)
        else:
            self._follow_contents(value)
            self._follow_object(value)

    def _follow_contents(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            carried = self.carried.get(id(value), ())
            self.snapshots.append(of_dict(value, carried))
            self._queue += (item for key, item in dict.items(value) if key not in carried)
            self._queue += (key for key in dict.keys(value) if type(key) is not str)
            if issubclass(kind, collections.OrderedDict) and len(value) > 1:
                self.guard_probe(probes.of_order(value))
        elif issubclass(kind, (list, tuple, frozenset)):
            if issubclass(kind, list):
                self.snapshots.append((LIST, value, tuple(list.__iter__(value))))
            self._queue += value
        elif issubclass(kind, io.IOBase):
            return  # Any use of a file is noticed as it happens.
        elif _runs_unseen(kind, "__call__", self._framework):
            callee = getattr(value, "__name__", f"a {kind.__name__}")
            self._give_up(f"the model may call {callee}, whose effect cannot be recorded")
        elif probe := probes.of_contents(value):
            self._queue += [item for item in self.guard_probe(probe) if type(item) is not str]
        elif str(kind.__module__).startswith("numpy.random") or hasattr(kind, "__next__"):
            self._give_up(f"the model may advance a {kind.__name__}, which cannot be recorded")
        elif _runs_unseen(kind, "__getitem__", self._framework):
            self._give_up(f"the model may read the items of a {kind.__name__}, which cannot be guarded")

    def _follow_object(self, value: Any) -> None:
        kind, framework = type(value), self._framework
        is_layer = issubclass(kind, framework.layers)
        if not is_layer and (framework.is_machinery(str(kind.__module__)) and package_of_class(kind)):
            held = (name for name in framework.wrapped if inspect.getattr_static(value, name, None) is not None)
            self._queue += (getattr(value, name) for name in held)
            return
        if issubclass(kind, threading.local) and not kind.__flags__ & HEAP_TYPE:
            return
        self.snapshots.append((CLASS, value, (kind,)))
        self._queue.append(kind)
        attributes = _attributes_of(value)
        if not issubclass(kind, threading.local):  # Its attributes are the calling thread's, and have a probe.
            self._guard_attributes(attributes, framework.unread if is_layer else frozenset())
        if is_layer:
            self._layers[id(value)] = id(attributes)
            self._queue += (attributes.get(table) for table in framework.tables)
            return
        # The names in the standard library's pure code are not collected.
        standard = [base for base in kind.__mro__[:-1] if framework.is_library(base.__module__)]
        if standard[:1] == [kind] and not framework.owns(package_of(kind.__module__)):
            self._queue += attributes.values()
        elif any(package_of(base.__module__) == "collections" for base in standard):
            self._queue += (attributes.get("data"), attributes.get("maps"))
        if slots := _slots_of(value, framework):
            self._queue += self.guard_probe(probes.of_slots(value, slots))

    def _follow_class(self, kind: type) -> None:
        self._queue += (*kind.__mro__, type(kind))
        framework = self._framework
        if not kind.__flags__ & HEAP_TYPE or framework.is_machinery(str(kind.__module__)):
            return
        if issubclass(kind, framework.layers) or not framework.is_library(kind.__module__):
            self.snapshots.append(of_members(kind))
        elif kind not in framework.tensors:
            self._late.append(lambda: [of_members(kind)])
        self._follow_named(vars(kind))

    def _follow_function(self, function: types.FunctionType) -> None:
        is_users = not self._framework.is_library(function.__module__)
        if is_users:
            self._guard_attributes(vars(function), self._framework.unread)
        if id(function.__code__) in self._ran or (is_users and self._framework.callers):
            self._guard_function(function)
        else:
            self._functions[id(function.__code__)].append(function)

    def _follow_memoized(self, function: Any) -> None:
        """Its cache is guarded like other state, unless the keys hold tensors, which may belong to one call."""
        self._queue.append(function.__wrapped__)
        self.memoized.add(id(getattr(function.__wrapped__, "__code__", None)))
        parts = [part for part in gc.get_referents(function) if part is not vars(function)]
        table = next(part for part in reversed(parts) if type(part) is dict)
        self._late.append(lambda: [of_item(table, key) for key in list(table)[-_GUARDED_ENTRIES:]])
        if not self.holds_tensors(list(table)):
            keys = {id(table), *map(id, table)}
            results = table.values() if function.cache_info().maxsize is None else parts
            self._queue += (result for result in results if id(result) not in keys)

    def holds_tensors(self, value: Any) -> bool:
        if issubclass(type(value), (list, tuple, dict)):
            return any(map(self.holds_tensors, value.values() if isinstance(value, dict) else value))
        return issubclass(type(value), self._framework.tensors)

    def _add_namespace(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = namespace
            self._guard_present(namespace, self.names)

    def _guard_present(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in namespace.keys() & names:
            self._guard_item(namespace, name)

    def _guard_functions_in(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in namespace.keys() & names:
            if callable(namespace[name]) and not issubclass(type(namespace[name]), type):
                self._guard_item(namespace, name)

    def _guard_attributes(self, attributes: dict[str, Any], unread: frozenset[str] = frozenset()) -> None:
        unread |= self.carried.get(id(attributes), frozenset())
        self.snapshots.append(of_dict(attributes, unread))
        if unread:
            attributes = {name: value for name, value in attributes.items() if name not in unread}
        self._follow_named(attributes)

    def _follow_named(self, attributes: Mapping[str, Any]) -> None:
        at_once = (*self._framework.tensors, *self._framework.layers)
        for name, value in attributes.items():
            if type(value) in self._atoms:
                continue
            self._named[name].append(value)
            if name in self.names or str(name).startswith("__") or issubclass(type(value), at_once):
                self._queue.append(value)

    def _guard_item(self, namespace: dict[str, Any], name: str) -> None:
        value = namespace.get(name)
        if (key := (id(namespace), name)) not in self._items and not _is_sols(name, value):
            self._items.add(key)
            self._late_items.pop(key, None)
            self.snapshots.append(of_item(namespace, name))
            self._named[name].append(value)
            self._queue.append(value)

    def _guard_function(self, function: types.FunctionType) -> None:
        if not self._framework.is_library(function.__module__):  # A notebook's autoreload replaces the code.
            parts = function.__code__, function.__defaults__, function.__kwdefaults__
            self.snapshots.append((FUNCTION, function, parts))
            self._queue += parts[1:]
        for cell in function.__closure__ or ():
            contents = tuple(gc.get_referents(cell))  # Empty for a variable that has no value yet.
            self.snapshots.append((CELL, cell, contents))
            self._queue += contents


def _is_sols(name: str, value: Any) -> bool:
    """Whether it is one of SOL's stand-ins for a library's function, which exist only while a run is recorded."""
    module = value.__globals__.get("__name__") if type(value) is types.FunctionType else None
    return is_shadow(name, value) or module == "sol.pytorch.guards.interception"


def _attributes_of(value: Any) -> Any:
    """The value's attribute dict, read without running the user's __getattr__ or __getattribute__."""
    if issubclass(type(value), type):
        return vars(value)
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _modules_under(module: Any, names: Iterable[str]) -> list[dict[str, Any]]:
    """The namespaces that can be reached from a module's by these names."""
    found = {id(module): vars(module)}
    for namespace in (pending := [vars(module)]):
        for name in namespace.keys() & names:
            if issubclass(type(inner := namespace[name]), types.ModuleType) and id(inner) not in found:
                pending.append(found.setdefault(id(inner), vars(inner)))
    return list(found.values())


def _referent_of(proxy: Any) -> list[Any]:
    try:
        return [proxy.__reduce_ex__.__self__]
    except (ReferenceError, AttributeError):
        return []


def _is_numpys_own_generator(value: Any) -> bool:
    """Whether it is NumPy's global generator. Draws from it are detected after the run, so it needs no guard."""
    legacy = sys.modules.get("numpy.random.mtrand")
    return legacy is not None and value is legacy._rand


def _runs_unseen(kind: type, method: str, framework: Framework) -> bool:
    """Whether that special method is an extension's C code, whose calls no profile hook sees."""
    member = next((vars(base)[method] for base in kind.__mro__ if method in vars(base)), None)
    is_in_c = member is not None and type(member) is not types.FunctionType
    return is_in_c and has_unknown_state(kind) and not framework.owns(package_of(kind.__module__))


def _slots_of(value: Any, framework: Framework) -> list[str]:
    """The value's slots, plus those computed attributes of an extension's class that are the same on each read."""
    members = [(name, member) for base in type(value).__mro__ for name, member in vars(base).items()]
    slots = [name for name, member in members if type(member) is types.MemberDescriptorType and name != "__dict__"]
    if not has_unknown_state(type(value)) or framework.owns(package_of(type(value).__module__)):
        return slots
    computed = [
        name
        for name, member in members
        if not name.startswith("__")
        if type(member) is types.GetSetDescriptorType
        or (type(member) is property and type(member.fget) is not types.FunctionType)
    ]
    return slots + [name for name in computed if _is_steady(value, name)]


def _is_steady(value: Any, name: str) -> bool:
    try:
        return _native.snapshots_hold([of_probe(lambda: [getattr(value, name)])])
    except Exception:
        return False

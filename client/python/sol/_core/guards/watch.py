"""A profile hook that sees each piece of code before it first runs, and guards all that the code may read."""

import builtins
import contextlib
import dis
import functools
import gc
import importlib.util
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from sol import _native

from . import purity
from .framework import Framework
from .purity import is_standard, package_of
from .shadows import SHADOWS, is_shadow, shadowing
from .snapshots import Snapshot, of_item, of_probe
from .state import State

# The flags that tell the hook what to do about a piece of code.
SETTLED = 0
AGAIN = 1  # Report each of its calls.
MUTE = 2  # Report nothing until it returns.
RESULT = 4  # Report what it returns.

_CODE_HOLDERS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
# The opcodes that use a global, each with the number of flag bits below the name's index in its argument.
_GLOBAL_USES = {
    dis.opmap["LOAD_GLOBAL"]: int(sys.version_info >= (3, 11)),
    dis.opmap["STORE_GLOBAL"]: 0,
    dis.opmap["LOAD_NAME"]: 0,
}
_IMPORTERS = ("_find_and_load", "import_module")
# Code that mentions one of these may read an attribute of any name.
_REFLECTION = frozenset({"__dict__", "__getattribute__", "attrgetter", "methodcaller", "getmembers"})


class Abandoned(BaseException):
    """The model is about to do something that cannot be undone, so the call has to run unwatched.

    It is not an Exception, so that the model does not catch it.
    """


class Watch:
    """Watches one run. `give_up` gets the reason why its Python cannot be skipped, and should end it by raising."""

    def __init__(self, framework: Framework, give_up: Callable[[str], None], arguments: Collection[Any] = ()) -> None:
        """`arguments` are the objects that another call replaces by others, with no guard on their identity."""
        self.state = State(framework, give_up)
        self.users_names: set[str] = set()
        self.filled_cache: str | None = None  # A memoized function that has made tensors which later calls will find.
        self._framework = framework
        self._give_up = give_up
        self._arguments = set(map(id, arguments))
        self._seen: set[int] = set()
        self._imports: set[str] = set()
        self._getters: set[Callable[[], Any]] = set()
        self._numpy_state: Any = None
        self._shadow: Callable[[dict[str, Any], str], None]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        self._numpy_state = _numpy_state()
        collecting = gc.isenabled()
        gc.disable()  # The finalizers of unrelated garbage would pass for the model's own code.
        try:
            with shadowing(self) as self._shadow:
                _native.watch_calls(self.on_code, self.on_builtin, self._on_result)
                try:
                    yield
                finally:
                    sys.setprofile(previous if callable(previous) else None)
        finally:
            if hasattr(previous, "enable"):  # cProfile
                previous.enable()
            if collecting:
                gc.enable()
        if self._has_drawn():
            self._give_up("the model draws random numbers from NumPy")

    def undo_draws(self) -> None:
        """Rewinds NumPy's global generator. Draws from it are detected only when the run has ended."""
        if self._has_drawn():
            sys.modules["numpy.random"].set_state(self._numpy_state)

    def _has_drawn(self) -> bool:
        return self._numpy_state is not None and self._numpy_state != _numpy_state()

    def conditions(self) -> list[Snapshot]:
        """After the run: all that has to hold for another call to do the same."""
        if self.state.reaches_modules:
            texts = {item for _, _, items in self.state.snapshots for item in items if type(item) is str}
            for name in (texts | self.state.names) & sys.modules.keys():
                self._read_import(name, ())
            self._imports |= self.users_names
        imports = [of_item(sys.modules, name) for name in self._imports]
        getters = [of_probe(functools.partial(_result_of, getter)) for getter in self._getters]
        return self.state.snapshots + self.state.late_snapshots() + imports + getters

    def guard_getter(self, getter: Callable[[], Any]) -> None:
        self._getters.add(getter)

    def read_attribute(self, owner: Any, name: str) -> None:
        self.users_names.add(name)
        if issubclass(type(owner), types.ModuleType):
            _native.call_unwatched(self._read_module, owner, (name,))
        if name not in self.state.names:
            _native.call_unwatched(self.state.mention, [name])

    def read_attributes(self, owner: Any) -> None:
        _native.call_unwatched(self.state.open, owner)

    def read_identity(self, value: Any) -> None:
        if id(value) in self._arguments:
            self._give_up("the model reads the identity of an argument, which cannot be guarded")

    def length_of(self, value: Any) -> Any:
        """What `len` gives. Python would turn a symbolic size from `__len__` into a plain one."""
        return len(value)

    def on_code(self, frame: types.FrameType) -> int:
        code, package = frame.f_code, _package_of(frame)
        if package in purity.EXCUSED:
            return MUTE | RESULT if code.co_name in _IMPORTERS else MUTE
        self.state.runs(code)
        if package == self._framework.package:
            self.state.read_own_globals(frame.f_globals, code.co_names)
            self.state.mention(_names_in(code))
            return SETTLED
        if package in purity.COPIERS:
            self._open_arguments(frame)
            return AGAIN
        if package in purity.PURE_PYTHON or self._framework.owns(package):
            self.state.follow()
            return SETTLED
        if is_standard(package) and not self._is_users(frame):
            return AGAIN
        if id(code) not in self._seen:
            self._seen.add(id(code))
            self.on_users_code(frame)
        awaits = RESULT if id(code) in self.state.memoized else SETTLED
        if _REFLECTION.isdisjoint(code.co_names):
            return awaits
        self._reflect(frame)
        return awaits | AGAIN

    def on_users_code(self, frame: types.FrameType) -> None:
        """Called once for each code object of the user's. Third-party libraries count as the user's."""
        code, scope = frame.f_code, frame.f_globals
        names = _names_in(code)
        self.users_names |= names
        for name in SHADOWS.keys() & code.co_names:
            self._shadow(scope, name)
        for name in _global_names(code, scope):
            self.state.read_global(scope, name, names)
        for name in (vars(builtins).keys() & code.co_names) - scope.keys():
            if getattr(vars(builtins)[name], "__module__", None) not in ("builtins", "io", "_io"):
                self.state.read_global(vars(builtins), name, names)
        for name in _imports_of(code, scope):
            self._read_import(name, names)
        self.state.mention(names)

    def on_builtin(self, frame: types.FrameType, callee: Any) -> bool:
        """Handles a call of a built-in. Returns whether to report later calls of it from the same code."""
        home, name, caller = purity.home_of(callee), callee.__name__, _package_of(frame)
        if caller == "sol" or self._framework.owns(home):
            return False
        if purity.is_pure(home, name) and callee not in (getattr, vars, __import__):
            return False
        if not self._is_users(frame):
            if not self._framework.callers and purity.reaches_outside(home, name):
                self._give_up(f"the model calls {callee.__qualname__}(), whose effect cannot be recorded")
            return is_standard(caller)
        if callee is __import__:
            self.state.reaches_modules = True
        elif caller in purity.PURE_PYTHON and (home == "builtins" and name != "print"):
            return False
        elif callee in (getattr, vars):  # Called under an alias, which bypasses the shadow.
            self._reflect(frame)
            return True
        elif purity.is_getter(home, name):
            self.guard_getter(callee)
        else:
            self._give_up(f"the model calls {callee.__qualname__}(), whose effect cannot be recorded")
        return False

    def _on_result(self, frame: types.FrameType, result: Any) -> None:
        if _package_of(frame) in purity.EXCUSED:
            if frame.f_back is not None and self._is_users(frame.f_back):
                self._read_import(frame.f_locals.get("name", ""), _names_in(frame.f_back.f_code))
                self._read_module(result, _names_in(frame.f_back.f_code))
        elif self.state.holds_tensors(result):
            self.filled_cache = f"the cache of {frame.f_code.co_name}"
        else:
            self.state.follow(result)

    def _is_users(self, frame: types.FrameType | None) -> bool:
        """Whether the frame is the user's code. A frame of the standard library counts as its caller."""
        while frame is not None and is_standard(_package_of(frame)):
            frame = frame.f_back
        if frame is None or not self._framework.owns(_package_of(frame)):
            return frame is not None
        return (frame.f_globals.get("__name__"), frame.f_code.co_name) in self._framework.callers

    def _read_import(self, name: str, names: Collection[str]) -> None:
        self._imports.add(name)
        if (module := sys.modules.get(name)) is not None:
            self._read_module(module, names)

    def _read_module(self, module: Any, names: Collection[str]) -> None:
        if issubclass(type(module), types.ModuleType):
            self.state.read_module(module, names)
        self.state.follow(module)

    def _open_arguments(self, frame: types.FrameType) -> None:
        if self._is_users(frame):
            for value in list(frame.f_locals.values()):
                self.state.open(value)

    def _reflect(self, frame: types.FrameType) -> None:
        """The code may read any attribute of its variables, of the objects that it names, and of their layers."""
        owners = [*frame.f_locals.values(), *self.state.under(frame.f_code.co_names)]
        self.users_names.update(owner for owner in owners if type(owner) is str)
        for owner in owners:
            if not issubclass(type(owner), types.ModuleType) or not self._framework.is_library(owner.__name__):
                for each in self.layers_in(owner) if issubclass(type(owner), self._framework.layers) else [owner]:
                    self.state.open(each)

    def layers_in(self, layer: Any) -> list[Any]:
        """The layer and the layers inside it."""
        return [layer]


def _package_of(frame: types.FrameType) -> str:
    return package_of(frame.f_globals.get("__name__"))


def _result_of(getter: Callable[[], Any]) -> tuple[Any]:
    return (getter(),)


def _numpy_state() -> Any:
    random = sys.modules.get("numpy.random")
    state = None if random is None else random.get_state()
    return state and (state[0], state[1].tolist(), *state[2:])


def _names_in(code: types.CodeType) -> set[str]:
    """The names that the code mentions. A string constant may be an attribute's name too, or a dotted path."""
    texts = (constant for constant in code.co_consts if type(constant) is str and " " not in constant)
    return {*code.co_names, *(part for text in texts for part in (text, *text.split(".")))}


def _global_names(code: types.CodeType, scope: dict[str, Any]) -> list[str]:
    """The globals that the code uses. It scans the bytecode only where needed, and by hand, since `dis` is slow."""
    names = [name for name in code.co_names if name in scope and not is_shadow(name, scope[name])]
    stores = dis.opmap["STORE_GLOBAL"] in code.co_code[::2]
    if not stores and all(issubclass(type(scope[name]), _CODE_HOLDERS) for name in names):
        return names
    found, high = [], 0
    for operation, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument = high | low
        high = argument << 8 if operation == dis.EXTENDED_ARG else 0
        if operation in _GLOBAL_USES:
            found.append(code.co_names[argument >> _GLOBAL_USES[operation]])
    return found


def _imports_of(code: types.CodeType, scope: dict[str, Any]) -> Iterator[str]:
    """The modules that its import statements name, with the packages that they lie in."""
    steps = list(dis.get_instructions(code)) if dis.opmap["IMPORT_NAME"] in code.co_code[::2] else []
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, statement in zip(steps, steps[2:], strict=False):
        if statement.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError, TypeError):  # The statement itself raises then.
                path = importlib.util.resolve_name("." * level.argval + statement.argval, scope.get("__package__"))
                yield from (path, path.partition(".")[0])

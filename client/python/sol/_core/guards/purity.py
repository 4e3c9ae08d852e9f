"""The code and the objects that need no guard, because they hold nothing that a model computes with.

A function that is written in C and is not listed here may read or change anything, so a run that calls one is not
recorded.
"""

import sys
import types
from typing import Any

HEAP_TYPE = 1 << 9

# Packages whose objects keep only caches, locks and values that never change.
MACHINERY = frozenset(
    """abc ast builtins contextlib dataclasses enum functools importlib _frozen_importlib _frozen_importlib_external
    inspect logging numpy pathlib re sol typing warnings weakref _weakrefset""".split()  # noqa: SIM905
)
# Packages whose Python code depends only on its arguments. The C functions that it calls are judged separately.
PURE_PYTHON = frozenset(
    """abc ast bisect collections _collections_abc contextlib copy copyreg dataclasses dis enum fractions functools
    heapq inspect json keyword numbers operator re reprlib sre_compile sre_parse statistics string textwrap types typing
    weakref _weakrefset""".split()  # noqa: SIM905
)
# Packages that copy every attribute of an object.
COPIERS = frozenset({"copy", "dataclasses"})
# Packages that may do anything, since nothing but an imported module comes back to the model from them.
EXCUSED = frozenset({"logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib"})

# C modules whose functions depend only on their arguments, or work on objects whose contents are guarded.
_PURE_C = frozenset(
    """_abc _ast _bisect _blake2 _codecs _collections _contextvars _datetime _functools _hashlib _heapq _json _md5
    _opcode _operator _sha1 _sha2 _sha256 _sha3 _sha512 _sre _statistics _string _struct _thread _typing _warnings
    _weakref array binascii builtins cmath collections datetime functools gc itertools math numpy operator re types
    typing unicodedata weakref zlib""".split()  # noqa: SIM905
)
_PURE_FUNCTIONS = {
    "sys": {"_getframe", "_getframemodulename", "audit", "exc_info", "exception", "getsizeof", "intern"},
    "posix": {"fspath", "_path_normpath", "_path_splitroot_ex"},
}
# The exceptions in those modules. A lock that is not held by `with` would stay locked if the run were ended.
_IMPURE_FUNCTIONS = {
    "builtins": {"breakpoint", "globals", "id", "input", "print"},
    "_thread": {"acquire", "get_ident", "get_native_id", "start_joinable_thread", "start_new_thread"},
    "datetime": {"now", "today", "utcnow"},
    "numpy": {"fromfile", "tofile"},
}
# Functions that take no argument and change nothing, so a guard can call them again.
_GETTERS = {
    "sys": {"getfilesystemencoding", "getrecursionlimit", "is_finalizing"},
    "posix": {"cpu_count", "getcwd", "getpid", "getuid"},
    "_thread": {"get_ident", "get_native_id"},
}
# Modules with outside effects. Not even a framework's own code may call them.
_OUTSIDE_WORLD = frozenset({"time", "random", "_random", "posix", "_io", "io", "_socket", "_queue"})


def package_of(name: object) -> str:
    return name.partition(".")[0] if isinstance(name, str) else ""


def is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names


def is_native(kind: type) -> bool:
    """Whether the class itself keeps state in C."""
    return not kind.__flags__ & HEAP_TYPE or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def package_of_class(kind: type) -> str:
    """The class's package. Empty for an extension's class that names no module, and so claims to be a builtin."""
    package = package_of(kind.__module__)
    return "" if package == "builtins" and kind.__flags__ & HEAP_TYPE and is_native(kind) else package


def has_unknown_state(kind: type) -> bool:
    return any(is_native(base) and package_of_class(base) not in _PURE_C for base in kind.__mro__)


def home_of(callee: Any) -> str:
    """The package that implements a built-in function or method."""
    owner = callee.__self__
    if callee.__module__ or isinstance(owner, types.ModuleType):
        return package_of(callee.__module__ or owner.__name__)
    classes = (*owner.__mro__, *type(owner).__mro__) if issubclass(type(owner), type) else type(owner).__mro__
    written_in_c = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinFunctionType)
    found = (kind for kind in classes if isinstance(vars(kind).get(callee.__name__), written_in_c))
    # A static method does not know its class.
    return "builtins" if owner is None else package_of_class(next(found, type(owner)))


def is_pure(home: str, name: str) -> bool:
    if home in _PURE_C:
        return name not in _IMPURE_FUNCTIONS.get(home, ())
    return name in _PURE_FUNCTIONS.get(home, ())


def is_getter(home: str, name: str) -> bool:
    return name in _GETTERS.get(home, ())


def reaches_outside(home: str, name: str) -> bool:
    """Whether a call by a framework's own code has outside effects. It may stat files and read identities."""
    if home in _OUTSIDE_WORLD:
        return not (is_pure(home, name) or is_getter(home, name) or name in ("stat", "lstat"))
    return name.startswith("start_") if home == "_thread" else (home, name) == ("builtins", "print")

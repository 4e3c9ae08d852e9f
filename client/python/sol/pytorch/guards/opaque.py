"""Arguments whose contents SOL cannot guard, such as a tokenizer's Encoding or a weak reference.

Libraries pass many that the model never looks at. While a call is recorded each gives way to a stand-in, and any use of
that ends the recording. If none is used, later calls may have any object of the same class in its place.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sol._core.guards.purity import package_of

_OWN_MEMBERS = frozenset(
    "__class__ __class_getitem__ __del__ __getattribute__ __init__ __init_subclass__ __new__ __subclasshook__".split()  # noqa: SIM905
)
# These take a buffer in C, without a call that a stand-in would notice.
BUFFER_READERS = frozenset({"from_numpy", "frombuffer", "memoryview"})


class StandIn:
    __slots__ = ("_on_use", "_value")

    def __getattribute__(self, name: str) -> Any:
        value = original_of(self)
        kind = type(value)
        if name == "__class__":
            return kind
        if not (hasattr(kind, name) or kind.__dictoffset__ or hasattr(kind, "__getattr__")):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return getattr(_used(self), name)


def may_be_opaque(kind: type) -> bool:
    """False for constants such as `torch.strided`, which code tests with ``is``. No stand-in would notice that."""
    is_pytorchs = package_of(kind.__module__) == "torch" and kind is not torch.Generator
    return not (is_pytorchs or hasattr(kind, "__members__") or kind is type(NotImplemented))


def is_stand_in(value: Any) -> bool:
    return issubclass(type(value), StandIn)


def original_of(stand_in: Any) -> Any:
    return object.__getattribute__(stand_in, "_value")


def _used(stand_in: Any) -> Any:
    value = original_of(stand_in)
    object.__getattribute__(stand_in, "_on_use")(value)
    return value


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(_used(self), name)(*args, **kwargs)


@functools.lru_cache(256)
def _class_for(kind: type) -> type:
    special = [name for base in kind.__mro__ for name in vars(base) if name.startswith("__")]
    members = {
        name: _forwarding(name) for name in special if name not in _OWN_MEMBERS and callable(getattr(kind, name))
    }
    return type(kind.__name__, (StandIn,), members | {"__slots__": ()})


def stand_in_for(value: Any, on_use: Callable[[Any], None]) -> Any:
    kind: type = type(value)
    stand_in: Any = object.__new__(_class_for(kind))
    object.__setattr__(stand_in, "_value", value)
    object.__setattr__(stand_in, "_on_use", on_use)
    return stand_in

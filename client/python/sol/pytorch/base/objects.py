"""Takes containers and plain Python objects apart, and puts them together again without running their code."""

import collections
import enum
import operator
import types
import typing
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sol._core.guards.purity import is_native

VALUE_TYPES = frozenset(
    {type(None), type(...), bool, int, float, str, bytes, range, torch.dtype, torch.device, torch.memory_format}
)
# These are compared by identity. The guards watch their contents.
_REFERENCES = (type, enum.Enum, torch.nn.Module, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_BASES = (collections.OrderedDict, collections.defaultdict, dict, list, tuple, types.SimpleNamespace, object)

# The names of an object's slots and attributes, and a dict's keys. Its parts follow in that order, then a list's items.
Names = tuple[tuple[str, ...], tuple[str, ...], tuple[Any, ...]]


def is_reference(value: Any) -> bool:
    return isinstance(value, _REFERENCES)


class Form:
    """How the instances of one class hold their state."""

    def __init__(self, kind: type, base: Any) -> None:
        self.mutable = base is not tuple
        self._base = base
        self._mapping = issubclass(base, dict)
        self._has_dict = kind.__dictoffset__ != 0
        members = [(name, member) for owner in kind.__mro__ for name, member in vars(owner).items()]
        slots = [name for name, member in members if type(member) is types.MemberDescriptorType and name != "__dict__"]
        self._slots = tuple(slots) if self.mutable else ()
        self.has_attributes_alone = base is object and self._has_dict and not self._slots

    def split(self, value: Any) -> tuple[Names, list[Any]]:
        slots = tuple(name for name in self._slots if hasattr(value, name)) if self._slots else ()
        attributes = vars(value) if self._has_dict else {}
        parts = [*(getattr(value, name) for name in slots), *attributes.values()]
        if self._mapping:
            return (slots, tuple(attributes), tuple(self._base.keys(value))), [*parts, *self._base.values(value)]
        if self._base in (list, tuple):
            parts += self._base.__iter__(value)
        return (slots, tuple(attributes), ()), parts

    def fill(self, value: Any, names: Names, parts: Sequence[Any]) -> None:
        slots, attributes, keys = names
        for name, part in zip(slots, parts, strict=False):
            object.__setattr__(value, name, part)
        if self._has_dict:
            vars(value).clear()
            vars(value).update(zip(attributes, parts[len(slots) :], strict=False))
        items = parts[len(slots) + len(attributes) :]
        if self._mapping:
            self._base.clear(value)
            for key, item in zip(keys, items, strict=True):
                self._base.__setitem__(value, key, item)
        elif self._base is list:
            list.__setitem__(value, slice(None), items)

    def make(self, kind: Any, names: Names, parts: Sequence[Any]) -> Any:
        if self.mutable:
            value = self._base.__new__(kind)
        else:
            items = parts[len(names[1]) :]
            value = kind(items) if is_native(kind) else tuple.__new__(kind, items)
        self.fill(value, names, parts)
        return value


_forms: weakref.WeakKeyDictionary[type, Form | None] = weakref.WeakKeyDictionary()


def register_form(kind: type, form: Form) -> None:
    _forms[kind] = form


def form_of(kind: type) -> Form | None:
    """None for a class whose instances have state in C, or a finalizer."""
    try:
        return _forms[kind]
    except KeyError:
        base = next(base for base in _BASES if issubclass(kind, base))
        hidden = any(is_native(owner) and owner not in (*_BASES, typing.Generic) for owner in kind.__mro__)
        plain = kind is not object and not hasattr(kind, "__del__") and (base is tuple or not hidden)
        return _forms.setdefault(kind, Form(kind, base) if plain else None)


def replacing(
    value: Any, replace: Callable[[Any], Any], seen: set[int], rename: Callable[[Names], Names] = lambda names: names
) -> Any:
    """Replaces the parts of containers and objects, at any depth, and in place where it can. `rename` gets the keys."""
    kind = type(value)
    if kind in VALUE_TYPES or id(value) in seen:
        return value
    if (new := replace(value)) is not value or is_reference(value) or (form := form_of(kind)) is None:
        return new
    if form.mutable:
        seen.add(id(value))
    names, parts = form.split(value)
    new_names, new_parts = rename(names), [replacing(part, replace, seen, rename) for part in parts]
    if new_names is names and all(map(operator.is_, parts, new_parts)):
        return value
    if not form.mutable:
        return form.make(kind, new_names, new_parts)
    form.fill(value, new_names, new_parts)
    return value

"""Finds the places in which a model keeps tensors, to name those and to notice when a call replaces one."""

import functools
import gc
import types
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sol._core.trees import flatten

_MOST_VISITED = 200_000
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_LEAVES = (type(None), bool, int, float, str, bytes, type, types.ModuleType, torch.Tensor)


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def tensors_of(tree: Any) -> list[torch.Tensor]:
    return flatten(tree, is_tensor)[0]


@dataclass(frozen=True)
class Slot:
    """An attribute, an item, a global or a closure variable."""

    name: str  # The path to it, such as "cache.layers.0.keys".
    holder: Any  # A dict, a list or a cell.
    key: Any = None

    @property
    def address(self) -> Hashable:
        return id(self.holder), self.key

    def get(self) -> Any:
        """None if it is empty."""
        if type(self.holder) is types.CellType:
            return next(iter(gc.get_referents(self.holder)), None)
        if isinstance(self.holder, list):
            return self.holder[self.key] if self.key < len(self.holder) else None
        return self.holder.get(self.key)

    def set(self, value: Any) -> None:
        if type(self.holder) is types.CellType:
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


# By address, each slot that holds a tensor or a tuple with tensors, and that value.
Bindings = dict[Hashable, tuple[Slot, Any]]


def bindings_under(roots: Mapping[str, Any]) -> Bindings:
    """Searches breadth first, so each slot is named by its shortest path."""
    found: Bindings = {}
    queue = list(roots.items())
    seen = set(map(id, roots.values()))
    for path, owner in queue:
        slots = list(_slots_of(owner, path))
        parts = [(slot.name, slot.get()) for slot in slots]
        for slot, (_, value) in zip(slots, parts, strict=True):
            if _is_tensors(value):
                found.setdefault(slot.address, (slot, value))
        for name, value in [*parts, *_fixed_parts_of(owner, path)]:
            if not issubclass(type(value), _LEAVES) and id(value) not in seen and len(seen) < _MOST_VISITED:
                seen.add(id(value))
                queue.append((name, value))
    return found


def names_in(bindings: Bindings) -> dict[int, str]:
    """A name for each tensor, by its id."""
    names: dict[int, str] = {}
    for slot, value in bindings.values():
        for number, tensor in enumerate(tensors_of(value)):
            names.setdefault(id(tensor), slot.name if tensor is value else _joined(slot.name, number))
    return names


def _is_tensors(value: Any) -> bool:
    if issubclass(type(value), tuple):
        return any(map(_is_tensors, value))
    return issubclass(type(value), torch.Tensor)


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _slots_of(owner: Any, path: str) -> Iterator[Slot]:
    kind = type(owner)
    if kind is types.FunctionType:
        cells = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
        yield from (Slot(name, cell) for name, cell in cells)
        yield from (Slot(name, owner.__globals__, name) for name in owner.__code__.co_names)
    elif issubclass(kind, list):
        yield from (Slot(_joined(path, index), owner, index) for index in range(len(owner)))
    elif issubclass(kind, dict):
        yield from (Slot(_joined(path, key), owner, key) for key in list(owner) if type(key) in (str, int))
    elif kind.__dictoffset__ and not issubclass(kind, _LEAVES):
        attributes = object.__getattribute__(owner, "__dict__")
        tables = _MODULE_TABLES if issubclass(kind, torch.nn.Module) else ()
        for table in tables:
            yield from _slots_of(attributes.get(table), path)
        yield from (slot for slot in _slots_of(attributes, path) if slot.key not in tables)


def _fixed_parts_of(owner: Any, path: str) -> list[tuple[str, Any]]:
    """The parts that no call can replace."""
    kind = type(owner)
    if kind is types.MethodType:
        return [(path, owner.__self__), (path, owner.__func__)]
    if issubclass(kind, functools.partial):
        return [(path, owner.func), (path, owner.args), (path, owner.keywords)]
    return [(_joined(path, index), part) for index, part in enumerate(owner)] if issubclass(kind, tuple) else []

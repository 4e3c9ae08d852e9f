"""Attributes in which a model stores tensors as it runs, such as a recurrent state or the weight of `weight_norm`.

Their identity cannot be guarded, since each call replaces them. So they count as one more argument, which the call
reads and changes as it would a KV cache.
"""

from collections.abc import Sequence
from typing import Any

import torch

from sol import _native
from sol._core.guards.snapshots import ABSENT, DICT, Snapshot, changed_keys
from sol.pytorch.base.objects import Form, Names, register_form
from sol.pytorch.base.tensors import PLAIN_TYPES, obstacle_in

# An attribute dict, and a name in it.
Attribute = tuple[dict[str, Any], str]
_SEQUENCES = (tuple, torch.Size)


class Carried:
    def __init__(self, attributes: Sequence[Attribute] = (), resizes: bool = False) -> None:
        self.attributes = list(attributes)
        self.resizes = resizes  # Whether their sizes are known to change.

    def keys(self) -> set[tuple[int, str]]:
        return {(id(table), name) for table, name in self.attributes}

    def with_those_of(self, other: "Carried") -> "Carried":
        known = self.keys()
        more = [(table, name) for table, name in other.attributes if (id(table), name) not in known]
        return Carried(self.attributes + more, self.resizes or other.resizes)

    def names_by_owner(self) -> dict[int, frozenset[str]]:
        """By the ids of the dicts."""
        names: dict[int, frozenset[str]] = {}
        for table, name in self.attributes:
            names[id(table)] = names.get(id(table), frozenset()) | {name}
        return names


class _CarriedForm(Form):
    """It reads and writes the model's own dicts. Tuples are taken apart, so that the sizes in them can be variable."""

    def __init__(self) -> None:
        super().__init__(Carried, object)
        self.has_attributes_alone = False

    def split(self, value: Carried) -> tuple[Names, list[Any]]:
        structure, parts = list[Any](), list[Any]()
        for table, name in value.attributes:
            stored: Any = table.get(name)
            structure.append((type(stored), len(stored)) if type(stored) in _SEQUENCES else name in table)
            parts += stored if type(stored) in _SEQUENCES else [stored]
        return ((), (), tuple(structure)), parts

    def fill(self, value: Carried, names: Names, parts: Sequence[Any]) -> None:
        rest = iter(parts)
        for (table, name), form in zip(value.attributes, names[2], strict=True):
            table[name] = form[0]([next(rest) for _ in range(form[1])]) if type(form) is tuple else next(rest)
            if form is False:
                del table[name]


register_form(Carried, _CarriedForm())


def _can_be_carried(value: Any) -> bool:
    if type(value) in _SEQUENCES:
        return all(type(item) is int or _is_tensor(item) for item in value)
    return value is None or value is ABSENT or type(value) is int or _is_tensor(value)


def _is_tensor(value: Any) -> bool:
    return type(value) in PLAIN_TYPES and type(value) is not torch.nn.Parameter and obstacle_in(value) is None


def _shapes_in(value: Any) -> list[Any]:
    items = value if type(value) in _SEQUENCES else [value]
    return [(item.dtype, item.shape) for item in items if _is_tensor(item)]


def stores_in(snapshots: list[Snapshot]) -> Carried | None:
    """What has changed since the snapshots, if all of that can be carried and some of it is a tensor."""
    found, has_tensor = Carried(), False
    for snapshot in snapshots:
        if _native.snapshots_hold([snapshot]):
            continue
        kind, table, items = snapshot
        before = dict(zip(items[::2], items[1::2], strict=True)) if kind == DICT else {}
        names = changed_keys(snapshot) if kind == DICT else []
        if not names or any(type(name) is not str for name in names):
            return None
        for name in sorted(names):
            old, new = before.get(name, ABSENT), table.get(name, ABSENT)
            if not (_can_be_carried(old) and _can_be_carried(new)):
                return None
            found.attributes.append((table, name))
            found.resizes |= _shapes_in(old) != _shapes_in(new)
            has_tensor |= bool(_shapes_in(new))
    return found if has_tensor else None

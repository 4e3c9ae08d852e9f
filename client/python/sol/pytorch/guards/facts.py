"""What a model has read of its arguments that neither the key of its calls nor its plan checks."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from sol._core.guards.snapshots import equivalent
from sol._core.guards.state import State
from sol.pytorch.base.objects import VALUE_TYPES
from sol.pytorch.base.refusals import NeedsDynamo

from .arguments import Call, Leaves


def _fact_of(tensor: torch.Tensor, name: str, known: Collection[int]) -> Any:
    """A tensor's property, for comparing. One that is a tensor counts by identity if that is guarded."""
    value = getattr(tensor, name)
    return (id(value) if id(value) in known else True) if isinstance(value, torch.Tensor) else value


class Facts:
    """The properties of tensors that interception.py reports, and the attributes that have been set on arguments."""

    def __init__(self, call: Call, state: State) -> None:
        self._positions = {id(tensor): position for position, tensor in enumerate(call.tensors)}
        self._state = state
        self._known: Collection[int] = ()
        self._properties: dict[tuple[int, str], Any] = {}
        self._names: frozenset[str] = frozenset()
        self._attributes: list[list[Any]] = []

    @property
    def are_about_attributes_alone(self) -> bool:
        """Whether the facts hold for any tensors that have no attributes."""
        return not self._properties and not self._attributes

    def read(self, tensor: torch.Tensor, name: str) -> None:
        known = self._state.tensors
        if id(tensor) in self._positions:
            self._properties.setdefault((self._positions[id(tensor)], name), _fact_of(tensor, name, known))
        elif id(tensor) in known:
            self._state.guard_probe(functools.partial(_probe, tensor, name, frozenset(known)))

    def close(self, call: Call, names: Collection[str]) -> None:
        """Completes the facts after the run, whose code has mentioned `names`."""
        self._known, self._names = frozenset(self._state.tensors), frozenset(names)
        self._attributes = self._attributes_of(call)
        del self._state, self._positions
        if any(type(value) not in VALUE_TYPES for _, _, value in self._attributes):
            raise NeedsDynamo("the model may read an object that is an attribute of an argument tensor")

    def hold_for(self, call: Leaves) -> bool:
        for (position, name), value in self._properties.items():
            if _fact_of(call.tensors[position], name, self._known) != value:
                return False
        return equivalent(self._attributes_of(call), self._attributes) if self._names else True

    def _attributes_of(self, call: Leaves) -> list[list[Any]]:
        if not any(map(vars, call.tensors)):
            return []
        tables = enumerate(map(vars, call.tensors))
        return [[i, name, table[name]] for i, table in tables for name in sorted(table.keys() & self._names)]


def _probe(tensor: torch.Tensor, name: str, known: Collection[int]) -> list[Any]:
    return [_fact_of(tensor, name, known)]

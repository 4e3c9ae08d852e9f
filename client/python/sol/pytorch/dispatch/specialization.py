"""What SOL knows about the calls that resemble one recorded call."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from sol import _native
from sol._core.config import config
from sol._core.guards.snapshots import Snapshot
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.base.tensors import size_carrier
from sol.pytorch.capture.dimensions import VARIABLE_INTEGERS
from sol.pytorch.capture.recording import Capture, Recording
from sol.pytorch.execute.compiled_graph import CompiledGraph
from sol.pytorch.guards.arguments import Call


class Specialization:
    """A compiled graph, with the parameters that it reads and the snapshots that it depends on."""

    compiled: CompiledGraph  # It is set once the plans are there.

    def __init__(self, recording: Recording, capture: Capture, call: Call) -> None:
        self.template = capture.template
        self.conditions = recording.conditions
        self.guard = _native.Guard(recording.conditions)
        self.facts = capture.facts
        self.verified = False
        self.announced = False  # Whether its fallbacks have been logged.
        self._variable = recording.symbols.integers
        self._fixed = [(i, integer) for i, integer in enumerate(call.integers) if i not in self._variable]
        self.parameters = capture.inputs[len(call.tensors) + len(self._variable) :]
        # The ids of the tensors and objects that the model holds.
        self.state = recording.reachable | {id(target) for _, target, _ in recording.snapshots}
        self.roles = self._roles_of(call)
        self.minds_gradients = torch.is_grad_enabled() or any(step.grad_enabled for step in capture.graph.steps)
        self._trainable = [parameter.requires_grad for parameter in self.parameters]
        self.owned = recording.reachable.intersection(map(id, self.parameters))

    def applies_to(self, call: Call) -> bool:
        integers = call.integers
        if integers and not (
            all(integers[position] == integer for position, integer in self._fixed)
            and all(integers[position] in VARIABLE_INTEGERS for position in self._variable)
        ):
            return False
        if self.roles != self._roles_of(call) or not self.facts.hold_for(call):
            return False
        if self.minds_gradients and self._trainable != [parameter.requires_grad for parameter in self.parameters]:
            return False
        return self.guard.holds()

    def _roles_of(self, call: Call) -> list[int] | None:
        """Which arguments are also part of the model's own state. A recording cannot tell the two roles apart."""
        values = (*call.tensors, *call.objects)
        if self.state.isdisjoint(map(id, values)):
            return None
        return [id(value) if id(value) in self.state else 0 for value in values]

    def run(self, call: Call, journal: Journal | None = None) -> list[Any] | None:
        """None if the compiled graph does not fit this call."""
        inputs = [*call.tensors, *(size_carrier(call.integers[i]) for i in self._variable), *self.parameters]
        return self.compiled.run(inputs, journal)


@dataclass
class Refusal:
    """Why such calls are not traced, remembered so that they are not recorded again and again."""

    kind: type[Unsupported]
    reason: str
    snapshots: list[Snapshot]
    expires: float
    settings: dict[str, Any]

    def stands(self) -> bool:
        same_settings = all(config[key] == value for key, value in self.settings.items())
        return time.monotonic() < self.expires and same_settings and _native.snapshots_hold(self.snapshots)

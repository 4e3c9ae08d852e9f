"""What SOL knows about the calls that resemble one recorded call."""

import functools
import time
from dataclasses import dataclass
from typing import Any

import torch

from sol import _native
from sol._core.config import config
from sol._core.guards.snapshots import Snapshot
from sol._core.stats import count
from sol.pytorch.base.deferred import plain
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.mapped import release_mapped
from sol.pytorch.base.modes import is_profiling
from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.base.tensors import size_carrier
from sol.pytorch.capture.dimensions import VARIABLE_INTEGERS
from sol.pytorch.capture.recording import Capture, Recording
from sol.pytorch.execute.compiled_graph import CompiledGraph
from sol.pytorch.graph.tracking import FunctionCall
from sol.pytorch.guards.arguments import Call, Leaves

from .example import Example


class Specialization:
    """A compiled graph, with the parameters that it reads and the snapshots that it depends on."""

    compiled: CompiledGraph  # It is set once the plans are there.

    def __init__(self, name: str, recording: Recording, capture: Capture, call: Call) -> None:
        self.name = name
        self.example: Example | None = None
        self.symbols = recording.symbols
        self.input_names: list[str] = []  # For messages: those of the inputs that come from the call.
        self.fixed: dict[str, str] = {}  # The sizes that have changed and are fixed all the same, with the causes.
        self.is_reused = False
        self.last_use = 0  # Its kind's number of calls by then.
        self.template = capture.template
        self.conditions = recording.conditions
        self.guard = _native.Guard(recording.conditions)
        self.facts = capture.facts
        self.verified = False
        self.announced = False  # Whether its fallbacks have been logged.
        self._detached = capture.detached
        self._variable = recording.symbols.integers
        self._fixed = [(i, integer) for i, integer in enumerate(call.integers) if i not in self._variable]
        self.parameters = capture.inputs[len(call.tensors) + len(self._variable) :]
        # The ids of the tensors and objects that the model holds.
        self.state = recording.reachable | {id(target) for _, target, _ in recording.snapshots}
        self.roles = self._roles_of(call)
        self.minds_gradients = torch.is_grad_enabled() or any(step.grad_enabled for step in capture.graph.steps)
        self._trainable = [parameter.requires_grad for parameter in self.parameters]
        self.owned = recording.reachable.intersection(map(id, self.parameters))

    def applies_to(self, call: Leaves) -> bool:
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

    def _roles_of(self, call: Leaves) -> list[int] | None:
        """Which arguments are also part of the model's own state. A recording cannot tell the two roles apart."""
        values = (*call.tensors, *call.objects, *call.opaque)
        if self.state.isdisjoint(map(id, values)):
            return None
        return [id(value) if id(value) in self.state else 0 for value in values]

    def inputs_for(self, call: Leaves) -> list[torch.Tensor]:
        inputs = [*call.tensors, *(size_carrier(call.integers[i]) for i in self._variable), *self.parameters]
        for position in call.caches and call.caches - self.compiled.caches:
            inputs[position] = plain(inputs[position])
        for position in self._detached:
            inputs[position] = inputs[position].detach()
        return inputs

    def run(self, call: Leaves, journal: Journal | None = None) -> list[Any] | None:
        """None if the compiled graph does not fit this call."""
        if not is_profiling():
            return self.compiled.run(self.inputs_for(call), journal)
        with torch.profiler.record_function(f"sol::{self.name}"):
            return self.compiled.run(self.inputs_for(call), journal)

    def finish(self, call: Leaves, outputs: list[Any]) -> Any:
        """Counts a run that has served the user's call, and makes its result."""
        if (compiled := self.compiled).fallbacks:
            count("fallback_ops", len(compiled.fallbacks) - compiled.library_calls)
            count("library_calls", compiled.library_calls)
        return self.template.build(call, outputs)

    def release_sources(self) -> None:
        """For after PyTorch has run the model: gives back the memory that only it needs, if the weights are frozen."""
        if any(launch.frozen for launch in self.compiled.launches):
            release_mapped(self.parameters)
            release_freed_memory()

    @property
    def has_gradients(self) -> bool:
        return any(launch.backward for launch in self.compiled.launches)

    @functools.cached_property
    def can_be_repeated(self) -> bool:
        """Whether a run can be undone. The user's own operators and functions may do anything."""
        steps = self.compiled.graph.steps
        changes_history = any(n.root.step is None and n.requires_grad for s in steps if s.tracked for n in s.writes)
        runs_users_code = any(step.schema.custom or isinstance(step.func, FunctionCall) for step in steps)
        return not (changes_history or runs_users_code or self.roles)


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

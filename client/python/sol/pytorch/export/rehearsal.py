"""Runs a method in PyTorch before it is recorded, which fills the model's caches and shows what its state is.

What only the first call changes, such as a table that is computed on demand, stays as that call leaves it. What the
second call changes too is state, and gets back the value that it had before the first.
"""

import collections
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sol._core.tolerance import TOLERANCES
from sol._core.trees import Form, flatten, rebuild
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.verify.verification import difference

from .slots import Bindings, Slot, bindings_under, is_tensor, names_in, tensors_of
from .state import State, type_of
from .writes import WriteLog, storages_of


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass
class Function:
    """A method with the form of its arguments."""

    model: Callable[..., Any]
    form: Form
    roots: Mapping[str, Any]  # By name, the objects from which its tensors can be reached.

    def call(self, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], Form]:
        args, kwargs = rebuild(self.form, tensors)
        results, form = flatten(self.model(*args, **kwargs), is_tensor)
        return list(map(dense, results)), form


@dataclass
class _Run:
    before: Bindings
    after: Bindings = field(default_factory=dict)
    log: WriteLog = field(default_factory=WriteLog)
    results: list[torch.Tensor] = field(default_factory=list)
    form: Form = None

    def replaced(self) -> list[Slot]:
        """The slots whose tensors have given way to something else."""
        now = {address: value for address, (_, value) in self.after.items()}
        return [slot for address, (slot, value) in self.before.items() if now.get(address) is not value]

    def changed_values(self) -> dict[Hashable, list[torch.Tensor]]:
        """By address, copies of what the slots hold that the run has changed. Call it before anything else runs."""
        written, replaced = set(map(id, self.log.written())), {slot.address for slot in self.replaced()}
        return {
            address: list(map(dense, tensors_of(value)))
            for address, (_, value) in self.after.items()
            if address in replaced or not written.isdisjoint(map(id, storages_of(value)))
        }


class Rehearsal:
    """Rehearses a library's methods one after another, each from the initial state, and adds to `state`."""

    def __init__(self, state: State, has_several_methods: bool) -> None:
        self._state = state
        self._has_several_methods = has_several_methods
        self._shared: set[Hashable] = set()  # The slots whose memory another slot has held at the same time.
        self._written: dict[Hashable, Slot] = {}  # Those whose tensors have been written in place.

    def rehearse(self, function: Function, given: list[torch.Tensor]) -> tuple[list[torch.Tensor], Form]:
        """Returns inputs that the function accepts, and its result's form."""
        # Examples from torch.empty may hold any floats, and out-of-range indices.
        inputs = [dense(t.detach().cpu()) for t in given]
        inputs = [t if not t.is_floating_point() or bool((t.abs() < 1e6).all()) else t.zero_() for t in inputs]
        first = _Run(bindings_under(function.roots))
        try:
            self._run(first, function, inputs)
        except IndexError:
            inputs = [torch.zeros_like(t) for t in inputs]
            self._run(first, function, inputs)
        if first.log.written() or first.replaced() or first.after.keys() - first.before.keys():
            values = first.changed_values()
            self._find_state(function, inputs, first)
            self._require_repeatable(function, inputs, first, values)
        return inputs, first.form

    def _run(self, run: _Run, function: Function, inputs: list[torch.Tensor]) -> None:
        copies = list(map(dense, inputs))
        try:
            with torch.random.fork_rng(devices=[]), run.log:
                run.results, run.form = function.call(copies)
        except BaseException:
            _take_back(run)
            raise
        run.after = bindings_under(function.roots)
        written = set(map(id, run.log.written()))
        for address, (slot, value) in run.before.items():
            if not written.isdisjoint(map(id, storages_of(value))):
                self._written[address] = slot
        self._shared |= _sharing_memory(run.before) | _sharing_memory(run.after)

    def _find_state(self, function: Function, inputs: list[torch.Tensor], first: _Run) -> None:
        second = _Run(first.after)
        try:
            self._run(second, function, inputs)
        except Exception:  # A cache may have no room for the example twice.
            _take_back(first)
            second = _Run(bindings_under(function.roots))
            self._run(second, function, inputs)
        written = second.log.written_and_older()
        slots = {slot.address: slot for slot in second.replaced()}
        slots |= {slot.address: slot for slot in first.replaced() if self._is_set_again(slot, first)}
        initial = {address: first.before[address][1] for address in slots if address in first.before}
        names = names_in(second.before)
        restored = [*self._state.storages, *written, *storages_of([*initial.values()])]
        second.log.undo(restored)
        first.log.undo(restored)
        for address, slot in slots.items():
            slot.set(initial.get(address))
        for address, slot in slots.items():
            _require_fixed_type(slot, initial.get(address), second.after.get(address, (slot, None))[1])
            self._state.add_slot(slot, initial[address])
        for storage in filter(first.log.has_computed, written):
            tensors = tensors_of([value for _, value in second.before.values()])
            name = next((f'"{names[id(t)]}"' for t in tensors if storage in storages_of(t)), "its state")
            raise Unsupported(f"its first call computes {name}; create it beforehand, or fill it with a constant")
        self._state.add_storages(written)
        for address in self._shared & self._written.keys():
            if self._state.has_slot(slot := self._written[address]):
                raise Unsupported(f'it replaces "{slot.name}" and writes it in place, while it shares its memory')

    def _is_set_again(self, slot: Slot, first: _Run) -> bool:
        """A method that always puts the same tensor into a slot changes nothing, unless another one has run between."""
        before, after = first.before[slot.address], first.after.get(slot.address, (slot, None))
        return self._has_several_methods and type_of(before[1]) == type_of(after[1])

    def _require_repeatable(
        self, function: Function, inputs: list[torch.Tensor], first: _Run, values: dict[Hashable, list[torch.Tensor]]
    ) -> None:
        """A library's first call runs the plan of the later ones, so from the initial state the two must agree."""
        if not self._state:
            return
        again = _Run(bindings_under(function.roots))
        self._run(again, function, inputs)
        others = again.changed_values()
        _take_back(again)
        both = [address for address in values if address in others]
        expected = first.results + [tensor for address in both for tensor in values[address]]
        results = again.results + [tensor for address in both for tensor in others[address]]
        if difference(results, expected, TOLERANCES["float32"]):
            raise Unsupported("its first call differs from later ones by more than its tensors, which are all it keeps")


def _take_back(run: _Run) -> None:
    """Undoes the run's changes to the tensors that were there before it."""
    run.log.undo(run.log.written_and_older())
    for slot, value in run.before.values():
        if slot.get() is not value and type_of(slot.get()) == type_of(value):
            slot.set(value)


def _sharing_memory(bindings: Bindings) -> set[Hashable]:
    owners: dict[int, set[Hashable]] = collections.defaultdict(set)
    for address, (_, value) in bindings.items():
        for storage in storages_of(value):
            owners[id(storage)].add(address)
    return {address for addresses in owners.values() if len(addresses) > 1 for address in addresses}


def _require_fixed_type(slot: Slot, initial: Any, later: Any) -> None:
    if initial is None:
        raise Unsupported(
            f'each call replaces "{slot.name}", which has no initial value; '
            "state is made beforehand or updated in place, as transformers' StaticCache is"
        )
    if type_of(initial) != type_of(later):
        raise Unsupported(
            f'it replaces "{slot.name}" with a tensor of another shape or dtype; '
            "state has a fixed size, as transformers' StaticCache has"
        )

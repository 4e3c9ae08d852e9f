"""What a model's calls change: the memory that they write in place, and the tensors that they replace with others."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sol._core.trees import flatten, rebuild
from sol.pytorch.base.refusals import Unsupported

from .slots import Slot, is_tensor, tensors_of
from .writes import storages_of


@dataclass(eq=False)
class StateTensor:
    name: str
    tensor: torch.Tensor  # The model's own. Between recordings it has its initial value.
    batch_axis: int = -1

    @property
    def starts_as_zeros(self) -> bool:
        return not self.tensor.contiguous().flatten().view(torch.uint8).any()

    def axes_like(self, batch: int) -> list[int]:
        """The dimensions that could follow the batch size. Only for zeros is the value known at every size."""
        can_grow = self.tensor.is_contiguous() and self.starts_as_zeros
        return [axis for axis, size in enumerate(self.tensor.shape) if size == batch and can_grow]


class _Replaced(NamedTuple):
    slot: Slot
    original: Any
    stand_in: Any  # A copy that nothing else refers to. It is in the slot while the model is exported.


def type_of(value: Any) -> Any:
    """Equal for two values if one can take the other's place in the state."""
    tensors, form = flatten(value, is_tensor)
    return form, [(tensor.dtype, tensor.shape) for tensor in tensors]


class State:
    """The state that all of a library's methods share. A replaced tensor is treated as if it were written in place."""

    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}  # By id.
        self._replaced: dict[Hashable, _Replaced] = {}  # By the slots' addresses.

    def __bool__(self) -> bool:
        return bool(self._storages)

    @property
    def storages(self) -> list[torch.UntypedStorage]:
        return list(self._storages.values())

    def holds(self, tensor: torch.Tensor) -> bool:
        return any(id(storage) in self._storages for storage in storages_of(tensor))

    def has_slot(self, slot: Slot) -> bool:
        return slot.address in self._replaced

    def add_storages(self, storages: Iterable[torch.UntypedStorage]) -> None:
        self._storages |= {id(storage): storage for storage in storages}

    def add_slot(self, slot: Slot, initial: Any) -> None:
        if not self.has_slot(slot):
            tensors, form = flatten(initial, is_tensor)
            copies = [tensor.detach().clone() for tensor in tensors]
            self._replaced[slot.address] = _Replaced(slot, initial, rebuild(form, copies))
            self.add_storages(storages_of(copies))
        slot.set(self._replaced[slot.address].stand_in)

    def write_back(self) -> None:
        """Ends a call: copies each tensor that it has put into a slot to the stand-in, which returns to that slot."""
        copies = []
        for slot, _, stand_in in self._replaced.values():
            value = slot.get()
            slot.set(stand_in)
            if flatten(value, is_tensor)[1] != flatten(stand_in, is_tensor)[1]:
                raise Unsupported(f'it replaces "{slot.name}" with something of another kind')
            # All are read before any is written, because a call may shift values from slot to slot.
            pairs = zip(tensors_of(stand_in), tensors_of(value), strict=True)
            copies += [(slot, old, new.clone()) for old, new in pairs if new is not old]
        for slot, old, new in copies:
            if old.dtype != new.dtype or old.shape != new.shape:  # A plan checks this comparison at its own sizes.
                raise Unsupported(f'it replaces "{slot.name}" with a tensor of another shape or dtype')
            old.copy_(new)

    def close(self) -> None:
        """Gives the model its own tensors back."""
        for slot, original, _ in self._replaced.values():
            slot.set(original)


@contextlib.contextmanager
def resized(state: list[StateTensor], shapes: list[list[int]]) -> Iterator[None]:
    """For a while, gives the model's tensors those shapes. One whose shape changes is zeros."""
    changed = [(each.tensor, each.tensor.data, shape) for each, shape in zip(state, shapes, strict=True)]
    changed = [(tensor, data, shape) for tensor, data, shape in changed if list(data.shape) != shape]
    try:
        for tensor, data, shape in changed:
            tensor.data = data.new_zeros(shape)
        yield
    finally:
        for tensor, data, _ in changed:
            tensor.data = data

"""Decides which of a call's dimensions and integers are variable."""

from dataclasses import dataclass, field

import torch

from sol.pytorch.guards.arguments import Call
from sol.pytorch.guards.carried import Carried

VARIABLE_INTEGERS = range(1, 2**31)  # The values that a variable size can have.


@dataclass
class Symbols:
    """The variable sizes of one recording. A variable integer is the size of a carrier, which follows the tensors."""

    numbers: dict[tuple[int, int], int] = field(default_factory=dict)  # The symbol for each (input, dimension).
    integers: list[int] = field(default_factory=list)  # The positions of the variable ones.
    tentative: list[int] = field(default_factory=list)  # Symbols that stay variable only if `vdims` says so.
    vdims: tuple[bool, ...] = ()
    retry: bool = False  # Calls of this kind have been recorded before.
    obstacle: str = ""  # What has kept the model from taking any symbolic size.


# An axis as (the position of its tensor, the tensor's rank, the axis), or an integer as (its position,).
Axis = tuple[int, ...]


class Dimensions:
    """Makes variable the batch, any size that has been seen to change, and sequence lengths if there is a KV cache."""

    def __init__(self, vdims: tuple[bool, ...], changing: set[Axis] | None = None) -> None:
        """All of a model's kinds of call share `changing`, so that training teaches validation, for example."""
        self._vdims = vdims
        self._changing = set() if changing is None else changing
        self._seen: list[list[tuple[int, ...]]] = []

    def symbols(self, call: Call) -> Symbols:
        """Dimensions of different tensors that have always been equal share a symbol."""
        shapes = [*(tuple(tensor.shape) for tensor in call.tensors), *((integer,) for integer in call.integers)]
        self._seen = [*self._seen[:1], *self._seen[1:][-3:], shapes]
        symbols = Symbols(vdims=self._vdims, retry=len(self._seen) > 1)
        numbers: dict[object, int] = {}
        resizes = call.carried is not None and call.carried.resizes
        activations = [(position, t) for position, t in enumerate(call.tensors) if type(t) is not torch.nn.Parameter]
        batch = next((tensor.shape[0] for _, tensor in activations if tensor.dim() > 0), None)
        for position, tensor in activations:
            histories: list[tuple[int, ...]] = []
            for axis, size in enumerate(tensor.shape):
                history = tuple(seen[position][axis] for seen in self._seen)
                is_batch, changes = axis == 0 and size == batch, self._changes((position, tensor.dim(), axis), history)
                if size > 0 and resizes and position >= call.given[0]:
                    symbols.numbers[position, axis] = numbers.setdefault((position, axis), len(numbers))
                elif size > 0 and (is_batch or changes or _is_length(call, position, axis)):
                    label = is_batch, history, 0 if is_batch else histories.count(history)
                    histories += [] if is_batch else [history]
                    symbols.numbers[position, axis] = numbers.setdefault(label, len(numbers))
                elif size > 0 and any(self._vdims[1:]):
                    symbols.tentative.append(len(numbers))
                    symbols.numbers[position, axis] = numbers.setdefault((position, axis), len(numbers))
        for position, integer in enumerate(call.integers):
            history = tuple(seen[len(call.tensors) + position][0] for seen in self._seen)
            is_carried = position >= call.given[1]
            if integer in VARIABLE_INTEGERS and (is_carried or self._changes((position,), history)):
                carrier = len(call.tensors) + len(symbols.integers)
                key = (carrier, 0) if is_carried else (False, history, 0)
                symbols.numbers[carrier, 0] = numbers.setdefault(key, len(numbers))
                symbols.integers.append(position)
        return symbols

    def _changes(self, axis: Axis, history: tuple[int, ...]) -> bool:
        """A size of 1 stays fixed until it changes in this kind of call, since a token's kernels gain most by that."""
        if len(set(history)) > 1:
            self._changing.add(axis)
            return True
        return history[-1] > 1 and axis in self._changing


def _is_length(call: Call, position: int, axis: int) -> bool:
    """Whether the axis is probably a sequence length that will grow, since the call has a cache object."""
    tensor = call.tensors[position]
    if position in call.held and tensor.dim() > 2:
        return axis == tensor.dim() - 2
    has_cache = any(type(value) not in (list, dict, Carried) for value in call.objects)
    return has_cache and not tensor.is_floating_point() and axis == tensor.dim() - 1 and tensor.shape[axis] > 1

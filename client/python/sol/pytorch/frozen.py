"""With ``freeze``, a plan folds and packs its weights once."""

import operator
import weakref
from typing import Any

import torch

from .. import _native
from .graph import Graph
from .offload import Runner
from .partition import Segment
from .tensors import dense_order
from .trace import Trace

_version_of = operator.attrgetter("_version")


def frozen_inputs(graph: Graph, segment: Segment, trace: Trace) -> tuple[int, ...]:
    """The model's tensors that no call of it writes, and its numbers. A plan with gradients has none."""
    if any(step.tracked for step in segment.steps):
        return ()
    written = {node.root for step in graph.steps for node in step.writes}
    # One with gaps is copied for each call.
    dense = {node for node in segment.inputs if dense_order(node.shape, node.strides) is not None} - written
    tensors = [i for i, node in enumerate(segment.inputs) if node in graph.parameters and node in dense]
    numbers = [len(segment.inputs) + i for i in range(len(trace.scalars)) if i not in trace.keys.values()]
    return (*tensors, *numbers)


class Shelf:
    """Lets one model's plans share what they have prepared, which goes by the addresses of its sources."""

    def __init__(self) -> None:
        self.results = _native.Shelf()
        self._numbers: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()

    def intern(self, number: torch.Tensor) -> torch.Tensor:
        return self._numbers.setdefault((number.dtype, repr(number.item())), number)


class Frozen:
    """One launch's prepared weights. They are made again if PyTorch has counted a change to their sources."""

    def __init__(self, executable: Runner, shelf: Shelf) -> None:
        self._executable = executable
        self._shelf = shelf.results
        self._positions = executable.prepared_from
        self._counted: list[int] | None = None
        self._state: tuple[object, _native.Prepared] | None = None
        self._sources: list[torch.Tensor] = []  # So that no other tensor comes to lie at their addresses.

    def run(self, inputs: list[torch.Tensor], allocate: Any) -> list[Any] | None:
        prepared = self.prepared(inputs)
        return None if prepared is None else self._executable.run(inputs, allocate, prepared)

    def prepared(self, inputs: list[torch.Tensor]) -> _native.Prepared | None:
        """None if the plan does not hold for these inputs."""
        if self._counted is None:
            self._counted = [position for position in self._positions if not inputs[position].is_inference()]
        versions = list(map(_version_of, map(inputs.__getitem__, self._counted)))
        seen = versions, list(map(torch.Tensor.data_ptr, map(inputs.__getitem__, self._positions)))
        if (state := self._state) is None or state[0] != seen:
            self._state = state = None
            prepared = self._executable.prepare(inputs, dict(zip(self._counted, versions, strict=True)), self._shelf)
            if prepared is None:
                return None
            self._sources = [inputs[position].detach() for position in self._positions]
            self._state = state = seen, prepared
        return state[1]

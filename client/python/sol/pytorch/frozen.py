"""With ``freeze``, a plan folds and packs its weights once."""

import functools
import operator
import weakref
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _native
from .graph import Graph, Node, Step
from .offload import Runner
from .partition import Segment
from .tensors import PLAIN_TYPES, dense_order
from .trace import Trace

_version_of = operator.attrgetter("_version")


def frozen_inputs(graph: Graph, segment: Segment, trace: Trace) -> tuple[int, ...]:
    """The model's tensors that no call of it writes, and its numbers. A plan with gradients has none."""
    if any(step.tracked for step in segment.steps):
        return ()
    written = {node.root for step in graph.steps for node in step.writes}
    if graph.gpu is not None:  # To compare these with copies, each call would have to wait for the GPU.
        written |= {node.root for step in segment.steps for node in _statistics_of(step)}
    # One with gaps is copied for each call.
    dense = {node for node in segment.inputs if dense_order(node.shape, node.strides) is not None} - written
    tensors = [i for i, node in enumerate(segment.inputs) if node in graph.parameters and node in dense]
    numbers = [len(segment.inputs) + i for i in range(len(trace.scalars)) if i not in trace.keys.values()]
    return (*tensors, *numbers)


def _statistics_of(step: Step) -> list[Node]:
    return [node for name, node in step.arguments.items() if name.startswith("running_") and isinstance(node, Node)]


class Shelf:
    """Lets one model's plans share what they have prepared, which goes by the addresses of its sources."""

    def __init__(self) -> None:
        self.results = _native.Shelf()
        self.users: weakref.WeakSet[Frozen] = weakref.WeakSet()
        self._numbers: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()

    def intern(self, number: torch.Tensor) -> torch.Tensor:
        return self._numbers.setdefault((number.dtype, repr(number.item())), number)

    def clear(self) -> None:
        """For a change that PyTorch has not counted."""
        self.results = _native.Shelf()
        for user in list(self.users):
            user.forget()


class Frozen:
    """One launch's prepared weights. They are made again once a source has changed.

    PyTorch counts most changes. It does not count an update of running statistics, so vectors are compared with copies.
    Nor does it count a fused optimizer's step, so any optimizer's is heard of through a hook.
    """

    def __init__(self, executable: Runner, shelf: Shelf) -> None:
        self._executable = executable
        self.shelf = shelf
        self.storages: set[int] = set()  # The addresses of its sources' memory.
        self._positions = executable.prepared_from
        self._counted: list[int] | None = None
        self._state: _State | None = None
        shelf.users.add(self)
        _all_frozen().add(self)

    def run(self, inputs: list[torch.Tensor], allocate: Any) -> list[Any] | None:
        prepared = self.prepared(inputs)
        return None if prepared is None else self._executable.run(inputs, allocate, prepared)

    def forget(self) -> None:
        self._state, self.storages = None, set()

    def prepared(self, inputs: list[torch.Tensor]) -> _native.Prepared | None:
        """None if the plan does not hold for these inputs."""
        if self._counted is None:
            self._counted = [position for position in self._positions if not inputs[position].is_inference()]
        versions = list(map(_version_of, map(inputs.__getitem__, self._counted)))
        seen = versions, list(map(torch.Tensor.data_ptr, map(inputs.__getitem__, self._positions)))
        if (state := self._state) is not None and state.seen == seen and state.vectors.unchanged():
            return state.prepared
        del state
        if any(user._has_stale_vectors() for user in list(self.shelf.users)):
            self.shelf.clear()
        self.forget()
        counts = dict(zip(self._counted, versions, strict=True))
        if (prepared := self._executable.prepare(inputs, counts, self.shelf.results)) is None:
            return None
        sources = [inputs[position].detach() for position in self._positions]
        self.storages = {tensor.untyped_storage().data_ptr() for tensor in sources}
        vectors = _native.Contents([(t.data_ptr(), t.nbytes) for t in sources if t.is_cpu and t.ndim <= 1])
        self._state = _State(seen, prepared, sources, vectors)
        return prepared

    def _has_stale_vectors(self) -> bool:
        if (state := self._state) is None:
            return False
        # A storage that has been resized has let go of its memory.
        return [tensor.data_ptr() for tensor in state.sources] != state.seen[1] or not state.vectors.unchanged()


class _State(NamedTuple):
    seen: tuple[list[int], list[int]]  # The sources' versions and addresses.
    prepared: _native.Prepared
    sources: list[torch.Tensor]  # So that no other tensor comes to lie at their addresses.
    vectors: _native.Contents


@functools.cache
def _all_frozen() -> weakref.WeakSet[Frozen]:
    register_optimizer_step_post_hook(_after_step)
    return weakref.WeakSet()


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not (watchers := [each for each in list(_all_frozen()) if each.storages]):
        return
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    stepped = {t.untyped_storage().data_ptr() for t in tensors if type(t) in PLAIN_TYPES and t.layout == torch.strided}
    for frozen in watchers:
        if not frozen.storages.isdisjoint(stepped):
            frozen.shelf.clear()

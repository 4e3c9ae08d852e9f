"""With ``freeze``, a plan prepacks its weights once. This keeps the results, and notices when a weight changes."""

import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from sol import _native
from sol.pytorch.base.tensors import PLAIN_TYPES, dense_order
from sol.pytorch.graph.graph import Graph, Node, Step
from sol.pytorch.graph.partition import Segment
from sol.pytorch.graph.trace import Trace

_version_of = operator.attrgetter("_version")


def frozen_inputs(graph: Graph, segment: Segment, trace: Trace, freezes: bool) -> tuple[int, ...]:
    """The positions of the frozen inputs: unwritten weights, and scalars. A plan with gradients has none.

    Unless it `freezes`, they are only the weights that no one but SOL can reach.
    """
    if any(step.tracked for step in segment.steps):
        return ()
    if not freezes:
        return tuple(position for position, node in enumerate(segment.inputs) if node in graph.private)
    written = {node.root for step in graph.steps for node in step.writes}
    if graph.gpu is not None:  # To compare these with copies, each call would have to wait for the GPU.
        written |= {node.root for step in segment.steps for node in _statistics_of(step)}
    # One with gaps is copied for each call.
    dense = {node for node in segment.inputs if dense_order(node.shape, node.strides) is not None} - written
    tensors = [i for i, node in enumerate(segment.inputs) if node in graph.parameters and node in dense]
    constants = range(len(trace.scalars) - trace.flags_indices)
    numbers = [len(segment.inputs) + i for i in constants if i not in trace.keys.values()]
    return (*tensors, *numbers)


def _statistics_of(step: Step) -> list[Node]:
    return [node for name, node in step.arguments.items() if name.startswith("running_") and isinstance(node, Node)]


class PrepackCache:
    """Lets one model's plans share their prepacked weights, keyed by the addresses of the sources."""

    def __init__(self) -> None:
        self.results = _native.PrepackCache()
        self.users: weakref.WeakSet[Frozen] = weakref.WeakSet()
        self._numbers: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()

    def intern(self, number: torch.Tensor) -> torch.Tensor:
        return self._numbers.setdefault((number.dtype, repr(number.tolist())), number)

    def clear(self) -> None:
        """Drops all results, after a change that PyTorch's version counters do not show."""
        self.results = _native.PrepackCache()
        for user in list(self.users):
            user.forget()


class Frozen:
    """One launch's prepacked weights. They are made again once a source has changed.

    Version counters show most changes. They miss an update of running statistics, so vectors are compared with copies.
    They also miss a fused optimizer's step, so a hook reports every optimizer's steps. A write to a tensor subclass
    counts only for that, and not for the tensors that it holds.
    """

    def __init__(
        self,
        executable: _native.Executable,
        cache: PrepackCache,
        holders: Mapping[int, weakref.ref[torch.Tensor]],
        accepts: Callable[[list[torch.Tensor]], bool] | None,
    ) -> None:
        """`holders` is as in Graph, but by the inputs' positions. `accepts` says whether the plan suits new weights."""
        self._accepts = accepts
        self._holders = holders
        self._executable = executable
        self.cache = cache
        self.storages: set[int] = set()  # The addresses of its sources' memory.
        self._positions = executable.prepacked_from
        self._counted: list[int] | None = None
        self._state: _State | None = None
        cache.users.add(self)
        _all_frozen().add(self)

    def run(
        self, inputs: list[torch.Tensor], allocator: _native.Allocator, given: dict[int, Any] | None = None
    ) -> list[Any] | None:
        prepacked = self.prepacked(inputs, allocator)
        return None if prepacked is None else self._executable.run(inputs, allocator, prepacked, given)

    def forget(self) -> None:
        self._state, self.storages = None, set()

    def prepacked(self, inputs: list[torch.Tensor], allocator: _native.Allocator) -> _native.Prepacked | None:
        """The prepacked weights, made again if they are stale. None if the plan does not fit these inputs."""
        if self._counted is None:
            self._counted = [position for position in self._positions if not inputs[position].is_inference()]
        versions = list(map(_version_of, map(inputs.__getitem__, self._counted)))
        if self._holders:
            versions = self._with_holders(self._counted, versions)
        seen = versions, list(map(torch.Tensor.data_ptr, map(inputs.__getitem__, self._positions)))
        if (state := self._state) is not None and state.seen == seen and state.vectors.unchanged():
            return state.prepacked
        del state
        if any(user._has_stale_vectors() for user in list(self.cache.users)):
            self.cache.clear()
        self.forget()
        if self._accepts is not None and not self._accepts(inputs):
            return None
        counts = dict(zip(self._counted, versions, strict=True))
        if (prepacked := self._executable.prepack(inputs, allocator, counts, self.cache.results)) is None:
            return None
        sources = [inputs[position].detach() for position in self._positions]
        self.storages = {tensor.untyped_storage().data_ptr() for tensor in sources}
        vectors = _native.Contents([(t.data_ptr(), t.nbytes) for t in sources if t.is_cpu and t.ndim <= 1])
        self._state = _State(seen, prepacked, sources, vectors)
        return prepacked

    def _with_holders(self, counted: list[int], versions: list[int]) -> list[int]:
        holders = [self._holders[position]() if position in self._holders else None for position in counted]
        with torch._C.DisableTorchFunctionSubclass():
            return [
                own + (0 if holder is None else holder._version) for own, holder in zip(versions, holders, strict=True)
            ]

    def _has_stale_vectors(self) -> bool:
        if (state := self._state) is None:
            return False
        # A storage that has been resized has let go of its memory.
        return [tensor.data_ptr() for tensor in state.sources] != state.seen[1] or not state.vectors.unchanged()


class _State(NamedTuple):
    seen: tuple[list[int], list[int]]  # The sources' versions and addresses.
    prepacked: _native.Prepacked
    sources: list[torch.Tensor]  # Kept alive, so that their addresses are not reused.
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
            frozen.cache.clear()

"""Runs a partitioned graph: its plans, and the calls that PyTorch makes between them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sol.pytorch.base.cache_tensor import CacheTensor
from sol.pytorch.base.index_flags import require_indices_in_range
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.modes import is_capturing
from sol.pytorch.base.tensors import overlapping
from sol.pytorch.graph.expressions import evaluate
from sol.pytorch.graph.graph import Graph, Node
from sol.pytorch.graph.partition import Partition, Segment
from sol.pytorch.graph.replay import Replay, Values, size_in
from sol.pytorch.graph.tracking import stops_recomputing

from .launch import Launch

_MOST_REMEMBERED = 16


def _layout_of(tensor: torch.Tensor) -> object:
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.layout
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class CompiledGraph:
    def __init__(
        self, graph: Graph, partition: Partition, launches: Mapping[Segment, Launch], examples: Sequence[torch.Tensor]
    ) -> None:
        self.graph = graph
        self.launches = list(launches.values())
        self.fallbacks = [step for step in graph.steps if step.fallback is not None and not step.measures]
        self.library_calls = sum(step.schema.is_library_call for step in self.fallbacks)
        self.lacking = [step for step in self.fallbacks if not step.deliberate]
        self.depends_on_values = bool(self.fallbacks) or any(step.values or step.measures for step in graph.steps)
        cached = {launch.segment.inputs[position] for launch in self.launches for position in launch.caches}
        self.caches = {position for position, node in enumerate(graph.inputs) if node in cached}
        self._carriers = partition.carriers
        self._guards = [(guard, evaluate(guard, lambda id: graph.nodes[id].shape)) for guard in partition.guards]
        self.guarded = bool(self._guards)  # Whether it compares sizes that no plan checks.
        stages = [
            launches[stage] if isinstance(stage, Segment) else Replay(stage, graph, partition.carriers)
            for stage in partition.stages
        ]
        self._stages = list(zip(stages, _last_uses(graph, partition), strict=True))
        self._layouts = list(map(_layout_of, examples)) if graph.reads_layout else None
        self._unchecked = [node for node in graph.inputs if node.obstacle is not None or not launches]
        updated = {node.root for segment in launches for node in segment.updates}
        self._updated = {position for position, node in enumerate(graph.inputs) if node in updated}
        self._arguments = [position for position, node in enumerate(graph.inputs) if node not in graph.parameters]
        self._apart: set[tuple[object, ...]] = set()  # Places of the inputs at which the updated ones overlap nothing.
        # A plan writes nothing until its checks have passed, so its writes need no undoing if nothing can fail later.
        last = stages[-1] if stages else None
        self._final = last if isinstance(last, Launch) and not (self._guards or graph.sizes) else None
        # Most graphs are one plan and nothing more.
        self.only_launch = None
        if len(stages) == 1 and self.launches and self.launches[0].segment.outputs == graph.outputs:
            launch = self.launches[0]
            special = launch.copied or launch.keys or launch.flags or launch.backward
            if not (self._layouts or self._unchecked or self._guards or updated or graph.sizes or special):
                self.only_launch = None if graph.gpu and self._may_wait(launch, examples) else launch

    def _may_wait(self, launch: Launch, examples: Sequence[torch.Tensor]) -> bool:
        """Whether a call has to make sure that no CUDA graph is being captured."""
        if launch.appending:
            return True
        run = launch.plan.executable.begin([*examples, *launch.scalars], launch.allocator)
        return run is None or run.waits() or self.depends_on_values or any(tensor.is_cpu for tensor in examples)

    def run(self, inputs: list[torch.Tensor], journal: Journal | None = None) -> list[Any] | None:
        """Returns the outputs and then the sizes. None, with nothing changed, if the graph does not fit the inputs."""
        if (launch := self.only_launch) is not None:
            return launch.execute(inputs + launch.scalars, launch.allocator)
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        if not self._admits(inputs, values) or (self.fallbacks and self.graph.gpu and is_capturing()):
            return None
        final, journal = (self._final, Journal()) if journal is None else (None, journal)
        outputs = None
        try:
            with contextlib.suppress(ZeroDivisionError):  # The model's own Python should raise that.
                outputs = self._run(values, journal, final)
            if self.depends_on_values:  # The host may have waited, and have read what a bad index has spoilt.
                require_indices_in_range()
        except BaseException as error:
            if not stops_recomputing(error):
                journal.undo()
            raise
        if outputs is None:
            journal.undo()
        return outputs

    def _admits(self, inputs: list[torch.Tensor], values: Values) -> bool:
        return (
            (self._layouts is None or self._layouts == list(map(_layout_of, inputs)))
            and all((values[node].dtype, values[node].shape) == (node.dtype, node.shape) for node in self._unchecked)
            and not (self._updated and self._updates_overlap(inputs))
        )

    def _updates_overlap(self, inputs: list[torch.Tensor]) -> bool:
        if self.caches:  # One that is still in its buffer overlaps nothing.
            inputs = [torch.empty(0) if type(t) is CacheTensor and t.is_deferred() else t for t in inputs]
        if self._unchecked:
            return bool(self._updated & overlapping(inputs))
        # A plan checks the sizes and the strides of the parameters.
        key = *map(torch.Tensor.data_ptr, inputs), *(_layout_of(inputs[position]) for position in self._arguments)
        if key not in self._apart:
            if self._updated & overlapping(inputs):
                return True
            self._apart = {key, *(self._apart if len(self._apart) < _MOST_REMEMBERED else ())}
        return False

    def _run(self, values: Values, journal: Journal, final: Launch | None) -> list[Any] | None:
        for stage, finished in self._stages:
            if not (final.run(values, journal, is_final=True) if stage is final else stage.run(values, journal)):
                return None
            for node in finished:
                del values[node]
        size = functools.partial(size_in, self.graph, self._carriers, values)
        if any(size(guard) != outcome for guard, outcome in self._guards):
            return None
        return [*(values[node] for node in self.graph.outputs), *map(size, self.graph.sizes)]


def _last_uses(graph: Graph, partition: Partition) -> list[list[Node]]:
    """For each stage, the tensors that can be freed after it."""

    def measured(value: Any) -> list[Node]:
        return [partition.carriers.get(node, node) for node in graph.measured_in(value)]

    later = {*graph.outputs, *measured([*graph.sizes, *partition.guards])}
    finished = []
    for stage in reversed(partition.stages):
        if isinstance(stage, Segment):
            used = {*stage.inputs, *stage.outputs}
        else:
            used = {*stage.operands, *stage.results, *measured([*stage.arguments.values()])}
        finished.append(list(used - later))
        later |= used
    return finished[::-1]

"""Runs a partitioned graph: its plans, and the calls that PyTorch makes between them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._request import Plan
from .graph import Computed, Graph, Node, Step, leaves_of, substitute, tensors_in
from .journal import Journal
from .partition import Partition, Segment
from .symbolic import Expression, evaluate
from .tensors import allocate, dense_order, exact_order, overlapping

Values = dict[Node, torch.Tensor]


def _layout_of(tensor: torch.Tensor) -> object:
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.layout
    return tensor.shape, tensor.stride(), tensor.storage_offset()


@dataclass
class Launch:
    segment: Segment
    plan: Plan
    scalars: list[torch.Tensor]

    def __post_init__(self) -> None:
        inputs = enumerate(self.segment.inputs)
        self.copied = [position for position, node in inputs if dense_order(node.shape, node.strides) is None]

    def run(self, values: Values, journal: Journal) -> bool:
        segment = self.segment
        inputs = [values[node] for node in segment.inputs] + self.scalars
        for position in self.copied:
            tensor, node = inputs[position], segment.inputs[position]
            if exact_order(tensor.shape, tensor.stride()) != exact_order(node.shape, node.strides):
                return False  # The results would have another order.
            inputs[position] = tensor.contiguous()
        outputs = self.plan.executable.run(inputs, allocate)
        if outputs is None:
            return False
        values.update(zip(segment.outputs, outputs, strict=False))
        for node, updated in zip(segment.updates, outputs[len(segment.outputs) :], strict=True):
            if node.root.step is None:
                journal.before_writing(values[node])
            values[node].copy_(updated)
        return True


@dataclass
class Replay:
    """An operator that SOL lacks, or a view."""

    step: Step
    graph: Graph
    carriers: Mapping[Node, Node]

    def run(self, values: Values, journal: Journal) -> bool:
        step = self.step
        if step.schema.random:
            journal.before_drawing()
        for node in step.writes:
            if node.root.step is None:
                journal.before_writing(values[node])
        fetch = functools.partial(_fetch, self.graph, self.carriers, values)
        try:
            results = leaves_of(self._call({name: substitute(value, fetch) for name, value in step.arguments.items()}))
        except Exception:  # The model then runs in PyTorch, and raises or catches the error where it always does.
            return False
        tensors = tensors_in(results)
        seen = [result for result in results if not isinstance(result, torch.Tensor)]
        if len(tensors) != len(step.results) or repr(seen) != repr(step.values):
            return False
        values.update(zip(step.results, tensors, strict=True))
        return all(map(_resembles, step.results, tensors))

    def _call(self, arguments: dict[str, Any]) -> Any:
        autocast = self.step.autocast
        if autocast is None and not torch.is_autocast_enabled("cpu"):
            return self.step.func(**arguments)
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            return self.step.func(**arguments)


def _resembles(node: Node, tensor: torch.Tensor) -> bool:
    """In all that the model's Python could see without leaving a guard."""
    if tensor.dtype != node.dtype or tensor.is_nested:
        return tensor.dtype == node.dtype
    return tensor.dim() == len(node.shape) if node.variable else tensor.shape == node.shape


def _size(graph: Graph, carriers: Mapping[Node, Node], values: Values, expression: Expression) -> int:
    return evaluate(expression, lambda id: values[carriers.get(graph.nodes[id], graph.nodes[id])].shape)


def _fetch(graph: Graph, carriers: Mapping[Node, Node], values: Values, argument: Node | Computed) -> Any:
    return values[argument] if isinstance(argument, Node) else _size(graph, carriers, values, argument.expression)


class Program:
    def __init__(
        self, graph: Graph, partition: Partition, launches: Mapping[Segment, Launch], examples: Sequence[torch.Tensor]
    ) -> None:
        self.graph = graph
        self.launches = list(launches.values())
        self.fallbacks = [step for step in graph.steps if step.fallback is not None]
        self.depends_on_values = bool(self.fallbacks) or any(step.values for step in graph.steps)
        self._carriers = partition.carriers
        self._guards = [(guard, evaluate(guard, lambda id: graph.nodes[id].shape)) for guard in partition.guards]
        stages = [
            launches[stage] if isinstance(stage, Segment) else Replay(stage, graph, partition.carriers)
            for stage in partition.stages
        ]
        self._stages = list(zip(stages, _last_uses(graph, partition), strict=True))
        self._layouts = list(map(_layout_of, examples)) if graph.reads_layout else None
        self._unchecked = [node for node in graph.inputs if node.obstacle is not None or not launches]
        updated = {node.root for segment in launches for node in segment.updates}
        self._updated = {position for position, node in enumerate(graph.inputs) if node in updated}
        # Most programs are one plan and nothing more.
        self.only_launch = None
        if len(stages) == 1 and self.launches and self.launches[0].segment.outputs == graph.outputs:
            launch = self.launches[0]
            if not (self._layouts or self._unchecked or self._guards or updated or graph.sizes or launch.copied):
                self.only_launch = launch

    def run(self, inputs: list[torch.Tensor], journal: Journal | None = None) -> list[Any] | None:
        """The graph's outputs and then its sizes. None, with nothing changed, if it does not hold for these inputs."""
        if (launch := self.only_launch) is not None:
            return launch.plan.executable.run(inputs + launch.scalars, allocate)
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        if not self._admits(inputs, values):
            return None
        journal = journal or Journal()
        outputs = None
        try:
            with contextlib.suppress(ZeroDivisionError):  # Of sizes, which the model's own Python should meet.
                outputs = self._run(values, journal)
        finally:
            if outputs is None:
                journal.undo()
        return outputs

    def _admits(self, inputs: list[torch.Tensor], values: Values) -> bool:
        return (
            (self._layouts is None or self._layouts == list(map(_layout_of, inputs)))
            and all((values[node].dtype, values[node].shape) == (node.dtype, node.shape) for node in self._unchecked)
            and not (self._updated and self._updated & overlapping(inputs))
        )

    def _run(self, values: Values, journal: Journal) -> list[Any] | None:
        for stage, finished in self._stages:
            if not stage.run(values, journal):
                return None
            for node in finished:
                del values[node]
        size = functools.partial(_size, self.graph, self._carriers, values)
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

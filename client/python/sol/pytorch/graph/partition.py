"""Cuts a graph into compiled segments, with the calls that PyTorch has to run between them.

Only the owners of memory pass from one stage to the next. A view is made again wherever it is needed, by the plugin or
by PyTorch, so tensors share memory as they did in the model, and results have PyTorch's own strides.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from sol.pytorch.base.tensors import may_repeat_elements

from .graph import Graph, Node, Step

_FILLS = ("aten::fill_", "aten::zero_")


@dataclass(eq=False)
class Segment:
    inputs: list[Node] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    guards: list[Any] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    updates: list[Node] = field(default_factory=list)  # The inputs that it writes. Their values follow the outputs.
    visible_updates: set[Node] = field(default_factory=set)  # The updates that are not running statistics.
    tracked_updates: set[Node] = field(default_factory=set)  # Those that autograd follows.
    counters: set[Node] = field(default_factory=set)  # Integer updates that nothing else in it reads.
    defined: set[Node] = field(default_factory=set)
    carried: dict[Node, Node] = field(default_factory=dict)  # Maps a size-carrier output to the tensor it measures.
    carriers: dict[Node, Node] = field(default_factory=dict)  # Maps an earlier segment's tensor to its size carrier.


def _anchor_of(node: Node) -> Node:
    """The tensor from which it can be made by views that the plugin knows."""
    while node.source is not None and node.step is not None and node.step.is_view:
        node = node.source
    return node


def _used_views(graph: Graph) -> dict[Step, list[Node]]:
    """The results that are views and that later steps take gradients to, by the step that last changes them.

    Autograd has to see such a view between those steps and its base, so a segment ends there.
    """
    views = [node for node in graph.outputs if node.requires_grad and node.step is not None and node.step.is_view]
    found: dict[Step, list[Node]] = {}
    used: set[Node] = set()
    for step in reversed(graph.steps) if views else ():
        written = {node.root for node in step.writes}
        for view in [view for view in views if view.step is step or view.root in written]:
            views.remove(view)
            if view in used:
                found.setdefault(step, []).append(view)
        # A write connects each earlier view straight to its base, so only later ones pass through others.
        if not used.isdisjoint(step.results) if step.is_view else step.tracked:
            used.update(step.operands)
    return found


def _used_writes(graph: Graph) -> dict[Step, list[Node]]:
    """The arguments and results that later steps take gradients to, by the step that last writes them.

    Autograd has to see the write before those steps if PyTorch has the tensor already, or if they could take the values
    from the view that was written.
    """
    visible = {node.root for node in (*graph.inputs, *graph.outputs)}
    found: dict[Step, list[Node]] = {}
    used: set[Node] = set()
    for step in reversed(graph.steps):
        for root in visible.intersection(node.root for node in step.writes):
            visible.remove(root)
            if step.tracked and root in used:
                found.setdefault(step, []).append(root)
        used.update(node.root for node in step.operands if step.tracked and not step.is_view)
    return found


class Partition:
    def __init__(self, graph: Graph, overlapping: set[Node], compiles: bool = True) -> None:
        self.stages: list[Segment | Step] = []
        self.guards: list[Any] = []  # Those that no single segment can check.
        self.carriers: dict[Node, Node] = {}
        self.real_views: set[Node] = set()  # Segments take these as PyTorch has made them.
        self._graph = graph
        self._homes: dict[Step | None, Segment] = {}
        self._real = set(graph.inputs)  # The tensors that exist in PyTorch by now.
        _leave_the_host_to_pytorch(graph)
        _leave_shared_writes_to_pytorch(graph, overlapping)

        used_views, used_writes, steps = _used_views(graph), _used_writes(graph), list[Step]()
        for step, following in itertools.zip_longest(graph.steps, graph.steps[1:]):
            steps.append(step)
            is_seen = any(
                root in self._real or root.step in self._homes or root not in step.writes
                for root in used_writes.get(step, ())
            )
            changes_hands = following is None or (following.fallback is None) != (step.fallback is None)
            if changes_hands or is_seen or step in used_views:
                self._add_stages(steps, compiles)
                steps = []
            for view in used_views.get(step, ()):
                self._realize(view)
                self.real_views.add(view)
        for guard in graph.guards:
            self._place(guard)
        for node in graph.outputs:
            self._realize(node)
        for node in graph.measured_in([*graph.sizes, *self.guards]):
            self._measure(node)
        for segment in self.stages:
            if isinstance(segment, Segment):
                segment.counters = _counters_in(segment)
        if len(self.stages) > 1 and not graph.reads_layout:
            graph.reads_layout = _write_to_a_doubtful_copy(graph)

    def _add_stages(self, steps: list[Step], compiles: bool) -> None:
        if compiles and steps[0].fallback is None and not all(step.is_view or step.values for step in steps):
            self._add_segment(steps)
        else:
            for step in steps:
                self._replay(step)

    def _add_segment(self, steps: list[Step]) -> None:
        segment = Segment()
        if not self._homes:  # The first segment checks all inputs, even those of which Python only read a size.
            self._homes[None] = segment
            for node in self._graph.inputs:
                if node.obstacle is None:
                    self._provide(segment, node)
        for step in steps:
            self._homes[step] = segment
            self._include(segment, step)
            for anchor in map(_anchor_of, step.writes):
                if anchor in self._real and anchor not in segment.updates:
                    segment.updates.append(anchor)
                if anchor in self._real and step.schema.written:
                    segment.visible_updates.add(anchor)
                    segment.tracked_updates.update([anchor] if step.tracked else [])
        self.stages.append(segment)

    def _include(self, segment: Segment, step: Step) -> None:
        for node in step.operands:
            self._provide(segment, node)
        for node in self._graph.measured_in([*step.arguments.values()]):
            if node not in segment.defined and node not in segment.carriers:
                self._provide(segment, source := self._measure(node))
                if source is not node:
                    segment.carriers[node] = source
        segment.steps.append(step)
        segment.defined.update(step.results)

    def _provide(self, segment: Segment, node: Node) -> None:
        if node in segment.defined:
            return
        if node.step is not None and node.step.is_view and node not in self.real_views:
            self._include(segment, node.step)
        else:
            self._realize(node)
            segment.inputs.append(node)
            segment.defined.add(node)

    def _realize(self, node: Node) -> None:
        if node in self._real:
            return
        if node.step is not None and node.step.is_view:
            self._replay(node.step)
        else:
            self._homes[node.step].outputs.append(node)
            self._real.add(node)

    def _replay(self, step: Step) -> None:
        for node in step.operands:
            self._realize(node)
        for node in self._graph.measured_in([*step.arguments.values()]):
            self._measure(node)
        self.stages.append(step)
        self._real.update(step.results)

    def _measure(self, node: Node) -> Node:
        """A real tensor whose shape starts with this one's."""
        if node not in self._real and node not in self.carriers:
            carrier = self.carriers[node] = Node(-1, torch.bool, (*node.shape, 0), (1,) * (len(node.shape) + 1))
            self._homes[node.step].outputs.append(carrier)
            self._homes[node.step].carried[carrier] = node
            self._real.add(carrier)
        return self.carriers.get(node, node)

    def _place(self, guard: Any) -> None:
        nodes = list(self._graph.measured_in(guard))
        home = self._homes.get(max(nodes, key=lambda node: node.id).step) if nodes else None
        if home is not None and all(node in home.defined or node in home.carriers for node in nodes):
            home.guards.append(guard)
        elif nodes:
            self.guards.append(guard)


def _counters_in(segment: Segment) -> set[Node]:
    read = {node.root for step in segment.steps for node in step.operands if step.writes != [node]}
    return {node for node in segment.visible_updates if not node.dtype.is_floating_point and node.root not in read}


def _leave_the_host_to_pytorch(graph: Graph) -> None:
    """A plan for a GPU can read copies of tensors on the host, but it makes none there, nor their gradients."""
    for step in graph.steps if graph.gpu is not None else ():
        with_gradients = [node for node in step.operands if step.tracked and node.requires_grad]
        touched = [*step.results, *step.writes, *with_gradients]
        if step.fallback is None and not step.is_view and any(node.on_host for node in touched):
            step.fallback, step.deliberate = "it works on the CPU, in a model on a GPU", True


def _adds_to_itself(step: Step, written: Node) -> bool:
    """Whether it writes overlapping elements, where PyTorch's result depends on the order of the writes."""
    return step.schema.name not in _FILLS and may_repeat_elements(written.shape, written.strides)


def _leave_shared_writes_to_pytorch(graph: Graph, overlapping: set[Node]) -> None:
    """Makes fallbacks of writes to memory that may be aliased, since a segment assumes its inputs are disjoint."""
    shared = set(overlapping)
    for step in graph.steps:
        if step.fallback is None and any(node.root in shared or _adds_to_itself(step, node) for node in step.writes):
            step.fallback = "it writes to memory that several tensors share in a way that SOL cannot follow"
        if step.fallback is not None:
            shared.update(node.root for node in step.results if node.step is step and node.source is not None)


def _write_to_a_doubtful_copy(graph: Graph) -> str:
    """The line of any write after a copy that reshape may not make at other sizes. The plugin sees only one segment."""
    doubtful: set[Node] = set()
    for step in graph.steps:
        if any(node.root in doubtful for node in step.writes):
            return step.line
        is_copy = step.schema.may_share and step.results and not step.is_view
        if is_copy and step.results[0].dtype == step.operands[0].dtype:
            doubtful.update(node.root for node in (step.operands[0], *step.results))
    return ""

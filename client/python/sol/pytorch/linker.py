"""Makes a Program of a graph, by asking the daemon for each segment's plan."""

import math
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _native
from .._request import Network, Plan, Settings, request_plan
from .dimensions import Symbols
from .frozen import Shelf, frozen_inputs
from .graph import Graph, Node, Step, substitute
from .in_place import placement_of
from .launch import Launch
from .partition import Partition, Segment
from .program import Program
from .refusals import Unsupported
from .tensors import overlapping
from .trace import Trace

_MOST_PLANS = 256
_REJECTION = re.compile(r"call (\d+): \w+::\w+: (.*)", re.DOTALL)


class _Rejected(Exception):
    """The plugin cannot translate a call, which has therefore become a fallback."""


def describe(step: Step) -> str:
    return f"{step.schema.name} ({step.fallback})"


def _form_of(step: Step) -> str:
    """Calls of one form fare alike with the plugin."""
    arguments = substitute([*step.arguments.values()], lambda a: isinstance(a, Node) and (a.dtype, len(a.shape)))
    return repr((step.func, arguments, step.is_view, step.tracked))


def _bytes_of(nodes: list[Node]) -> int:
    return sum(math.prod(node.shape) * node.dtype.itemsize for node in nodes)


@dataclass
class Linker:
    """Serves one model, and remembers its plans."""

    name: str
    _plans: dict[Hashable, Plan] = field(default_factory=dict)
    _shelf: Shelf = field(default_factory=Shelf)

    def link(
        self,
        graph: Graph,
        inputs: list[torch.Tensor],
        symbols: Symbols,
        settings: Settings,
        waiting: Callable[[], None] | None = None,
    ) -> Program:
        if graph.gpu is not None:
            settings = settings.placed(placement_of(graph.gpu))
        writes = any(node.root.step is None for step in graph.steps for node in step.writes)
        shared = {graph.inputs[position] for position in overlapping(inputs)} if writes else set()
        while True:
            partition = Partition(graph, shared)
            first = next((step for step in graph.steps if step.fallback is not None and not step.deliberate), None)
            if first and (settings.strict or not any(isinstance(stage, Segment) for stage in partition.stages)):
                raise Unsupported(f"it needs PyTorch for {describe(first)}")
            try:
                return Program(graph, partition, self._launches(graph, partition, symbols, settings, waiting), inputs)
            except _Rejected:
                continue

    def _launches(
        self, graph: Graph, partition: Partition, symbols: Symbols, settings: Settings, waiting: Any
    ) -> dict[Segment, Launch]:
        labels: dict[Node, list[Hashable | None]] = {}
        for (position, axis), symbol in symbols.numbers.items():
            node = graph.inputs[position]
            labels.setdefault(node, [None] * len(node.shape))[axis] = symbol
        varying = {graph.inputs[position].shape[axis] for position, axis in symbols.numbers}
        launches: dict[Segment, Launch] = {}
        for stage in partition.stages:
            if isinstance(stage, Step):
                labels.update(_guess_labels(stage, varying, symbols.retry, partition.real_views))
                continue
            trace = Trace(graph, stage, labels)
            tentative = [trace.symbols[symbol][0] for symbol in symbols.tentative if symbol in trace.symbols]
            text = trace.text(vdims=symbols.vdims, tentative=tentative) if symbols.vdims and not launches else None
            frozen = frozen_inputs(graph, stage, trace) if settings.freeze else ()
            plan = self._plan(graph, stage, text or trace.text(), frozen, settings, waiting)
            # The plugin has worked out which sizes are in fact variable.
            buffers = [*stage.inputs, *[None] * len(trace.scalars), *stage.outputs]
            for number, buffer in enumerate(buffers):
                if buffer is not None and buffer not in graph.parameters and (not launches or buffer in stage.outputs):
                    rows = plan.executable.variables(number)
                    labels[buffer] = [None if row < 0 else (stage, row) for row in rows]
                    varying.update(size for size, row in zip(buffer.shape, rows, strict=True) if row >= 0)
            launches[stage] = Launch(self.name, graph, stage, plan, trace, self._shelf)
        return launches

    def _plan(
        self, graph: Graph, segment: Segment, trace: str, frozen: tuple[int, ...], settings: Settings, waiting: Any
    ) -> Plan:
        key = (
            trace,
            frozen,
            settings.threads,
            settings.autotuning,
            settings.determinism,
            settings.precision,
            settings.keep_layouts,
            settings.placement,
        )
        if key not in self._plans:
            network = Network(
                framework="pytorch",
                name=self.name,
                model=trace,
                dimensions=[size for node in segment.inputs for size in node.shape],
                parameter_bytes=_bytes_of([node for node in segment.inputs if node in graph.parameters]),
                outputs=len(segment.outputs) + len(segment.updates),
                frozen=frozen,
            )
            try:
                self._plans[key] = request_plan(network, settings, waiting)
            except _native.Error as error:
                if (rejection := _REJECTION.search(str(error))) is None:
                    raise
                _reject(graph, segment.steps[int(rejection[1])], rejection[2])
            while len(self._plans) > _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
        return self._plans[key]


def _reject(graph: Graph, rejected: Step, reason: str) -> None:
    form = _form_of(rejected)
    for step in graph.steps:
        if step.func is rejected.func and step.fallback is None and _form_of(step) == form:
            step.fallback = reason
    raise _Rejected


def _guess_labels(step: Step, varying: set[int], retry: bool, views: set[Node]) -> dict[Node, list[Hashable | None]]:
    """Nothing says how the sizes of a fallback's results come about. After a wrong guess, all are variable."""
    unknown = retry or step.schema.sized_by_values
    return {
        node: [(node, axis) if unknown or size in varying else None for axis, size in enumerate(node.shape)]
        for node in step.results
        if node.step is step and node.variable and (step.fallback is not None or node in views)
    }

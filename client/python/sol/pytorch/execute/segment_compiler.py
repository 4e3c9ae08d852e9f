"""Makes a CompiledGraph of a graph, by asking the daemon for each segment's plan."""

import collections
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sol import _native
from sol._core import log
from sol._core.quantization.audit import warn_of_gradients
from sol._core.request import Network, Plan, Settings, request_plan
from sol.pytorch.base.index_flags import can_flag
from sol.pytorch.base.refusals import TooManyCompiles, Unsupported
from sol.pytorch.base.tensors import overlapping
from sol.pytorch.capture.dimensions import Symbols
from sol.pytorch.graph.caches import Cache, with_caches
from sol.pytorch.graph.graph import Graph, Node, Step, leaves_of, substitute
from sol.pytorch.graph.partition import Partition, Segment
from sol.pytorch.graph.trace import Trace, is_wide

from .allocators import placement_of
from .calibration import Layers, frozen_floats
from .compiled_graph import CompiledGraph
from .frozen import PrepackCache, frozen_inputs
from .launch import Launch

_RECENT_PLANS = 8
_INDICES = ("index", "indices", "target")  # The arguments whose values the plugin checks.


class _Rejected(Exception):
    """The plugin cannot translate some calls, which have therefore become fallbacks."""


def describe(step: Step) -> str:
    return f"{step.schema.name} ({log.clipped(str(step.fallback), 150)}) at {step.line}"


def _form_of(step: Step) -> str:
    """A key that is equal for calls which the plugin accepts or rejects alike."""
    arguments = substitute([*step.arguments.values()], lambda a: isinstance(a, Node) and (a.dtype, len(a.shape)))
    return repr((step.func, arguments, step.is_view, step.tracked))


@dataclass
class SegmentCompiler:
    """Serves one model. A plan that no graph uses any more is unloaded, unless it is among the latest."""

    name: str
    takes_multiples: bool = False  # Whether a plan may hold only for heights, say, that are multiples of 32.
    appends_in_place: bool = False  # Whether a KV cache's tensors may become CacheTensors.
    layers: Layers = field(default_factory=Layers)
    _plans: MutableMapping[Hashable, Plan] = field(default_factory=weakref.WeakValueDictionary)
    _recent: collections.deque[Plan] = field(default_factory=lambda: collections.deque(maxlen=_RECENT_PLANS))
    _requested: set[int] = field(default_factory=set)  # The hashes of their keys.
    _cache: PrepackCache = field(default_factory=PrepackCache)

    @property
    def requests(self) -> int:
        """How many different plans it has asked for."""
        return len(self._requested)

    def release(self) -> None:
        self._recent.clear()

    def compile(
        self,
        graph: Graph,
        inputs: list[torch.Tensor],
        symbols: Symbols,
        settings: Settings,
        waiting: Callable[[], None] | None = None,
    ) -> CompiledGraph:
        if graph.gpu is not None:
            settings = _on_gpu(settings, graph, graph.gpu)
        if settings.precision.quantizes and any(step.tracked for step in graph.steps):
            warn_of_gradients(self.name, settings.precision.dtype)
            settings = settings.in_floats()
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        writes = any(node.root.step is None for step in graph.steps for node in step.writes)
        shared = {graph.inputs[position] for position in overlapping(inputs)} if writes else set()
        while True:
            own, caches = self._with_caches(graph, symbols, settings)
            partition = Partition(own, shared)
            first = next((step for step in graph.steps if step.fallback is not None and not step.deliberate), None)
            if first and (settings.strict or not any(isinstance(stage, Segment) for stage in partition.stages)):
                raise Unsupported(f"it needs PyTorch for {describe(first)}")
            try:
                launches = self._launches(own, tensors, partition, symbols, caches, settings, waiting)
                return CompiledGraph(own, partition, launches, inputs)
            except _Rejected:
                continue

    def _launches(
        self,
        graph: Graph,
        tensors: dict[Node, torch.Tensor],
        partition: Partition,
        symbols: Symbols,
        caches: list[list[Cache]],
        settings: Settings,
        waiting: Any,
    ) -> dict[Segment, Launch]:
        labels = _labels_of_inputs(graph, symbols)
        varying = {graph.inputs[position].shape[axis] for position, axis in symbols.numbers}
        launches: dict[Segment, Launch] = {}
        flags_indices, precision = False, settings.precision
        floats = frozen_floats(graph) if precision.quantizes else set()
        if not precision.measures:
            self.layers.holds_for(self.name, map(tensors.__getitem__, floats))
        for stage in partition.stages:
            if isinstance(stage, Step):
                labels.update(_guess_labels(stage, varying, symbols.retry, partition.real_views))
                continue
            flags_indices |= can_flag(graph.gpu) and any(map(_takes_indices, stage.steps))
            weights = {position: tensors[node] for position, node in enumerate(stage.inputs) if node in floats}
            tables = self.layers.tables_for(weights, precision)
            trace = Trace(graph, stage, labels, flags_indices, tables, caches)
            tentative = [trace.symbols[symbol][0] for symbol in symbols.tentative if symbol in trace.symbols]
            options: dict[str, Any] = {}
            if symbols.vdims and not launches:
                options |= {"vdims": symbols.vdims, "tentative": tentative}
            if self.takes_multiples and (spatial := sorted({n for (_, axis), n in trace.axes.items() if axis > 1})):
                options["multiples"] = spatial
            frozen = frozen_inputs(graph, stage, trace, settings.freeze or precision.quantizes)
            plan = self._plan(graph, stage, trace, trace.text(**options), frozen, settings, waiting)
            # The plugin has worked out which sizes are in fact variable.
            buffers = [*stage.inputs, *[None] * (trace.inputs - len(stage.inputs)), *stage.outputs]
            for number, buffer in enumerate(buffers):
                if buffer is not None and buffer not in graph.parameters and (not launches or buffer in stage.outputs):
                    rows = plan.executable.variables(number)
                    labels[buffer] = [None if row < 0 else (stage, row) for row in rows]
                    varying.update(size for size, row in zip(buffer.shape, rows, strict=True) if row >= 0)
            hooks = self.layers.hooks_for(self.name, list(weights), precision, bool(tables))
            launches[stage] = Launch(self.name, graph, stage, plan, trace, self._cache, hooks)
        return launches

    def _with_caches(self, graph: Graph, symbols: Symbols, settings: Settings) -> tuple[Graph, list[list[Cache]]]:
        precision = settings.precision
        is_offloaded = graph.offloads and graph.gpu is None  # Its buffers could grow only by way of the host.
        if not self.appends_in_place or precision.measures or is_offloaded or not all(symbols.vdims):
            return graph, []
        return with_caches(
            graph, _labels_of_inputs(graph, symbols), precision.quantizes and "attention" in precision.always
        )

    def _plan(
        self,
        graph: Graph,
        segment: Segment,
        trace: Trace,
        text: str,
        frozen: tuple[int, ...],
        settings: Settings,
        waiting: Any,
    ) -> Plan:
        key = (
            text,
            frozen,
            settings.threads,
            settings.autotuning,
            settings.determinism,
            settings.precision,
            settings.keep_layouts,
            settings.placement,
        )
        if (plan := self._plans.get(key)) is not None:
            return plan
        network = Network(
            framework="pytorch",
            name=self.name,
            model=text,
            dimensions=trace.dimensions,
            parameter_bytes=sum(node.nbytes for node in segment.inputs if node in graph.parameters),
            outputs=trace.outputs,
            frozen=frozen,
        )
        if not settings.may_ask and hash(key) not in self._requested:
            raise TooManyCompiles
        try:
            plan = self._plans[key] = request_plan(network, settings, waiting)
        except _native.Error as error:
            if not error.refusals:
                raise
            for position, reason in error.refusals.items():
                _reject(graph, segment.steps[position], reason)
            raise _Rejected from None
        self._recent.append(plan)
        self._requested.add(hash(key))
        return plan


def _labels_of_inputs(graph: Graph, symbols: Symbols) -> dict[Node, list[Hashable | None]]:
    labels: dict[Node, list[Hashable | None]] = {}
    for (position, axis), symbol in symbols.numbers.items():
        node = graph.inputs[position]
        labels.setdefault(node, [None] * len(node.shape))[axis] = symbol
    return labels


def _on_gpu(settings: Settings, graph: Graph, gpu: torch.device) -> Settings:
    placement = placement_of(gpu)
    if is_wide(graph):
        placement = placement._replace(options=f"{placement.options} wide-offsets".lstrip())
    if graph.libraries and not settings.asks_for_tuning:  # So the daemon has no need of the GPU.
        settings = replace(settings, autotuning=False)
    return settings.placed(placement)


def _takes_indices(step: Step) -> bool:
    names = ("self",) if step.schema.name == "aten::one_hot" else _INDICES
    given = leaves_of([step.arguments.get(name) for name in names])
    return any(isinstance(node, Node) and not node.dtype.is_floating_point for node in given)


def _reject(graph: Graph, rejected: Step, reason: str) -> None:
    form = _form_of(rejected)
    for step in graph.steps:
        if step.func is rejected.func and step.fallback is None and _form_of(step) == form:
            step.fallback = reason


def _guess_labels(step: Step, varying: set[int], retry: bool, views: set[Node]) -> dict[Node, list[Hashable | None]]:
    """Guesses which sizes of a fallback's results are variable. After a wrong guess, all are."""
    unknown = retry or step.schema.sized_by_values
    return {
        node: [(node, axis) if unknown or size in varying else None for axis, size in enumerate(node.shape)]
        for node in step.results
        if node.step is step and node.variable and (step.fallback is not None or node in views)
    }

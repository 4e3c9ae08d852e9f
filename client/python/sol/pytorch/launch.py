"""Runs one segment's plan."""

import torch

from .. import _native
from .._request import Plan
from .backward import Backward
from .draws import draw_keys, draws_key
from .frozen import Frozen, Shelf
from .gradient_check import GradientCheck
from .graph import Graph, Node
from .in_place import InPlaceRunner
from .journal import Journal
from .offload import Offloaded, Runner
from .pages import release_freed_memory
from .partition import Segment
from .replay import Values
from .tensors import allocate, dense_order, exact_order
from .trace import Trace


class Launch:
    def __init__(self, name: str, graph: Graph, segment: Segment, plan: Plan, trace: Trace, shelf: Shelf) -> None:
        self.segment = segment
        self._name, self._graph, self._shelf = name, graph, shelf
        self.scalars = list(map(shelf.intern, trace.scalars)) if plan.network.frozen else trace.scalars
        if graph.gpu is not None:  # Keys are drawn on the host in each call.
            self.scalars = [t if i in trace.keys.values() else t.to(graph.gpu) for i, t in enumerate(self.scalars)]
        inputs = enumerate(segment.inputs)
        self.copied = [position for position, node in inputs if dense_order(node.shape, node.strides) is None]
        # Where among the plan's inputs each step gets its key.
        self.keys = {
            step: len(segment.inputs) + place
            for step, place in trace.keys.items()
            if draws_key(step.schema.rate, step.arguments)
        }
        self.gradient_tolerance: float | None = None  # If it is set, the next run first checks the backward pass.
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        """Calls that await their backward pass keep the plan that they began with."""
        self.plan = plan
        self.runner: Runner = plan.executable
        if isinstance(plan.executable, _native.InPlace) and self._graph.gpu is not None:
            on_host = [node.on_host for node in self.segment.inputs] + [tensor.is_cpu for tensor in self.scalars]
            self.runner = InPlaceRunner(
                plan.executable, self._graph.gpu, {i for i, there in enumerate(on_host) if there}
            )
        if isinstance(plan.executable, _native.Offload):
            lasting = set(self._graph.lasting)
            self.runner = Offloaded(plan.executable, [i for i, n in enumerate(self.segment.outputs) if n in lasting])
        trains = len(plan.executable.stages) > 1
        self.backward = (
            Backward(self._name, self._graph, self.segment, plan, self.keys, self.runner) if trains else None
        )
        self.frozen = Frozen(self.runner, self._shelf) if self.runner.prepared_from else None
        # From all of the plan's inputs and an allocator to its outputs, or to None if it does not hold for them.
        self.execute = self.runner.run if self.frozen is None else self.frozen.run

    def run(self, values: Values, journal: Journal) -> bool:
        if self.backward is None:
            return self._run(values, journal)
        with torch.enable_grad():  # The model may have turned them on itself.
            return self._run(values, journal)

    def _run(self, values: Values, journal: Journal) -> bool:
        segment = self.segment
        inputs = [values[node] for node in segment.inputs] + self.scalars
        for position in self.copied:
            tensor, node = inputs[position], segment.inputs[position]
            if exact_order(tensor.shape, tensor.stride()) != exact_order(node.shape, node.strides):
                return False  # The results would have another order.
            inputs[position] = tensor.contiguous()
        if self.keys:
            journal.before_drawing(on_gpus=False)
            for position, key in zip(self.keys.values(), draw_keys(len(self.keys)), strict=True):
                inputs[position] = key

        if self.backward is not None and (tolerance := self.gradient_tolerance) is not None:
            self.gradient_tolerance = None
            check = GradientCheck(self._graph, segment, self.keys, inputs)
            check.require_agreement(self.backward, self.plan.executable.variables, tolerance)
            release_freed_memory()
        call = self.backward and self.backward.begin(inputs)
        outputs = call.outputs if call else None if self.backward else self.execute(inputs, allocate)
        if outputs is None:
            return False
        # A checkpoint may end the run as the tensors are saved, by when PyTorch would have made its updates.
        with torch.no_grad():
            self._update(values, journal, outputs, tracked=False)
        if call:
            outputs = call.attach()
            self._update(values, journal, outputs, tracked=True)
        values.update(zip(segment.outputs, outputs, strict=False))
        return True

    def _update(self, values: Values, journal: Journal, outputs: list[torch.Tensor], tracked: bool) -> None:
        segment = self.segment
        for position, node in enumerate(segment.updates, len(segment.outputs)):
            if tracked == (self.backward is not None and node in segment.tracked_updates):
                self._write(node, values[node], outputs[position], journal)

    def _write(self, node: Node, target: torch.Tensor, value: torch.Tensor, journal: Journal) -> None:
        if node.root.step is None:
            journal.before_writing(target, self.backward is not None and node in self.segment.tracked_updates)
        # PyTorch does not count an update of running statistics as a change, though its backward pass saves them.
        (target if node in self.segment.visible_updates else target.data).copy_(value)

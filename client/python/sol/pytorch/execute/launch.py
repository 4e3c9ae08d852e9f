"""Runs one segment's plan."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sol import _native
from sol._core.request import Plan
from sol._core.stages import stages_in
from sol.pytorch.autograd.backward import Backward
from sol.pytorch.autograd.gradient_check import GradientCheck
from sol.pytorch.base.index_flags import flags_of
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.modes import is_capturing
from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.base.tensors import allocate, dense_order, exact_order
from sol.pytorch.graph.draws import draw_keys, draw_keys_on, draws_key
from sol.pytorch.graph.graph import Graph
from sol.pytorch.graph.partition import Segment
from sol.pytorch.graph.replay import Values
from sol.pytorch.graph.trace import Trace

from .allocators import offloading_allocator, zero_copy_allocator
from .appending import Appending, Execute
from .calibration import Hooks
from .frozen import Frozen, PrepackCache

_ALIGNMENT = 16


def _measuring(
    execute: Execute, measured: Callable[..., None], count: int, inputs: list[torch.Tensor], *args: Any, **kwargs: Any
) -> list[Any] | None:
    if (outputs := execute(inputs, *args, **kwargs)) is None:
        return None
    measured(inputs, outputs[count:])
    return outputs[:count]


class Launch:
    def __init__(
        self,
        name: str,
        graph: Graph,
        segment: Segment,
        plan: Plan,
        trace: Trace,
        cache: PrepackCache,
        hooks: Hooks,
    ) -> None:
        self._hooks = hooks
        self.segment = segment
        self.symbols = trace.axes
        self._name, self._graph, self._cache = name, graph, cache
        self.scalars = list(map(cache.intern, trace.scalars)) if plan.network.frozen else trace.scalars
        if graph.gpu is not None:
            self.scalars = [tensor.to(graph.gpu) for tensor in self.scalars]
        self.flags = flags_of(graph.gpu) if graph.gpu is not None and trace.flags_indices else None
        self.appending = Appending(trace.caches, segment, list(trace.axes)) if trace.caches else None
        self.caches = self.appending.inputs if self.appending else set()  # The positions that take a CacheTensor.
        inputs = [(position, node) for position, node in enumerate(segment.inputs) if position not in self.caches]
        self.copied = [position for position, node in inputs if dense_order(node.shape, node.strides) is None]
        # Where among the plan's inputs each step gets its key.
        self.keys = {
            step: len(segment.inputs) + place
            for step, place in trace.keys.items()
            if draws_key(step.schema.rate, step.arguments)
        }
        self._zeros = [self.scalars[position - len(segment.inputs)] for position in self.keys.values()]
        self._reads_host = any(node.on_host and node.nbytes and node.shape for node in segment.inputs)
        self.gradient_tolerance: float | None = None  # If it is set, the next run first checks the backward pass.
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        """Switches to another plan. Calls that await their backward pass keep the plan that they began with."""
        self.plan = plan
        self.allocator = self._allocator_for(executable := plan.executable)
        if self.flags is not None:
            self._flag_buffer = stages_in(executable)[0].outputs[plan.network.outputs]
        self.backward = None
        if len(executable.stages) > 1:
            self.backward = Backward(self._name, self._graph, self.segment, plan, self.keys, self.allocator)
        holders = {i: held for i, node in enumerate(self.segment.inputs) if (held := self._graph.holders.get(node))}
        self.frozen = (
            Frozen(executable, self._cache, holders, self._hooks.accepts) if executable.prepacked_from else None
        )
        # Maps all of the plan's inputs and the allocator to its outputs, or to None if the plan does not fit them.
        self.execute: Execute = executable.run if self.frozen is None else self.frozen.run
        if self._hooks.measured is not None:
            self.execute = functools.partial(
                _measuring, self.execute, self._hooks.measured, plan.network.outputs + bool(self.flags)
            )
        if self.appending is not None:
            self.execute = self.appending.around(self.execute, executable)
        # For each output buffer, the input that the plan updates in place.
        kept = {*self.copied, *self.caches, *(self.backward.overwritten if self.backward else ())}
        aliases = {} if executable.copies else executable.aliases
        self._aliases = {output: i for output, i in aliases.items() if i not in kept and i < len(self.segment.inputs)}

    def _allocator_for(self, executable: _native.Executable) -> _native.Allocator:
        if executable.copies:
            lasting, outputs = set(self._graph.lasting), stages_in(executable)[0].outputs
            return offloading_allocator({outputs[i] for i, node in enumerate(self.segment.outputs) if node in lasting})
        if self._graph.gpu is None:
            return allocate
        on_host = {position for position, node in enumerate(self.segment.inputs) if node.on_host}
        on_host |= self.appending.places(len(self.segment.inputs) + len(self.scalars)) if self.appending else set()
        return zero_copy_allocator(self._graph.gpu, on_host, len(executable.stages))

    def run(self, values: Values, journal: Journal, is_final: bool = False) -> bool:
        """If it `is_final`, its writes are not saved for undoing. It makes none if it returns False."""
        if self.backward is None:
            return self._run(values, journal, is_final)
        with torch.enable_grad():  # The model may have turned them on itself.
            return self._run(values, journal, is_final)

    def _run(self, values: Values, draws: Journal, is_final: bool) -> bool:
        segment, journal = self.segment, None if is_final else draws
        inputs = [*map(values.__getitem__, segment.inputs), *self.scalars]
        for position in self.copied:
            tensor, node = inputs[position], segment.inputs[position]
            if exact_order(tensor.shape, tensor.stride()) != exact_order(node.shape, node.strides):
                return False  # The results would have another order.
            inputs[position] = tensor.contiguous()
        if self._graph.gpu is not None and is_capturing():
            run = None if self.appending else self.plan.executable.begin(inputs, self.allocator)
            if run is None or run.waits() or self._reads_host:
                return False
        if self.keys:
            draws.before_drawing(on_gpus=False)
            keys = draw_keys(len(self.keys)) if self._graph.gpu is None else draw_keys_on(self._zeros)
            for position, key in zip(self.keys.values(), keys, strict=True):
                inputs[position] = key

        if self.backward is not None and (tolerance := self.gradient_tolerance) is not None:
            self.gradient_tolerance = None
            check = GradientCheck(self._graph, segment, self.keys, inputs)
            check.require_agreement(self.backward, self.plan.executable.variables, tolerance)
            release_freed_memory()
        given = self._donate(inputs, journal) if self._aliases else {}
        is_beyond_undoing = bool(given) and is_final and self._graph.libraries is not None
        if self.flags is not None:
            inputs[-1], flag_on_host = self.flags.current()
            given[self._flag_buffer] = inputs[-1]
        try:
            call = self.backward and self.backward.begin(inputs, given)
            if self.backward and not call:
                return False
            outputs = call.outputs if call else self.execute(inputs, self.allocator, given=given)
        except _native.Error as error:
            if is_beyond_undoing:  # PyTorch would update those tensors a second time.
                raise RuntimeError(f"{self._name} may have updated some of its buffers, and then: {error}") from None
            raise
        if outputs is None:
            return False
        if self.flags is not None:
            flag_on_host.copy_(inputs[-1], non_blocking=True)
        if segment.updates:
            # A checkpoint may end the run as the tensors are saved, by when PyTorch would have made its updates.
            with torch.no_grad():
                self._update(values, journal, outputs, tracked=False)
        if call:
            outputs = call.attach()
            if segment.tracked_updates:
                self._update(values, journal, outputs, tracked=True)
        values.update(zip(segment.outputs, outputs, strict=False))
        return True

    def _donate(self, inputs: list[torch.Tensor], journal: Journal | None) -> dict[int, torch.Tensor]:
        """The inputs that also serve as outputs, by the outputs' buffers."""
        given = {output: inputs[position] for output, position in self._aliases.items()}
        if self._graph.gpu is not None:  # A GPU's kernels get a copy of a tensor that is misaligned or on the host.
            given = {output: t for output, t in given.items() if not t.is_cpu and t.data_ptr() % _ALIGNMENT == 0}
        if journal is not None:
            for tensor in given.values():
                journal.before_writing(tensor)
        return given

    def _update(self, values: Values, journal: Journal | None, outputs: list[torch.Tensor], tracked: bool) -> None:
        segment = self.segment
        for position, node in enumerate(segment.updates, len(segment.outputs)):
            if tracked != (self.backward is not None and node in segment.tracked_updates):
                continue
            if outputs[position] is values[node]:
                if node in segment.visible_updates and not values[node].is_inference():
                    torch.autograd.graph.increment_version(values[node])
                continue
            if node.root.step is None and journal is not None:
                journal.before_writing(values[node], tracked)
            if node in segment.visible_updates:
                values[node].copy_(outputs[position])
            else:  # PyTorch does not count an update of running statistics as a change, though it saves them.
                values[node].data.copy_(outputs[position])

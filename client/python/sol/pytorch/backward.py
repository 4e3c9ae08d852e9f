"""Puts a plan into autograd's graph, with a node for each backward stage.

A pass from some results reaches the same inputs as it does in PyTorch's own graph, and frees what just those stages
have saved. Each stage hands over its gradients as it ends, so hooks and DistributedDataParallel get to work while later
ones run.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _native
from .._request import Plan
from .exposure import exposed_in
from .graph import Graph, Step
from .offload import Pass, Runner
from .pages import run_stage, shared_pool
from .partition import Segment
from .resident import on_host
from .second_order import Rerun, needs_pytorch
from .stages import Stage, stages_of
from .tensors import allocate

_ENGINE: Any = torch.autograd.Variable._execution_engine
_PRESENCE = {present: torch.tensor(present, device="cpu") for present in (False, True)}


class Backward:
    """What is the same for all calls of one plan. Tensors go by the numbers of the plan's buffers."""

    def __init__(
        self, name: str, graph: Graph, segment: Segment, plan: Plan, keys: Mapping[Step, int], runner: Runner
    ) -> None:
        self._runner = runner
        self.device = graph.gpu or torch.device("cpu")
        self._pool = shared_pool()  # Keeps it alive from step to step.
        forward, *stages = plan.executable.stages
        first, end = len(forward.inputs), len(forward.inputs) + len(forward.outputs)
        self.presences = {seed.presence: first + seed.output for stage in stages for seed in stage.seeds}
        self.stages = stages_of(plan.executable)[::-1]  # In the order of the forward pass.
        self.readers = Counter(buffer for stage in self.stages for buffer in stage.reads)
        later = {buffer for stage in self.stages for buffer in stage.saved}

        nodes = dict(enumerate(segment.inputs)) | dict(enumerate(segment.outputs + segment.updates, first))
        self._public = range(first, first + len(segment.outputs) + len(segment.updates))
        # Neighbours in memory are then freed together.
        self._private = sorted(range(self._public.stop, end), key=lambda b: [b in stage.saved for stage in self.stages])
        self.tensor_inputs = len(segment.inputs)
        self.saved_outputs = [buffer for buffer in nodes if buffer >= first and buffer in later]
        exposed = exposed_in(graph, segment)
        written = {node.root for step in graph.steps if step.schema.written for node in step.writes}
        # These are copied even if no stage reads them, since a rerun would.
        changing = {node for node in exposed if node.root in written or node not in graph.parameters}
        self.overwritten = [
            b for b, node in enumerate(segment.inputs) if node in changing or node in segment.visible_updates
        ]
        self.copied = [b for b, node in nodes.items() if b in later and node in exposed and b not in self.overwritten]
        targets = [of for stage in self.stages for of, _, _ in stage.gradients]
        self.used_results = [buffer for buffer in targets if first <= buffer < first + len(segment.outputs)]
        self.rerun = Rerun(name, graph, segment, nodes, targets, keys)

    def begin(self, inputs: list[torch.Tensor]) -> "Call | None":
        """Runs the forward pass. None if the plan does not hold for these inputs."""
        run = self._runner.begin(inputs)
        if run is None or (outputs := run_stage(run, 0, inputs, self._public, self._private)) is None:
            return None
        return Call(self, run, inputs, [outputs[buffer] for buffer in sorted(outputs)])


@dataclass
class _Flow:
    """What passes from stage to stage in one backward pass."""

    unread: dict[int, int]  # By how many more stages each buffer may be read.
    present: set[int] = field(default_factory=set)  # The outputs that have got a gradient.
    buffers: dict[int, torch.Tensor] = field(default_factory=dict)
    rerun: Any = None


class Call:
    """One forward pass. Its nodes own the saved tensors, and this holds none once they are attached."""

    def __init__(self, plan: Backward, run: Pass, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        self.outputs = outputs
        self.device = plan.device
        self._plan = plan
        self._run = run
        self._scalars = inputs[plan.tensor_inputs :]
        self._inputs = [tensor.clone() if tensor.is_inference() else tensor for tensor in map(on_host, inputs)]
        for buffer in plan.overwritten:
            self._inputs[buffer] = inputs[buffer].clone()
        self._used_results: dict[int, weakref.ref[torch.Tensor]] = {}
        self._flows: dict[int, _Flow] = {}  # By the number of autograd's task.

    def attach(self) -> list[torch.Tensor]:
        """Returns the outputs as autograd's."""
        plan, first = self._plan, len(self._inputs)
        tracked = self._inputs + self.outputs
        del self._inputs, self.outputs
        saved = list(tracked)
        for buffer in plan.saved_outputs:  # Or an output and the node that saves it would keep each other alive.
            saved[buffer] = saved[buffer].detach()
        for buffer in plan.copied:
            saved[buffer] = saved[buffer].detach().clone()

        # The result, because in older releases of PyTorch a node's Python object does not keep the node alive.
        keeper = _Keeper.apply(*tracked[: plan.tensor_inputs])
        links: dict[int, torch.Tensor] = {}
        for stage in plan.stages:
            parts = keeper, [saved[buffer] for buffer in stage.saved], [tracked[output] for output, _ in stage.seeds]
            edges = *(links[number] for number in stage.feeds), *(tracked[of] for of, _, _ in stage.gradients)
            links[stage.number], *made = SolStage.apply(self, stage, parts, *edges)
            for (output, _), tensor in zip(stage.seeds, made, strict=True):
                tracked[output] = tensor
        self._used_results = {buffer: weakref.ref(tracked[buffer]) for buffer in plan.used_results}
        return tracked[first:]

    def pull_back(
        self, stage: Stage, saved: Sequence[torch.Tensor], keeper: Any, cotangents: Sequence[Any]
    ) -> list[Any]:
        task = torch._C._current_graph_task_id()
        if (flow := self._flows.get(task)) is None:
            flow = self._flows[task] = _Flow(dict(self._plan.readers))
            _ENGINE.queue_callback(functools.partial(self._flows.pop, task))
        given = {seed: t.resolve_neg() for seed, t in zip(stage.seeds, cotangents, strict=True) if t is not None}
        if flow.rerun is None and given and (reason := needs_pytorch(given.values())):
            results = {buffer: result() for buffer, result in self._used_results.items()}
            flow.rerun = self._plan.rerun.start([*keeper.grad_fn.saved_tensors, *self._scalars], results, reason)

        if flow.rerun is not None:
            flow.rerun.pull_back({output: tensor for (output, _), tensor in given.items()})
            return [flow.rerun.gradients.pop(of, None) for of, _, _ in stage.gradients]
        flow.present.update(output for output, _ in given)
        flow.buffers.update((buffer, tensor) for (_, buffer), tensor in given.items())
        if flow.present.isdisjoint(stage.sources) or not (stage.outputs or stage.gradients):
            return [None] * len(stage.gradients)
        return self._run_stage(stage, saved, flow)

    def _run_stage(self, stage: Stage, saved: Sequence[torch.Tensor], flow: _Flow) -> list[Any]:
        run, buffers = self._run, flow.buffers
        buffers.update(zip(stage.saved, saved, strict=True))
        for buffer in stage.inputs:
            if buffer in self._plan.presences:
                buffers[buffer] = _PRESENCE[self._plan.presences[buffer] in flow.present]
            elif buffer not in buffers:
                buffers[buffer] = run.blank(buffer, allocate)
            elif not run.fits(buffer, buffers[buffer]):
                buffers[buffer] = _laid_out(buffers[buffer], run.blank(buffer, allocate))
        buffers.update(run_stage(run, stage.number, [buffers[b] for b in stage.inputs], (), stage.outputs) or {})
        gradients = [
            None if flow.present.isdisjoint(needs) else on_host(buffers[own]) for _, own, needs in stage.gradients
        ]
        for buffer in stage.reads:
            flow.unread[buffer] -= 1
        for buffer in (*stage.saved, *(buffer for buffer in stage.reads if not flow.unread[buffer])):
            buffers.pop(buffer, None)
        return gradients


def _laid_out(tensor: torch.Tensor, blank: torch.Tensor) -> torch.Tensor:
    if tensor.shape != blank.shape:
        raise _native.Error(
            f"a tensor of shape {list(blank.shape)} has become {list(tensor.shape)} since the forward pass"
        )
    return blank.copy_(tensor.to_dense())


class SolStage(torch.autograd.Function):
    """Its first result has no elements, and only makes this stage wait for those that feed it, in the same stream."""

    @staticmethod
    def forward(ctx: Any, call: Call, stage: Stage, parts: Any, *_edges: torch.Tensor) -> Any:
        ctx.keeper, saved, outputs = parts
        ctx.call, ctx.stage = call, stage
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=call.device), *outputs

    @staticmethod
    def backward(ctx: Any, _link: Any, *cotangents: Any) -> Any:
        gradients = ctx.call.pull_back(ctx.stage, ctx.saved_tensors, ctx.keeper, cotangents)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.keeper = None
        return *[None] * (3 + len(ctx.stage.feeds)), *gradients


class _Keeper(torch.autograd.Function):
    """Keeps the inputs for a rerun. As a node of its own that never runs, it minds a change to one only if asked."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        return torch.empty(0, dtype=torch.float32, device="cpu")

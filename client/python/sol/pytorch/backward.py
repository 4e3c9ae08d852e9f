"""Puts a plan into autograd's graph, as a chain of nodes with one for each backward stage.

Each hands over its gradients as it ends, so hooks and DistributedDataParallel get to work while later stages run.
"""

import threading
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
from .tensors import allocate

_PRESENCE = {present: torch.tensor(present, device="cpu") for present in (False, True)}


@dataclass(frozen=True)
class _Stage:
    """As the plan has it, in a form that is quicker to read."""

    number: int
    inputs: list[int]
    outputs: list[int]
    saved: list[int]  # The inputs that the forward pass has.
    seeds: list[tuple[int, int]]  # The output's buffer, and its cotangent's.
    gradients: list[tuple[int, int, frozenset[int]]]  # Whose it is, its own buffer, and the outputs that it needs.
    finished: set[int]  # The buffers that no later stage reads.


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
        self.stages: list[_Stage] = []
        later: set[int] = set()
        for number, stage in reversed(list(enumerate(stages, 1))):
            seeds = [(first + seed.output, seed.cotangent) for seed in stage.seeds]
            gradients = [(g.of, g.buffer, frozenset(first + output for output in g.sources)) for g in stage.gradients]
            saved = [buffer for buffer in stage.inputs if buffer < end]
            handed = [own for _, own, _ in gradients]
            finished = {*stage.inputs, *stage.outputs, *handed, *(cotangent for _, cotangent in seeds)} - later
            self.stages.append(_Stage(number, stage.inputs, stage.outputs, saved, seeds, gradients, finished))
            later.update(stage.inputs, handed)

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

    task: int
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
        self._keeper: Any = None
        self._flows: dict[int, _Flow] = {}  # By thread, or on a GPU, whose one thread serves all passes, by task.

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
        self._keeper = _Keeper.apply(*tracked[: plan.tensor_inputs])
        link = None
        for stage in plan.stages:
            parts = [saved[buffer] for buffer in stage.saved], [tracked[output] for output, _ in stage.seeds]
            link, *made = SolStage.apply(self, stage, parts, link, *(tracked[of] for of, _, _ in stage.gradients))
            for (output, _), tensor in zip(stage.seeds, made, strict=True):
                tracked[output] = tensor
        return tracked[first:]

    def pull_back(self, stage: _Stage, saved: Sequence[torch.Tensor], cotangents: Sequence[Any]) -> list[Any]:
        task = torch._C._current_graph_task_id()
        owner = threading.get_ident() if self.device.type == "cpu" else task
        if (flow := self._flows.get(owner)) is None or flow.task != task:
            flow = self._flows[owner] = _Flow(task)
        given = {seed: t.resolve_neg() for seed, t in zip(stage.seeds, cotangents, strict=True) if t is not None}
        if flow.rerun is None and given and (reason := needs_pytorch(given.values())):
            flow.rerun = self._plan.rerun.start([*self._keeper.grad_fn.saved_tensors, *self._scalars], reason)

        if flow.rerun is not None:
            flow.rerun.pull_back({output: tensor for (output, _), tensor in given.items()})
            gradients = [flow.rerun.gradients.pop(of, None) for of, _, _ in stage.gradients]
        else:
            flow.present.update(output for output, _ in given)
            flow.buffers.update((buffer, tensor) for (_, buffer), tensor in given.items())
            gradients = self._run_stage(stage, saved, flow) if flow.present else [None] * len(stage.gradients)
        if stage is self._plan.stages[0]:
            del self._flows[owner]
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                self._keeper = None
        return gradients

    def _run_stage(self, stage: _Stage, saved: Sequence[torch.Tensor], flow: _Flow) -> list[Any]:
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
        for buffer in (*stage.finished, *stage.saved):
            buffers.pop(buffer, None)
        return gradients


def _laid_out(tensor: torch.Tensor, blank: torch.Tensor) -> torch.Tensor:
    if tensor.shape != blank.shape:
        raise _native.Error(
            f"a tensor of shape {list(blank.shape)} has become {list(tensor.shape)} since the forward pass"
        )
    return blank.copy_(tensor.to_dense())


class SolStage(torch.autograd.Function):
    """Its first result has no elements, and only makes the next stage wait for this one, in the same stream."""

    @staticmethod
    def forward(ctx: Any, call: Call, stage: _Stage, parts: Any, _link: Any, *_targets: torch.Tensor) -> Any:
        saved, outputs = parts
        ctx.call, ctx.stage = call, stage
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=call.device), *outputs

    @staticmethod
    def backward(ctx: Any, _link: Any, *cotangents: Any) -> Any:
        return None, None, None, None, *ctx.call.pull_back(ctx.stage, ctx.saved_tensors, cotangents)


class _Keeper(torch.autograd.Function):
    """Keeps the inputs for a rerun. As a node of its own that never runs, it minds a change to one only if asked."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        return torch.empty(0, dtype=torch.float32, device="cpu")

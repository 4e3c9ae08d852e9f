"""Puts a plan into autograd's graph, with a node for each backward stage.

A backward pass from some of the results reaches the same inputs as in PyTorch's own graph, and frees only what its
stages have saved. Each stage returns its gradients as it ends, so hooks and DistributedDataParallel can overlap with
later stages.

A stage may write a gradient over the saved tensor that it is computed from, as it does with a language model's logits.
If that tensor is also a result, the stage saves a copy-on-write clone of it. Whatever the caller does with the result
then leaves the clone alone, and a caller that has dropped the result has cost no copy at all.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from sol import _native
from sol._core.request import Plan
from sol._core.stages import stages_in
from sol.pytorch.base.deferred import plain
from sol.pytorch.base.index_flags import require_indices_in_range
from sol.pytorch.base.journal import drawing_from, generator_state
from sol.pytorch.base.modes import is_profiling
from sol.pytorch.base.pages import run_stage, shared_pool
from sol.pytorch.base.resident import DeviceTensor
from sol.pytorch.graph.graph import Graph, Step
from sol.pytorch.graph.partition import Segment
from sol.pytorch.graph.tracking import has_saving_hooks

from .exposure import exposed_in, only_returned
from .second_order import Rerun, needs_pytorch
from .stages import Stage, stages_of

_ENGINE: Any = torch.autograd.Variable._execution_engine
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_LEAST_SHARED_BYTES = 1 << 20  # A smaller result is quicker to copy.


@functools.cache
def _truths(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.inference_mode(False):
        return torch.tensor(False, device=device), torch.tensor(True, device=device)


class Backward:
    """The autograd structure that all calls of one plan share. Tensors are identified by their buffer numbers."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        segment: Segment,
        plan: Plan,
        keys: Mapping[Step, int],
        allocator: _native.Allocator,
    ) -> None:
        self.name = name
        self._executable, self._allocator = plan.executable, allocator
        self.device = graph.gpu or torch.device("cpu")
        self.truths = _truths(self.device)
        # The GPU whose generator its library calls draw from.
        self.generator = graph.gpu if any(step.draws_in_library for step in segment.steps) else None
        self.called = plan.executable.allocated_by_calls
        self._pool = shared_pool()  # Keeps it alive from step to step.
        forward, *stages = stages_in(plan.executable)
        first, end = len(forward.inputs), len(forward.inputs) + len(forward.outputs)
        self.presences = {each.presence: first + each.output for stage in stages for each in stage.output_gradients}
        self.stages = stages_of([forward, *stages])[::-1]  # In the order of the forward pass.
        self.readers = Counter(buffer for stage in self.stages for buffer in stage.reads)
        later = {buffer for stage in self.stages for buffer in stage.saved}

        nodes = dict(enumerate(segment.inputs)) | dict(enumerate(segment.outputs + segment.updates, first))
        private = range(first + len(segment.outputs) + len(segment.updates), end)
        # Sorted so that tensors which are adjacent in memory are freed together.
        self._private = sorted(set(private) - self.called, key=lambda b: [b in stage.saved for stage in self.stages])
        self.tensor_inputs = len(segment.inputs)
        self.saved_outputs = [buffer for buffer in nodes if buffer >= first and buffer in later]
        exposed = exposed_in(graph, segment)
        written = {node.root for step in graph.steps if step.schema.written for node in step.writes}
        # These are copied even if no stage reads them, since a rerun would.
        changing = {node for node in exposed if node.root in written or node not in graph.parameters}
        changing = (changing | segment.visible_updates) - segment.counters
        self.overwritten = [b for b, node in enumerate(segment.inputs) if node in changing]
        self.counters = [b for b, node in enumerate(segment.inputs) if node in segment.counters]
        self.copied = [b for b, node in nodes.items() if b in later and node in exposed and b not in self.overwritten]
        self.shared: list[int] = []  # The results that are saved as copy-on-write clones.
        self.overwrites: dict[int, int] = {}  # For a stage's output, the saved tensor whose memory it may take.
        if plan.executable.is_on_host:
            aliases = {output: buffer for output, buffer in plan.executable.aliases.items() if output >= end}
            wanted = {*aliases.values(), *(b for b in self.copied if nodes[b].nbytes >= _LEAST_SHARED_BYTES)}
            returned = only_returned(graph, segment)
            self.shared = [b for b in self.saved_outputs if b in wanted and nodes[b] in returned]
            self.copied = [b for b in self.copied if b not in self.shared]
            unseen = {*private, *self.shared, *self.copied}
            self.overwrites = {output: buffer for output, buffer in aliases.items() if buffer in unseen}
        self.recycled = [buffer for buffer in self.shared if buffer in self.overwrites.values()]
        targets = [of for stage in self.stages for of, _, _ in stage.gradients]
        self.used_results = [buffer for buffer in targets if first <= buffer < first + len(segment.outputs)]
        self.rerun = Rerun(name, graph, segment, nodes, targets, keys)

    def fits(self, inputs: list[torch.Tensor]) -> bool:
        """Whether the plan holds for their sizes. Its checks of values may still fail."""
        return self._executable.begin(inputs, self._allocator) is not None

    def begin(self, inputs: list[torch.Tensor], given: dict[int, torch.Tensor] | None = None) -> "ForwardPass | None":
        """Runs the forward pass, into any output tensors that are `given`. None if the plan does not fit the inputs."""
        run, drawn_from = self._executable.begin(inputs, self._allocator), generator_state(self.generator)
        if run is None:
            return None
        given = {buffer: run.blank(buffer, shared_pool().spares) for buffer in self.recycled} | (given or {})
        if (outputs := run_stage(run, 0, inputs, self._private, given=given)) is None:
            return None
        return ForwardPass(self, run, inputs, [outputs[buffer] for buffer in sorted(outputs)], drawn_from)


@dataclass
class _BackwardPass:
    """What passes from stage to stage in one backward pass."""

    unread: dict[int, int]  # For each buffer, how many stages may still read it.
    present: set[int] = field(default_factory=set)  # The outputs that have got a gradient.
    buffers: dict[int, torch.Tensor] = field(default_factory=dict)
    rerun: Any = None


class ForwardPass:
    """One forward pass. Its nodes own the saved tensors, and this holds none once they are attached."""

    def __init__(
        self,
        plan: Backward,
        run: _native.Execution,
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
        drawn_from: torch.Tensor | None,
    ) -> None:
        self._drawn_from = drawn_from
        self.outputs = outputs
        self.device = plan.device
        self._plan = plan
        self._run = run
        self._scalars = inputs[plan.tensor_inputs :]
        self._inputs = list(map(plain, inputs) if DeviceTensor in map(type, inputs) else inputs)
        if any(map(torch.Tensor.is_inference, self._inputs)):
            self._inputs = [tensor.clone() if tensor.is_inference() else tensor for tensor in self._inputs]
        for buffer in plan.overwritten:
            self._inputs[buffer] = inputs[buffer].clone()
        for buffer in plan.counters:  # Their values do not matter to a rerun, so neither do their versions.
            self._inputs[buffer] = self._inputs[buffer].data
        self._used_results: dict[int, weakref.ref[torch.Tensor]] = {}
        self._shared: dict[int, Any] = {}  # A weak reference to the caller's side of each copy-on-write clone.
        self._owns_saved = bool(plan.overwrites) and not has_saving_hooks()  # A hook may keep what it is given.
        self._passes: dict[int, _BackwardPass] = {}  # By the number of autograd's task.

    def attach(self) -> list[torch.Tensor]:
        """Adds the stages to autograd's graph, and returns the outputs with their grad_fn."""
        plan, first = self._plan, len(self._inputs)
        tracked = self._inputs + self.outputs
        del self._inputs, self.outputs
        saved = list(tracked)
        for buffer in plan.saved_outputs:  # Otherwise an output and the node that saves it would form a cycle.
            saved[buffer] = saved[buffer].detach()
        for buffer in plan.copied:
            saved[buffer] = saved[buffer].detach().clone()
        for buffer in plan.shared:
            self._shared[buffer] = StorageWeakRef(saved[buffer].untyped_storage())  # type: ignore[no-untyped-call]
            saved[buffer] = torch._lazy_clone(saved[buffer])

        # Holds the node's result, because in older releases a node's Python object does not keep the node alive.
        keeper = _keep(*tracked[: plan.tensor_inputs])
        links: dict[int, torch.Tensor] = {}
        for stage in plan.stages:
            outputs = [tracked[output] for output, _ in stage.output_gradients]
            parts = keeper, [saved[buffer] for buffer in stage.saved], outputs
            edges = *(links[number] for number in stage.feeds), *(tracked[of] for of, _, _ in stage.gradients)
            links[stage.number], *made = _add_stage(self, stage, parts, *edges)
            for (output, _), tensor in zip(stage.output_gradients, made, strict=True):
                tracked[output] = tensor
        self._used_results = {buffer: weakref.ref(tracked[buffer]) for buffer in plan.used_results}
        return tracked[first:]

    def pull_back(
        self, stage: Stage, saved: Sequence[torch.Tensor], keeper: Any, cotangents: Sequence[Any]
    ) -> list[Any]:
        task = torch._C._current_graph_task_id()
        if (state := self._passes.get(task)) is None:
            require_indices_in_range()
            state = self._passes[task] = _BackwardPass(dict(self._plan.readers))
            _ENGINE.queue_callback(functools.partial(self._passes.pop, task))
        given = {
            pair: t.resolve_neg() for pair, t in zip(stage.output_gradients, cotangents, strict=True) if t is not None
        }
        if state.rerun is None and given and (reason := needs_pytorch(given.values())):
            if keeper is None:
                raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True first")
            results = {buffer: result() for buffer, result in self._used_results.items()}
            with drawing_from(self._plan.generator, self._drawn_from):
                state.rerun = self._plan.rerun.start([*keeper.grad_fn.saved_tensors, *self._scalars], results, reason)

        if state.rerun is not None:
            state.rerun.pull_back({output: tensor for (output, _), tensor in given.items()})
            return [state.rerun.gradients.pop(of, None) for of, _, _ in stage.gradients]
        state.present.update(output for output, _ in given)
        state.buffers.update((buffer, tensor) for (_, buffer), tensor in given.items())
        if state.present.isdisjoint(stage.sources) or not (stage.outputs or stage.gradients):
            return [None] * len(stage.gradients)
        if not is_profiling():
            return self._run_stage(stage, saved, state)
        with torch.profiler.record_function(f"sol::{self._plan.name} backward"):
            return self._run_stage(stage, saved, state)

    def _run_stage(self, stage: Stage, saved: Sequence[torch.Tensor], state: _BackwardPass) -> list[Any]:
        run, buffers = self._run, state.buffers
        buffers.update(zip(stage.saved, saved, strict=True))
        copied = self._unshare(stage, buffers) if self._shared else []
        for buffer in stage.inputs:
            if buffer in self._plan.presences:
                buffers[buffer] = self._plan.truths[self._plan.presences[buffer] in state.present]
            elif buffer not in buffers:
                buffers[buffer] = run.blank(buffer)
            elif not run.fits(buffer, buffers[buffer]):
                buffers[buffer] = _laid_out(buffers[buffer], run.blank(buffer))
        given = self._donate(stage, buffers, copied) if self._plan.overwrites else {}
        private = [buffer for buffer in stage.outputs if buffer not in self._plan.called and buffer not in given]
        buffers.update(run_stage(run, stage.number, [buffers[b] for b in stage.inputs], private, given) or {})
        gradients = [
            None if state.present.isdisjoint(needs) else plain(buffers[own]) for _, own, needs in stage.gradients
        ]
        for buffer in stage.reads:
            state.unread[buffer] -= 1
        for buffer in (*stage.saved, *(b for b in (*stage.reads, *stage.outputs) if not state.unread.get(b))):
            buffers.pop(buffer, None)
        return gradients

    def _unshare(self, stage: Stage, buffers: dict[int, torch.Tensor]) -> list[int]:
        """Copies the clones whose results the caller still has, and returns their buffers. PyTorch would do so as soon
        as their addresses were taken, but on one thread and into small pages.
        """
        plan, pool = self._plan, shared_pool()
        copied = [b for b in stage.saved if b in self._shared and not self._shared[b].expired()]
        for buffer in copied:
            blank = self._run.blank(buffer, pool.spares if buffer in plan.recycled else pool)
            buffers[buffer] = _laid_out(buffers[buffer], blank)
        return copied

    def _donate(self, stage: Stage, buffers: dict[int, torch.Tensor], copied: list[int]) -> dict[int, torch.Tensor]:
        """The saved tensors that also serve as the stage's outputs, by the outputs' buffers."""
        plan, pool = self._plan, shared_pool()
        is_last_use = self._owns_saved and not _keeps_graph()
        given = {}
        for output, buffer in plan.overwrites.items():
            if buffer in stage.saved and (is_last_use or buffer in copied):
                tensor = buffers[buffer]
                torch.autograd.graph.increment_version(tensor)  # An interrupted stage must not read it again.
                given[output] = pool.spares.lend(tensor) if buffer in plan.recycled and tensor.numel() else tensor
        return given


def _laid_out(tensor: torch.Tensor, blank: torch.Tensor) -> torch.Tensor:
    if tensor.shape != blank.shape:
        raise _native.Error(
            f"a tensor of shape {list(blank.shape)} has become {list(tensor.shape)} since the forward pass"
        )
    return blank.copy_(tensor.to_dense())


class SolStage(torch.autograd.Function):
    """One backward stage as an autograd node. Its first result is empty, and only orders the stages."""

    @staticmethod
    def forward(ctx: Any, call: ForwardPass, stage: Stage, parts: Any, *_edges: torch.Tensor) -> Any:
        ctx.keeper, saved, outputs = parts
        ctx.call, ctx.stage = call, stage
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=call.device), *outputs

    @staticmethod
    def backward(ctx: Any, _compile: Any, *cotangents: Any) -> Any:
        # A stage that only sums two results' gradients for a weight may run in the backward pass of each.
        saved = ctx.saved_tensors if ctx.stage.saved else ()
        gradients = ctx.call.pull_back(ctx.stage, saved, ctx.keeper, cotangents)
        if not _keeps_graph():
            ctx.keeper = None
        return *[None] * (3 + len(ctx.stage.feeds)), *gradients


class _Keeper(torch.autograd.Function):
    """Saves the inputs for a rerun. This node never runs, so their versions are checked only if a rerun reads them."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        return torch.empty(0, dtype=torch.float32, device="cpu")


# Function.apply would first look at each argument for torch.func, under which no plan runs.
_add_stage = super(torch.autograd.Function, SolStage).apply
_keep = super(torch.autograd.Function, _Keeper).apply

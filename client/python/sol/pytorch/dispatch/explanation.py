"""Gathers what sol.explain shows of a PyTorch model."""

from collections import Counter
from collections.abc import Iterator

import torch

from sol import _native
from sol._core.explanation import Explanation, Fallback
from sol._core.reports import NetworkReport, report_on
from sol._core.stages import stages_in
from sol.pytorch.base.pages import run_stage
from sol.pytorch.execute.launch import Launch
from sol.pytorch.graph.trace import order_of

from .dispatcher import Dispatcher
from .specialization import Specialization


def _dispatchers(dispatcher: Dispatcher) -> Iterator[Dispatcher]:
    if dispatcher.part is not None:
        yield from _dispatchers(dispatcher.part._sol_dispatcher)
    yield dispatcher
    yield from dispatcher.graphs


def _report(name: str, specialization: Specialization, launch: Launch) -> NetworkReport:
    """Kernels are timed at the recorded sizes, on the model's own weights and on zeros for all else."""
    graph = specialization.compiled.graph
    parameters = dict(zip(reversed(graph.inputs), reversed(specialization.parameters), strict=False))
    inputs = []
    for node in launch.segment.inputs:
        tensor, device = parameters.get(node), "cpu" if node.on_host else graph.gpu or "cpu"
        if tensor is None or (tensor.dtype, tensor.shape, tensor.stride()) != (node.dtype, node.shape, node.strides):
            tensor = torch.empty_permuted(node.shape, order_of(node, False), dtype=node.dtype, device=device).zero_()
        inputs.append(tensor)
    for position in launch.copied:
        inputs[position] = inputs[position].contiguous()
    inputs += launch.scalars
    if launch.backward is not None:
        return report_on(name, launch.plan, lambda: _profile(launch, inputs))
    prepacked = launch.frozen.prepacked(inputs, launch.allocator) if launch.frozen else None
    return report_on(name, launch.plan, lambda: launch.plan.executable.profile(inputs, launch.allocator, prepacked))


def _profile(launch: Launch, inputs: list[torch.Tensor]) -> list[_native.Timing]:
    """Of the forward pass and the backward pass."""
    if (run := launch.plan.executable.begin(inputs, launch.allocator)) is None:
        raise _native.Error("the plan does not hold for the sizes that it was made for")
    run.timings, buffers, stages = [], dict(enumerate(inputs)), stages_in(launch.plan.executable)
    for number, stage in enumerate(stages):
        buffers |= {buffer: run.blank(buffer).fill_(1) for buffer in stage.inputs if buffer not in buffers}
        buffers |= run_stage(run, number, [buffers[buffer] for buffer in stage.inputs], stage.outputs) or {}
        needed = {buffer for later in stages[number + 1 :] for buffer in later.inputs}
        buffers = {buffer: tensor for buffer, tensor in buffers.items() if buffer in needed}
    return run.timings or []


def explanation_of(model: Dispatcher) -> Explanation:
    networks: dict[int, NetworkReport] = {}
    fallbacks: Counter[tuple[str, str]] = Counter()
    reasons: Counter[str] = Counter()
    for dispatcher in _dispatchers(model):
        reasons += dispatcher.reasons
        kinds = list(dispatcher.tracer.kinds.values())
        for specialization in [each for kind in kinds for each in kind.specializations[::-1]]:
            fallbacks |= Counter((step.schema.name, str(step.fallback)) for step in specialization.compiled.fallbacks)
            for launch in specialization.compiled.launches:
                if id(launch.plan) not in networks:
                    networks[id(launch.plan)] = _report(dispatcher.name, specialization, launch)
    listed = [Fallback(operator, reason, count) for (operator, reason), count in fallbacks.items()]
    return Explanation(model.name, list(networks.values()), listed, dict(reasons))

"""Gathers what sol.explain shows of a PyTorch model."""

from collections import Counter
from collections.abc import Iterator

import torch

from .. import _native
from .._explain import Explanation, Fallback, NetworkReport, report_on
from .dispatcher import Dispatcher
from .launch import Launch
from .pages import run_stage
from .tensors import allocate
from .trace import order_of
from .variant import Variant


def _dispatchers(dispatcher: Dispatcher) -> Iterator[Dispatcher]:
    if dispatcher.part is not None:
        yield from _dispatchers(dispatcher.part._sol_dispatcher)
    yield dispatcher
    yield from dispatcher.graphs


def _report(name: str, variant: Variant, launch: Launch) -> NetworkReport:
    """Kernels are timed at the recorded sizes, on the model's own weights and on zeros for all else."""
    parameters = dict(zip(reversed(variant.program.graph.inputs), reversed(variant.parameters), strict=False))
    inputs = []
    for node in launch.segment.inputs:
        tensor, device = parameters.get(node), "cpu" if node.on_host else variant.program.graph.gpu or "cpu"
        if tensor is None or (tensor.dtype, tensor.shape, tensor.stride()) != (node.dtype, node.shape, node.strides):
            tensor = torch.empty_permuted(node.shape, order_of(node, False), dtype=node.dtype, device=device).zero_()
        inputs.append(tensor)
    for position in launch.copied:
        inputs[position] = inputs[position].contiguous()
    inputs += launch.scalars
    if launch.backward is not None:
        return report_on(name, launch.plan, lambda: _profile(launch, inputs))
    prepared = launch.frozen.prepared(inputs) if launch.frozen else None
    return report_on(name, launch.plan, lambda: launch.runner.profile(inputs, allocate, prepared))


def _profile(launch: Launch, inputs: list[torch.Tensor]) -> list[_native.Timing]:
    """Of the forward pass and the backward pass."""
    if (run := launch.runner.begin(inputs)) is None:
        raise _native.Error("the plan does not hold for the sizes that it was made for")
    run.timings, buffers, stages = [], dict(enumerate(inputs)), launch.plan.executable.stages
    for number, stage in enumerate(stages):
        buffers |= {buffer: run.blank(buffer, allocate).fill_(1) for buffer in stage.inputs if buffer not in buffers}
        buffers |= run_stage(run, number, [buffers[buffer] for buffer in stage.inputs], (), stage.outputs) or {}
        needed = {buffer for later in stages[number + 1 :] for buffer in later.inputs}
        buffers = {buffer: tensor for buffer, tensor in buffers.items() if buffer in needed}
    return run.timings or []


def explain(model: Dispatcher) -> Explanation:
    networks: dict[int, NetworkReport] = {}
    fallbacks: Counter[tuple[str, str]] = Counter()
    reasons: Counter[str] = Counter()
    for dispatcher in _dispatchers(model):
        reasons += dispatcher.reasons
        for variant in [variant for kind in list(dispatcher.direct.kinds.values()) for variant in kind.variants[::-1]]:
            fallbacks |= Counter((step.schema.name, str(step.fallback)) for step in variant.program.fallbacks)
            for launch in variant.program.launches:
                if id(launch.plan) not in networks:
                    networks[id(launch.plan)] = _report(dispatcher.name, variant, launch)
    listed = [Fallback(operator, reason, count) for (operator, reason), count in fallbacks.items()]
    return Explanation(model.name, list(networks.values()), listed, dict(reasons))

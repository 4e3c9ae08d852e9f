"""Gathers what sol.explain shows of a PyTorch model."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from sol import _native
from sol._core.explanation import CallTime, Explanation, Fallback, FixedSize
from sol._core.reports import NetworkReport, report_on
from sol._core.stages import stages_in
from sol.pytorch.base.modes import is_capturing
from sol.pytorch.base.pages import run_stage
from sol.pytorch.execute.launch import Launch
from sol.pytorch.graph.graph import Step
from sol.pytorch.graph.trace import order_of
from sol.pytorch.guards.arguments import Call
from sol.pytorch.verify.benchmark import Pair, median_of

from .causes import fixed_sizes
from .dispatcher import Dispatcher
from .kind import Kind
from .parts import suspended
from .specialization import Specialization
from .timing import time_call

_FEWEST_PAIRS = 2
_MOST_PAIRS = 9
_TIMED_SECONDS = 0.5
_MOST_TIMED_KINDS = 4


def _dispatchers(dispatcher: Dispatcher) -> Iterator[Dispatcher]:
    if dispatcher.replica is not None:
        yield from _dispatchers(dispatcher.replica._sol_dispatcher)
    for part in list(dispatcher.parts.callees.values()):
        yield from _dispatchers(part)
    yield dispatcher
    yield from dispatcher.graphs


def _layers_by_weight(model: Any) -> dict[int, str]:
    """By the ids of the parameters and buffers."""
    if not isinstance(model, torch.nn.Module):
        return {}
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {id(tensor): name.rpartition(".")[0] or name for name, tensor in tensors}


def _report(dispatcher: Dispatcher, specialization: Specialization, launch: Launch) -> NetworkReport:
    """Kernels are timed at the recorded sizes, on the model's own weights and on zeros for all else."""
    graph = specialization.compiled.graph
    parameters = dict(zip(reversed(graph.inputs), reversed(specialization.parameters), strict=False))
    name, layers = dispatcher.name, _layers_by_weight(dispatcher.model)
    weights = ((position, id(parameters.get(node))) for position, node in enumerate(launch.segment.inputs))
    owners = {position: layers[key] for position, key in weights if key in layers}
    inputs = []
    for node in launch.segment.inputs:
        tensor, device = parameters.get(node), "cpu" if node.on_host else graph.gpu or "cpu"
        if tensor is None or (tensor.dtype, tensor.shape, tensor.stride()) != (node.dtype, node.shape, node.strides):
            tensor = torch.empty_permuted(node.shape, order_of(node, False), dtype=node.dtype, device=device).zero_()
        inputs.append(tensor)
    for position in launch.copied:
        inputs[position] = inputs[position].contiguous()
    inputs += launch.scalars
    if launch.appending is not None:
        inputs = launch.appending.for_plan(inputs)[0]
    if launch.backward is not None:
        return report_on(name, launch.plan, lambda: _profile(launch, inputs), owners)
    prepacked = launch.frozen.prepacked(inputs, launch.allocator) if launch.frozen else None
    return report_on(
        name, launch.plan, lambda: launch.plan.executable.profile(inputs, launch.allocator, prepacked), owners
    )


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


def _time_of(dispatcher: Dispatcher, kind: Kind) -> CallTime | None:
    """It makes a call like the latest recorded one. If that cannot be repeated, it has only the user's own calls."""
    pairs, example = list[Pair](), next((each.example for each in kind.specializations), None)
    name = dispatcher.name
    if example is not None and not is_capturing():
        until = time.monotonic() + _TIMED_SECONDS
        while len(pairs) < _FEWEST_PAIRS or (len(pairs) < _MOST_PAIRS and time.monotonic() < until):
            with example.call() as call, suspended():
                pair = time_call(kind.specializations, call, dispatcher.run)[1] if call else None
                name = f"{dispatcher.name}{_sizes_of(call, kind.specializations[0])}" if call else name
            if pair is None:
                break
            pairs.append(pair)
    pairs = pairs or kind.verdict.pairs
    return CallTime(name, *median_of(pairs)) if pairs else None


def _sizes_of(call: Call, specialization: Specialization) -> str:
    first = f" on {list(call.tensors[0].shape)}" if call.tensors else ""
    return first + (", with its backward pass" if specialization.has_gradients else "")


def _listed(steps: list[list[Step]]) -> list[Fallback]:
    """`steps` has those of each specialization, and the count is the largest."""
    counts: Counter[tuple[str, str]] = Counter()
    lines: dict[tuple[str, str], str] = {}
    for each in steps:
        counts |= Counter((step.schema.name, str(step.fallback)) for step in each)
        lines = {(step.schema.name, str(step.fallback)): step.line for step in reversed(each)} | lines
    return [Fallback(*key, count, lines[key]) for key, count in counts.items()]


def explanation_of(model: Dispatcher) -> Explanation:
    model.on_first_use()
    networks: dict[int, NetworkReport] = {}
    reasons: Counter[str] = Counter()
    times: list[CallTime | None] = []
    fixed: dict[str, str] = {}
    steps: list[list[Step]] = []
    for dispatcher in _dispatchers(model):
        reasons += dispatcher.reasons
        kinds = list(dispatcher.tracer.kinds.values())
        if dispatcher.turns is not None and dispatcher.turns.verdict.pairs:
            times.append(CallTime(dispatcher.name, *median_of(dispatcher.turns.verdict.pairs)))
        busiest = sorted(kinds, key=lambda kind: -kind.verdict.calls)[:_MOST_TIMED_KINDS]
        times += [_time_of(dispatcher, kind) for kind in busiest if dispatcher not in model.graphs]
        for specialization in [each for kind in kinds for each in kind.specializations[::-1]]:
            steps.append(specialization.compiled.fallbacks)
            fixed |= fixed_sizes(specialization)
            for launch in specialization.compiled.launches:
                if id(launch.plan) not in networks:
                    networks[id(launch.plan)] = _report(dispatcher, specialization, launch)
    return Explanation(
        model.name,
        list(networks.values()),
        _listed([[step for step in each if not step.schema.is_library_call] for each in steps]),
        dict(reasons),
        times=list(filter(None, times)),
        fixed_sizes=[FixedSize(*pair) for pair in fixed.items()],
        library_calls=_listed([[step for step in each if step.schema.is_library_call] for each in steps]),
        quantization=[*model.options.quantization.reports.values()],
    )

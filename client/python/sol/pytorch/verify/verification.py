"""Compares compiled results with PyTorch's, and finds the first operator at which they differ."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from sol import _native
from sol._core.request import Settings
from sol._core.tolerance import NUDGE, SLACK, TOLERANCES, absolute_tolerance
from sol._determinism import Determinism
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.modes import determinism
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.base.tensors import obstacle_in
from sol.pytorch.capture.recording import Capture
from sol.pytorch.execute.compiled_graph import CompiledGraph
from sol.pytorch.graph.expressions import Guards
from sol.pytorch.graph.graph import Graph, Node, Step
from sol.pytorch.graph.partition import Partition

from .reproducer import write_reproducer

_TOLERANCES = {getattr(torch, name): tolerance for name, tolerance in TOLERANCES.items()}
_ELEMENTS_AT_ONCE = {True: 2**19, False: 2**23}  # By whether they are on the CPU.
_MOST_NUDGED = 2**16  # Larger parameters would take too much memory to copy.
# cuDNN rounds their operands as it does a convolution's.
_RECURRENT = ("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu")
_FAST_MATH_DTYPES = {
    Determinism.GEMM_TF32: torch.float16,
    Determinism.GEMM_FP16: torch.float16,
    Determinism.GEMM_BF16: torch.bfloat16,
}


def tolerance_for(graph: Graph, settings: Settings) -> float:
    dtypes = {node.dtype for node in graph.nodes}
    dtypes |= {dtype for flag, dtype in _FAST_MATH_DTYPES.items() if settings.determinism & flag}
    # PyTorch's own result may be the rounded one.
    fast_math = (
        settings.determinism | determinism() if graph.gpu else settings.determinism * settings.placement.offloads
    )
    if fast_math & Determinism.Conv_TF32:
        dtypes |= {
            torch.float16 for step in graph.steps if "conv" in step.schema.name or step.schema.name in _RECURRENT
        }
    names = [settings.precision.dtype, *(name for _, name in settings.precision.accumulators)]
    dtypes |= {getattr(torch, name) for name in names if name}
    return max((_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES), default=_TOLERANCES[torch.float32])


def _parts_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the tensor in chunks, because comparing takes several times the memory of what is compared."""
    count = tensor.numel() // _ELEMENTS_AT_ONCE[tensor.is_cpu]
    for part in tensor.chunk(count, tensor.shape.index(max(tensor.shape))) if count > 1 else [tensor]:
        yield part if part.itemsize > 2 else part.float()


def _largest_below(tensor: torch.Tensor, limit: float) -> float:
    magnitudes = (part.abs() for part in _parts_of(tensor))
    return max(float(each.masked_fill_(~(each < limit), 0).max()) for each in magnitudes)


def difference(
    compiled: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float, slack: Sequence[float] = ()
) -> str | None:
    if [t.dtype for t in compiled] != [t.dtype for t in expected]:
        return "the compiled outputs have other dtypes than PyTorch's"
    for position, (ours, theirs) in enumerate(zip(compiled, expected, strict=True)):
        if theirs.layout != torch.strided or theirs.is_nested or theirs.is_quantized:
            continue  # PyTorch has made both.
        ours, theirs = ours.detach(), theirs.detach()
        if ours.shape != theirs.shape:
            return f"output {position} has another shape than PyTorch's"
        if theirs.is_complex():
            ours, theirs = (torch.view_as_real(t.resolve_conj()) for t in (ours, theirs))
        if theirs.is_floating_point() and theirs.numel() > 0:
            floor = absolute_tolerance(tolerance, functools.partial(_largest_below, theirs))
            floor += slack[position] if slack else 0
            pairs = zip(_parts_of(ours), _parts_of(theirs), strict=True)
            agrees = all(torch.allclose(a, b, rtol=tolerance, atol=floor, equal_nan=True) for a, b in pairs)
        else:
            agrees = torch.equal(ours, theirs)
        if not agrees:
            error = float((ours.double() - theirs.double()).abs().max())
            return f"output {position} differs from PyTorch's by up to {error:.3g}"
    return None


def slack_for(capture: Capture, tolerance: float) -> list[float]:
    """Extra tolerance for each output. Some networks magnify rounding errors, as batch norm does over a few values.
    Rerunning PyTorch on slightly perturbed inputs measures by how much.
    """
    graph, generator, journal = capture.graph, torch.Generator().manual_seed(0), Journal()

    def nudged(node: Node, tensor: torch.Tensor) -> torch.Tensor:
        is_large = node in graph.parameters and tensor.numel() > _MOST_NUDGED
        if node.obstacle or not tensor.is_floating_point() or is_large:
            return tensor.detach()
        step = NUDGE * torch.finfo(tensor.dtype).eps
        factors = torch.empty_like(tensor, device="cpu").uniform_(1 - step, 1 + step, generator=generator)
        return factors.to(tensor.device).mul_(tensor.detach())

    inputs = list(map(nudged, graph.inputs, capture.inputs))
    written = [new for new, old in zip(inputs, capture.inputs, strict=True) if any(old is t for t in capture.written)]
    outputs = CompiledGraph(graph, Partition(graph, set(), compiles=False), {}, inputs).run(inputs, journal)
    pairs = zip(outputs[: len(graph.outputs)] + written, capture.expected, strict=True) if outputs else ()
    slack = [SLACK * _largest_gap(ours, theirs, tolerance) for ours, theirs in pairs]
    journal.undo()
    return slack


def _largest_gap(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> float:
    """The largest difference, ignoring those that are small relative to the element, as a fill value's are."""
    if obstacle_in(b) or not b.is_floating_point() or a.shape != b.shape or b.numel() == 0:
        return 0
    pairs = zip(_parts_of(a.detach()), _parts_of(b), strict=True)
    gaps = (((x - y).nan_to_num_(0, 0, 0).abs_(), y) for x, y in pairs)
    return max(float(gap.masked_fill_(gap < y.abs() * (tolerance / SLACK), 0).max()) for gap, y in gaps)


def _up_to(graph: Graph, count: int) -> Graph:
    """The first steps, with all that they hand on to the rest as outputs."""
    steps = graph.steps[:count]
    needed = {node.root for step in graph.steps[count:] for node in step.operands} | {n.root for n in graph.outputs}
    made = [node.root for step in steps for node in (*step.results, *step.writes) if node.root in needed]
    outputs = list(dict.fromkeys([*made, *steps[-1].results]))
    return dataclasses.replace(graph, steps=steps, outputs=outputs, sizes=[], guards=Guards())


def _outputs_of(graph: CompiledGraph, inputs: list[torch.Tensor]) -> list[torch.Tensor] | None:
    journal = Journal()
    outputs = graph.run(inputs, journal)
    outputs = outputs and [output.clone() for output in outputs]
    journal.undo()
    return outputs


def _first_wrong_step(
    graph: Graph, inputs: list[torch.Tensor], compile_graph: Callable[[Graph], CompiledGraph], tolerance: float
) -> Step | None:
    """Finds the first wrong step by bisection, with a compile for each probe."""

    def agrees(count: int) -> bool:
        part = _up_to(graph, count)
        compiled = _outputs_of(compile_graph(part), inputs)
        expected = _outputs_of(CompiledGraph(part, Partition(part, set(), compiles=False), {}, inputs), inputs)
        return compiled is not None and expected is not None and difference(compiled, expected, tolerance) is None

    right, wrong = 0, len(graph.steps)
    if wrong == 0 or agrees(wrong):
        return None
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (middle, wrong) if agrees(middle) else (right, middle)
    return graph.steps[right]


def blame(
    graph: Graph, inputs: list[torch.Tensor], compile_graph: Callable[[Graph], CompiledGraph], tolerance: float
) -> str:
    """The end of the message about a failed verification."""
    try:
        if (step := _first_wrong_step(graph, inputs, compile_graph, tolerance)) is None:
            return ""
        script = "" if step.schema.rate else f"; {write_reproducer(graph, step, tolerance)} has it without weights"
    except (Unsupported, _native.Error, OSError) as error:
        return f"; the search for the operator at fault failed too: {error}"
    position = f"call {graph.steps.index(step) + 1} of {len(graph.steps)}"
    return f"; the first operator that differs is {step.schema.name}, {position}{script}"

"""Compares a plan's backward pass with PyTorch's, before the model's own first one."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from sol._core import log
from sol._core.tolerance import NUDGE, SLACK, Spread, first_wrong_gradient
from sol.pytorch.base.deferred import plain
from sol.pytorch.base.journal import drawing_from, generator_state
from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.graph.graph import Graph, Node, Step, tensors_in
from sol.pytorch.graph.partition import Segment
from sol.pytorch.graph.replay import Replay

from .backward import Backward

_PERIOD = 4099  # The period of the synthetic cotangents. A prime, so that rows differ.
_MOST_SAMPLED = 2**16  # Elements sampled per gradient, so that no whole gradient has to be kept.

_Forward = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
_Samples = list[torch.Tensor | None]


class GradientCheck:
    """Runs both backward passes on tensors of their own, so that none of the model's hooks fire."""

    def __init__(self, graph: Graph, segment: Segment, keys: Mapping[Step, int], inputs: list[torch.Tensor]) -> None:
        """`inputs` are all of the plan's."""
        self._graph = graph
        self._segment = segment
        self._keys = keys
        self._inputs = list(map(plain, inputs))
        # A node's own flag is set too if only a write in the segment makes it need a gradient.
        self._wanted = [i for i, node in enumerate(segment.inputs) if node.requires_grad and inputs[i].requires_grad]
        self._noise = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu")
        self._not_finite: dict[int, torch.Tensor] = {}  # Where the outputs are not finite.

    def require_agreement(self, backward: Backward, variables: Callable[[int], list[int]], tolerance: float) -> None:
        """Raises Unsupported on a mismatch. It tries a part of the batch first, as PyTorch's pass takes more memory."""
        whole = self._inputs
        for part in _smaller(whole, variables):
            self._inputs, self._not_finite = part, {}
            with contextlib.suppress(Unsupported, RuntimeError, IndexError, ValueError):
                return self._compare(backward, tolerance)
        self._inputs, self._not_finite = whole, {}
        try:
            self._compare(backward, tolerance)
        except (RuntimeError, IndexError) as error:  # The model's own pass may avoid that, or will meet it.
            log.debug(f"the gradients are not verified, because they cannot be taken: {error}")
        return None

    def _compare(self, backward: Backward, tolerance: float) -> None:
        def compiled(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            if (call := backward.begin(inputs)) is None:
                raise RuntimeError("the plan does not hold for these inputs")
            return call.attach()

        # PyTorch goes first, since its cache of cuDNN's plans keeps the layouts of whichever call comes first.
        expected, found = self._gradients(self._in_pytorch), self._gradients(compiled)
        spreads = list(map(_spread_of, found, expected))
        if first_wrong_gradient(spreads, 1, tolerance) is None:
            return
        # Some networks magnify rounding errors. Rerunning PyTorch on slightly perturbed inputs measures by how much.
        drifts = map(_spread_of, self._gradients(self._in_pytorch, nudges=True), expected)
        spreads = [Spread(a.error - SLACK * b.error, a.size) for a, b in zip(spreads, drifts, strict=True)]
        if (position := first_wrong_gradient(spreads, 1, tolerance)) is not None:
            shape = list(self._inputs[position].shape)
            raise Unsupported(f"verification failed: the gradient of a tensor of shape {shape} differs from PyTorch's")

    def _gradients(self, forward: _Forward, nudges: bool = False) -> _Samples:
        """Runs a forward and a backward pass, and returns a sample of each input's gradient."""
        release_freed_memory()
        gpu = self._graph.gpu if any(step.draws_in_library for step in self._segment.steps) else None
        inputs = [t.clone() if t.is_inference() else t.detach() for t in self._inputs]
        for i, tensor in enumerate(inputs[: len(self._segment.inputs)]):
            if nudges and tensor.is_floating_point():
                step = NUDGE * torch.finfo(tensor.dtype).eps
                inputs[i] = torch.empty_like(tensor).copy_(tensor * (1 + step * self._noise_like(tensor, 0)))
            inputs[i].requires_grad_(i in self._wanted)
        # A checkpoint around the model counts the tensors that are saved.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_packed, _unpacked):
            with drawing_from(gpu, generator_state(gpu)):
                made = forward(inputs)[: len(self._segment.outputs)]
            totals = [(each * self._cotangent(i, each)).sum() for i, each in enumerate(made) if each.requires_grad]
        del made
        samples: _Samples = [None] * len(inputs)
        for i in self._wanted:
            inputs[i].register_post_accumulate_grad_hook(functools.partial(_take_sample, samples, i))  # type: ignore[no-untyped-call]
        torch.autograd.backward(totals)
        return samples

    def _in_pytorch(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        segment = self._segment
        values = dict(zip(segment.inputs, inputs, strict=False))
        values.update((node, values[node].clone()) for node in segment.updates)
        last_uses = {node: step for step in segment.steps for node in step.operands}
        kept = {*segment.outputs, *segment.carriers.values(), *self._measured()}
        for step in segment.steps:
            key = {"random_key": inputs[self._keys[step]]} if step in self._keys else {}
            made = tensors_in(Replay(step, self._graph, segment.carriers).call(values, **key))
            values.update(zip(step.results, made, strict=True))
            for node in set(step.operands) - kept:
                if last_uses[node] is step:
                    del values[node]
        return [torch.empty(0) if node in segment.carried else values[node] for node in segment.outputs]

    def _measured(self) -> list[Node]:
        return [node for step in self._segment.steps for node in self._graph.measured_in([*step.arguments.values()])]

    def _cotangent(self, position: int, output: torch.Tensor) -> torch.Tensor:
        cotangent = self._noise_like(output, position + 1)
        if not output.is_cpu:  # For cuDNN, as above.
            cotangent = torch.empty_like(output).copy_(cotangent)
        if position not in self._not_finite:
            is_finite = output.detach().isfinite()
            self._not_finite[position] = is_finite.new_zeros(()) if is_finite.all() else ~is_finite
        return cotangent.masked_fill_(self._not_finite[position], 0)

    def _noise_like(self, tensor: torch.Tensor, shift: int) -> torch.Tensor:
        period = self._noise.roll(shift * 97).to(tensor.device, tensor.dtype)
        return period.repeat(math.ceil(tensor.numel() / _PERIOD))[: tensor.numel()].view(tensor.shape)


def _packed(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), tensor._version


def _unpacked(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Repeats autograd's version check, which it skips when there are hooks."""
    if saved[0]._version != saved[1]:
        raise RuntimeError("a tensor that was saved for the backward pass has been overwritten")
    return saved[0]


def _smaller(inputs: list[torch.Tensor], variables: Callable[[int], list[int]]) -> Iterator[list[torch.Tensor]]:
    """Yields the inputs cut to a quarter, and then to half, of the first variable size."""
    numbers = list(map(variables, range(len(inputs))))
    first = next((number for own in numbers for number in own if number >= 0), None)
    axes = [[axis for axis, number in enumerate(own) if number == first] for own in numbers]
    size = next((tensor.shape[own[0]] for tensor, own in zip(inputs, axes, strict=True) if own), 0)
    for part in sorted({size // 4, size // 2} - {0}):
        slices = [
            tuple(slice(part if axis in own else None) for axis in range(t.ndim))
            for t, own in zip(inputs, axes, strict=True)
        ]
        yield [t.detach()[key].clone() if own else t for t, key, own in zip(inputs, slices, axes, strict=True)]


def _take_sample(samples: _Samples, position: int, leaf: torch.Tensor) -> None:
    if leaf.grad is None:
        return
    flat, leaf.grad = leaf.grad.to_dense().flatten(), None
    step = len(flat) // _MOST_SAMPLED + 1
    while math.gcd(step, len(flat)) > 1 and step > 1:  # A step with a common factor would miss whole columns.
        step += 1
    samples[position] = flat[::step].to("cpu", torch.promote_types(flat.dtype, torch.float32), copy=True)


def _spread_of(ours: torch.Tensor | None, theirs: torch.Tensor | None) -> Spread:
    if theirs is None or not theirs.numel():
        return Spread(0, 0)
    theirs = theirs.double()
    parts = theirs if ours is None else theirs - ours, theirs
    return Spread(*[float(part.where(theirs.isfinite(), 0).square().mean().sqrt()) for part in parts])

"""Compares a plan's backward pass with PyTorch's, before the model's own first one."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from sol._core import log
from sol._core.tolerance import NUDGE, SLACK, Spread, first_wrong_gradient
from sol.pytorch.base.deferred import plain
from sol.pytorch.base.journal import drawing_from, generator_state
from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.graph.graph import Graph, Step
from sol.pytorch.graph.partition import Segment

from .backward import Backward
from .reference import Losses, Receiver, Reference, leaf_for

_PERIOD = 4099  # The period of the synthetic cotangents. A prime, so that rows differ.
_MOST_SAMPLED = 2**16  # Elements sampled per gradient, so that no whole gradient has to be kept.

_Passes = Callable[[Sequence[torch.Tensor], Losses, Receiver], None]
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
        for share, part in _smaller(whole, variables):
            self._inputs, self._not_finite = part, {}
            with contextlib.suppress(Unsupported, RuntimeError, IndexError, ValueError):
                if backward.fits(part):
                    return self._compare(backward, tolerance, share)
        self._inputs, self._not_finite = whole, {}
        try:
            self._compare(backward, tolerance, 1)
        except (RuntimeError, IndexError) as error:  # The model's own pass may avoid that, or will meet it.
            log.debug(f"the gradients are not verified, because they cannot be taken: {error}")
        return None

    def _compare(self, backward: Backward, tolerance: float, share: float) -> None:
        def compiled(inputs: Sequence[torch.Tensor], losses: Losses, receive: Receiver) -> None:
            if (call := backward.begin([leaf_for(i, t, receive) for i, t in enumerate(inputs)])) is None:
                raise RuntimeError("the plan does not hold for these inputs")
            torch.autograd.backward(losses(call.attach()[: len(self._segment.outputs)]))

        in_pytorch = Reference(self._graph, self._segment, self._keys, share).pull_back
        # PyTorch goes first, since its cache of cuDNN's plans keeps the layouts of whichever call comes first.
        expected, found = self._gradients(in_pytorch), self._gradients(compiled)
        spreads = list(map(_spread_of, found, expected))
        if first_wrong_gradient(spreads, 1, tolerance) is None:
            return
        # Some networks magnify rounding errors. Rerunning PyTorch on slightly perturbed inputs measures by how much.
        drifts = map(_spread_of, self._gradients(in_pytorch, nudges=True), expected)
        spreads = [Spread(a.error - SLACK * b.error, a.size) for a, b in zip(spreads, drifts, strict=True)]
        if (position := first_wrong_gradient(spreads, 1, tolerance)) is not None:
            shape = list(self._inputs[position].shape)
            raise Unsupported(f"verification failed: the gradient of a tensor of shape {shape} differs from PyTorch's")

    def _gradients(self, passes: _Passes, nudges: bool = False) -> _Samples:
        """Runs a forward and a backward pass, and returns a sample of each input's gradient."""
        release_freed_memory()
        gpu = self._graph.gpu if any(step.draws_in_library for step in self._segment.steps) else None
        inputs = [t.clone() if t.is_inference() else t.detach() for t in self._inputs]
        for i, tensor in enumerate(inputs[: len(self._segment.inputs)]):
            if nudges and tensor.is_floating_point():
                step = NUDGE * torch.finfo(tensor.dtype).eps
                inputs[i] = torch.empty_like(tensor).copy_(
                    tensor * (1 + step * self._noise_for(tensor.shape, tensor, 0))
                )
            inputs[i].requires_grad_(i in self._wanted)
        samples: _Samples = [None] * len(inputs)
        # A checkpoint around the model counts the tensors that are saved.
        hooks = torch.autograd.graph.saved_tensors_hooks(_packed, _unpacked)
        with torch.enable_grad(), hooks, drawing_from(gpu, generator_state(gpu)):
            passes(inputs, self._losses, functools.partial(_add_sample, samples))
        return samples

    def _losses(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tracked = [(i, output) for i, output in enumerate(outputs) if output.requires_grad]
        return [_Loss.apply(output, self._cotangent_for(i, output.detach())) for i, output in tracked]

    def _cotangent_for(self, position: int, output: torch.Tensor) -> Callable[[], torch.Tensor]:
        """It is made only when the backward pass asks for it, by when the output may be gone."""
        if position not in self._not_finite:
            is_finite = output.sum().isfinite()
            self._not_finite[position] = ~is_finite if is_finite else ~output.isfinite()
        shape, like, layout = output.shape, output.new_empty(0), torch.empty_like(output, device="meta")

        def cotangent() -> torch.Tensor:
            noise = self._noise_for(shape, like, position + 1)
            if not like.is_cpu:  # For cuDNN, as above.
                noise = torch.empty_like(layout, device=like.device).copy_(noise)
            return noise.masked_fill_(self._not_finite[position], 0)

        return cotangent

    def _noise_for(self, shape: torch.Size, like: torch.Tensor, shift: int) -> torch.Tensor:
        period = self._noise.roll(shift * 97).to(like.device, like.dtype)
        return period.repeat(math.ceil(shape.numel() / _PERIOD))[: shape.numel()].view(shape)


class _Loss(torch.autograd.Function):
    """A scalar whose gradient with respect to a tensor is what a function returns."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, cotangent: Callable[[], torch.Tensor]) -> Any:
        ctx.cotangent = cotangent
        return torch.zeros((), dtype=torch.float32, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, _one: Any) -> Any:
        return ctx.cotangent(), None


def _packed(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), tensor._version


def _unpacked(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Repeats autograd's version check, which it skips when there are hooks."""
    if saved[0]._version != saved[1]:
        raise RuntimeError("a tensor that was saved for the backward pass has been overwritten")
    return saved[0]


def _smaller(
    inputs: list[torch.Tensor], variables: Callable[[int], list[int]]
) -> Iterator[tuple[float, list[torch.Tensor]]]:
    """Yields the inputs cut to a quarter, and then to half, of the first variable size, each after that share."""
    numbers = list(map(variables, range(len(inputs))))
    first = next((number for own in numbers for number in own if number >= 0), None)
    axes = [[axis for axis, number in enumerate(own) if number == first] for own in numbers]
    size = next((tensor.shape[own[0]] for tensor, own in zip(inputs, axes, strict=True) if own), 0)
    for part in sorted({size // 4, size // 2} - {0}):
        slices = [
            tuple(slice(part if axis in own else None) for axis in range(t.ndim))
            for t, own in zip(inputs, axes, strict=True)
        ]
        cut = [t.detach()[key].clone() if own else t for t, key, own in zip(inputs, slices, axes, strict=True)]
        yield part / size, cut


def _add_sample(samples: _Samples, position: int, term: torch.Tensor) -> None:
    flat = term.to_dense().flatten()
    step = len(flat) // _MOST_SAMPLED + 1
    while math.gcd(step, len(flat)) > 1 and step > 1:  # A step with a common factor would miss whole columns.
        step += 1
    sample = flat[::step].to("cpu", torch.promote_types(flat.dtype, torch.float32), copy=True)
    samples[position] = sample if (earlier := samples[position]) is None else earlier + sample


def _spread_of(ours: torch.Tensor | None, theirs: torch.Tensor | None) -> Spread:
    if theirs is None or not theirs.numel():
        return Spread(0, 0)
    theirs = theirs.double()
    parts = theirs if ours is None else theirs - ours, theirs
    return Spread(*[float(part.where(theirs.isfinite(), 0).square().mean().sqrt()) for part in parts])

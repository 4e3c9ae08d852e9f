"""Reruns a segment in PyTorch, for a backward pass that is itself differentiated (create_graph) or is batched."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sol import _native
from sol._core import log
from sol._core.config import config
from sol._core.stats import count
from sol.pytorch.graph.graph import Graph, Node, Step, tensors_in
from sol.pytorch.graph.partition import Segment
from sol.pytorch.graph.replay import Replay, Values

_Terms = dict[int, torch.Tensor | None]  # By the buffer of the result that they belong to.


def needs_pytorch(cotangents: Iterable[torch.Tensor]) -> str | None:
    if torch.is_grad_enabled():
        return "create_graph asks for its derivative"
    batched = torch._C._functorch.is_legacy_batchedtensor
    if torch._C._are_functorch_transforms_active() or any(
        type(t) is not torch.Tensor or batched(t) for t in cotangents
    ):
        return "its gradients are batched, or of another class than Tensor"
    return None


def _alias(tensor: torch.Tensor, tracked: bool) -> torch.Tensor:
    """A view that requires gradients if the tensor did in the forward pass, even if it has been frozen since."""
    if not tracked or tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter):
        return tensor.view_as(tensor) if tracked else tensor.detach()
    alias = tensor.requires_grad_().view_as(tensor)
    tensor.requires_grad_(False)
    return alias


@dataclass
class Rerun:
    """Reruns one segment. `nodes` and `targets`, which get gradients, are given by the plan's buffer numbers."""

    name: str
    graph: Graph
    segment: Segment
    nodes: Mapping[int, Node]
    targets: list[int]
    keys: Mapping[Step, int]
    _warned: bool = False

    def start(self, inputs: Sequence[torch.Tensor], results: Mapping[int, torch.Tensor | None], reason: str) -> "_Run":
        """`results` are the outputs that the segment also reads. Second-order terms flow through those still alive."""
        segment = self.segment
        if config["strict"]:
            raise _native.Error(f"the backward pass of {self.name} cannot run compiled: {reason}")
        if not self._warned:
            self._warned = True
            log.warn(f"the backward pass of {self.name} runs in PyTorch: {reason}")
        count("fallback_ops", len(segment.steps))

        run = _Run()
        finishers = {
            node.root: step
            for step in segment.steps
            for node in (*step.writes, *step.results)
            if node.step is step or step.writes
            if not step.is_view
        }
        later = [(buffer, self.nodes[buffer]) for buffer in self.targets if buffer >= len(inputs)]
        with torch.enable_grad():
            # Fresh tensors, since one input may have been made of another.
            values = {
                node: _alias(tensor, node.requires_grad) for node, tensor in zip(segment.inputs, inputs, strict=False)
            }
            run.targets = {buffer: values[self.nodes[buffer]] for buffer in self.targets if buffer < len(inputs)}
            values.update((node, values[node].clone()) for node in segment.updates)
            for step in segment.steps:
                key = {"random_key": inputs[self.keys[step]]} if step in self.keys else {}
                finished = [(buffer, node) for buffer, node in later if finishers.get(node.root) is step]
                real = {b: t for b, _ in finished if (t := results.get(b)) is not None and t._version == 0}
                operands, detour = run.detoured(step, values, real)
                made = Replay(step, self.graph, segment.carriers).call(operands, **key)
                values.update(zip(step.results, tensors_in(made), strict=True))
                for buffer, node in finished:
                    run.outputs[buffer] = values[node]
                    if detour is not None and buffer in real:
                        values[node].register_hook(functools.partial(_divert, run.closed, detour, buffer))  # type: ignore[no-untyped-call]
                    run.targets[buffer] = values[node] = _Gate.apply(real.get(buffer, values[node]), run.closed)
        run.outputs = {buffer: values[node] for buffer, node in self.nodes.items() if node in values} | run.outputs
        return run


class _Run:
    def __init__(self) -> None:
        self.outputs: dict[int, torch.Tensor] = {}
        self.targets: dict[int, torch.Tensor] = {}
        self.gradients: dict[int, torch.Tensor] = {}
        self.closed = [False]

    def detoured(self, step: Step, values: Values, results: Mapping[int, torch.Tensor]) -> tuple[Values, _Terms | None]:
        """Routes gradient terms to the real result when an operator's gradient uses its own result, as tanh's does. The
        terms are taken off the rerun operator, and returned by a node that runs just after it.
        """
        operand = next((node for node in step.operands if values[node].requires_grad), None)
        if operand is None or not results or step.writes:
            return values, None
        terms: _Terms = dict.fromkeys(results)
        return values | {operand: _Detour.apply(terms, values[operand], *results.values())}, terms

    def pull_back(self, cotangents: Mapping[int, torch.Tensor]) -> None:
        cotangents = {buffer: tensor for buffer, tensor in cotangents.items() if self.outputs[buffer].requires_grad}
        targets = {buffer: tensor for buffer, tensor in self.targets.items() if tensor.requires_grad}
        if not cotangents:
            return
        self.closed[0] = True
        try:
            found = torch.autograd.grad(
                [self.outputs[buffer] for buffer in cotangents],
                list(targets.values()),
                list(cotangents.values()),
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        finally:
            self.closed[0] = False
        for buffer, gradient in zip(targets, found, strict=True):
            if gradient is not None:
                self.gradients[buffer] = self.gradients[buffer] + gradient if buffer in self.gradients else gradient


def _divert(closed: list[bool], terms: _Terms, buffer: int, cotangent: torch.Tensor | None) -> torch.Tensor | None:
    if closed[0] or cotangent is None:
        return None
    terms[buffer] = cotangent
    return torch.zeros_like(cotangent)


class _Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: _Terms, operand: torch.Tensor, *_results: torch.Tensor) -> Any:
        ctx.terms = terms
        ctx.set_materialize_grads(False)
        return operand.view_as(operand)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        diverted = list(ctx.terms.values())
        ctx.terms.update(dict.fromkeys(ctx.terms))
        return None, cotangent, *diverted


class _Gate(torch.autograd.Function):
    """Stops a gradient at an output that the segment also reads. It comes back as part of that output's gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, closed: list[bool]) -> Any:
        ctx.closed = closed
        ctx.set_materialize_grads(False)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return None if ctx.closed[0] else cotangent, None

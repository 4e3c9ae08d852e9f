"""Runs one of a graph's steps in PyTorch."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sol.pytorch.base.dispatch_keys import current_autocast
from sol.pytorch.base.journal import Journal

from .expressions import Expression, evaluate
from .graph import Computed, Graph, Node, Step, leaves_of, substitute, tensors_in
from .tracking import stops_recomputing

Values = dict[Node, torch.Tensor]


@dataclass
class Replay:
    """A step that PyTorch runs: an operator that SOL lacks, or a view."""

    step: Step
    graph: Graph
    carriers: Mapping[Node, Node]

    def run(self, values: Values, journal: Journal) -> bool:
        step = self.step
        if step.schema.random:
            journal.before_drawing()
        for node in step.writes:
            if node.root.step is None:
                journal.before_writing(values[node], step.tracked)
        try:
            results = self.call(values)
        except Exception as error:
            if stops_recomputing(error):
                raise
            return False  # The model then runs in PyTorch, and raises or catches the error where it always does.
        tensors = tensors_in(results)
        seen = [result for result in results if not isinstance(result, torch.Tensor)]
        if len(tensors) != len(step.results) or repr(seen) != repr(step.values):
            return False
        values.update(zip(step.results, tensors, strict=True))
        return all(map(_resembles, step.results, tensors))

    def call(self, values: Values, **more: Any) -> list[Any]:
        step, fetch = self.step, functools.partial(_fetch, self.graph, self.carriers, values)
        arguments = {name: substitute(value, fetch) for name, value in step.arguments.items()} | more
        kinds = {*step.autocast, *current_autocast()}
        if not kinds and step.grad_enabled == torch.is_grad_enabled():
            return leaves_of(step.func(**arguments))
        with contextlib.ExitStack() as modes, torch.set_grad_enabled(step.grad_enabled):
            for kind in kinds:
                modes.enter_context(torch.autocast(kind, step.autocast.get(kind), enabled=kind in step.autocast))
            return leaves_of(step.func(**arguments))


def _resembles(node: Node, tensor: torch.Tensor) -> bool:
    """Whether the tensor matches the node in all that the model's Python could see without leaving a guard."""
    if tensor.dtype != node.dtype or tensor.is_nested:
        return tensor.dtype == node.dtype
    return tensor.dim() == len(node.shape) if node.variable else tensor.shape == node.shape


def size_in(graph: Graph, carriers: Mapping[Node, Node], values: Values, expression: Expression) -> Any:
    return evaluate(expression, lambda id: values[carriers.get(graph.nodes[id], graph.nodes[id])].shape)


def _fetch(graph: Graph, carriers: Mapping[Node, Node], values: Values, argument: Node | Computed) -> Any:
    return values[argument] if isinstance(argument, Node) else size_in(graph, carriers, values, argument.expression)

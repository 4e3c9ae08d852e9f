"""Finds the tensors of a KV cache: those in an argument's object that a call replaces by themselves and more rows."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from sol.pytorch.base.tensors import fills

from .graph import Graph, Node, Step

_FEWEST_CODED_FEATURES = 16  # With fewer, the scales would take as much as the codes save.
_NO_END = 2**63 - 1


class Cache(NamedTuple):
    before: Node
    step: Step  # The concatenation.
    is_coded: bool
    window: int | None  # How many of the last rows the object keeps, if not all.

    @property
    def after(self) -> Node:
        return self.step.results[0]

    @property
    def added(self) -> int:
        return self.after.shape[-2] - self.before.shape[-2]


def with_caches(
    graph: Graph, labels: Mapping[Node, Sequence[Hashable | None]], codes: bool
) -> tuple[Graph, list[list[Cache]]]:
    """The caches, in groups of one shape, and the graph without the views that cut their windows.

    `labels` tell the variable sizes. With `codes`, the caches have 8 bits.
    """
    is_one_plan = not any(step.tracked or step.fallback for step in graph.steps)
    attends = any("attention" in step.schema.name or "softmax" in step.schema.name for step in graph.steps)
    if not (graph.held and is_one_plan and attends) or graph.reads_layout:
        return graph, []
    operands = (node for step in graph.steps for node in step.operands)
    measured = graph.measured_in([*graph.sizes, *graph.guards, *([*step.arguments.values()] for step in graph.steps)])
    uses, is_measured = Counter([*graph.outputs, *operands]), set(measured)
    stored = {node.root for node in graph.stored} - {node.root for step in graph.steps for node in step.writes}
    groups: dict[Hashable, list[Cache]] = {}
    cuts: set[Node] = set()
    for step in filter(_appends_rows, graph.steps):
        before, after = step.operands[0], step.results[0]
        if (
            before not in graph.held
            or uses[before] > 1
            or after not in stored
            or labels.get(before, [None] * 2)[-2] is None
        ):
            continue
        shown, *others = (node for node in graph.outputs if node.root is after)
        views = _views_down_to(shown)
        if others or any(uses[node] > 1 or node in is_measured for node in views) or (window := _window_of(views)) == 0:
            continue
        cuts.update(views)
        is_coded = codes and after.dtype != torch.float64 and after.shape[-1] >= _FEWEST_CODED_FEATURES
        key = tuple(labels[before]), after.shape, after.dtype, window
        groups.setdefault(key, []).append(Cache(before, step, is_coded, window))
    if cuts:
        steps = [step for step in graph.steps if cuts.isdisjoint(step.results)]
        outputs = [node.root if node in cuts else node for node in graph.outputs]
        graph = dataclasses.replace(graph, steps=steps, outputs=outputs)
    return graph, list(groups.values())


def _appends_rows(step: Step) -> bool:
    if step.schema.name != "aten::cat" or len(step.operands) != 2:
        return False
    after, rank = step.results[0], len(step.results[0].shape)
    are_alike = all(node.dtype == after.dtype and len(node.shape) == rank and all(node.shape) for node in step.operands)
    is_along_rows = rank > 2 and step.arguments.get("dim") in (-2, rank - 2)
    return (
        are_alike and is_along_rows and after.dtype.is_floating_point and fills(after.shape, after.strides, range(rank))
    )


def _views_down_to(node: Node) -> list[Node]:
    """All between it and its root, and itself."""
    return [] if node.source is None else [node, *_views_down_to(node.source)]


def _window_of(views: list[Node]) -> int | None:
    """How many of the last rows the views keep. None if they keep all, and 0 if they do anything else."""
    window = None
    for node in views:
        name, given = (node.step.schema.name, node.step.arguments) if node.step else ("", {})
        start, rank = given.get("start") or 0, len(node.shape)
        is_to_the_end = name == "aten::slice" and given.get("end") in (None, _NO_END) and given.get("step", 1) == 1
        if name == "aten::alias" or (is_to_the_end and start == 0):
            continue
        if not (is_to_the_end and type(start) is int and start < 0 and given.get("dim") in (-2, rank - 2)):
            return 0
        window = min(-start, window or -start)
    return window

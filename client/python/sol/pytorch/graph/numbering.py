"""Value numbering: tensors of one graph get the same number if the same operators make them from the same inputs."""

from collections import Counter
from typing import Any

from .graph import Computed, Graph, Node, Step, substitute


class ValueNumbers:
    """It follows a graph that is still being recorded."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._numbers: dict[Node, int] = {}  # A node that has none stands for itself.
        self._known: dict[object, int] = {}
        self._writes: Counter[Node] = Counter()  # By the owners of memory.
        self._seen: set[Step] = set()

    def of(self, node: Node) -> object:
        """Stands for the values that the tensor has now."""
        for step in [step for step in self._graph.steps if step not in self._seen]:
            self._add(step)
        return self._now(node)

    def _now(self, node: Node) -> tuple[int, ...]:
        writes = self._writes[node.root]
        return (node.id, writes) if writes else (self._numbers.get(node, node.id),)

    def _add(self, step: Step) -> None:
        self._seen.add(step)
        if not (step.schema.random or step.writes or "empty" in step.schema.name):
            key = (
                step.func,
                repr(([*step.arguments], substitute([*step.arguments.values()], self._describe), step.autocast)),
            )
            for position, node in enumerate(step.results):
                self._numbers[node] = self._known.setdefault((key, position, node.dtype), node.id)
        self._writes.update(node.root for node in step.writes)

    def _describe(self, argument: Node | Computed) -> Any:
        return ("tensor", self._now(argument)) if isinstance(argument, Node) else self._size(argument.expression)

    def _size(self, expression: Any) -> Any:
        if not isinstance(expression, tuple):
            return expression
        name, a, b = expression
        if name == "size":
            return name, self._numbers.get(self._graph.nodes[a], a), b
        return name, self._size(a), self._size(b)

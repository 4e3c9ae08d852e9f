"""Finds the tensors that a plan's backward pass must have copies of.

A script may change a tensor in place between the two passes if PyTorch would not have saved it, though SOL may have.
"""

import re

from sol.pytorch.graph.graph import Graph, Node
from sol.pytorch.graph.partition import Segment

_SAVES_OPERANDS = re.compile(r"conv|linear|mm$|matmul|einsum|embedding|norm$|attention|loss|pool|gelu|silu")
_SAVES_RESULT = re.compile(r"relu_?$|tanh_?$|sigmoid_?$|softmax$|exp_?$")


def exposed_in(graph: Graph, segment: Segment) -> set[Node]:
    saved: set[Node] = set()
    for step in reversed(segment.steps):
        name = step.schema.name
        if step.tracked and _SAVES_RESULT.search(name):
            saved.update(node.root for node in step.results)
        if (step.tracked and _SAVES_OPERANDS.search(name)) or (
            name == "aten::to" and step.results[0] in saved and step.operands[0].root in graph.parameters
        ):
            saved.update(node.root for node in step.operands)

    own = set(segment.steps)
    reachable = {node.root for step in graph.steps if step not in own for node in step.writes}
    reachable.update(node.root for node in graph.outputs)
    reachable.update(node for node in graph.inputs if not (node in graph.parameters and node.requires_grad))
    return {node for node in segment.inputs + segment.outputs if node.root in reachable and node.root not in saved}


def only_returned(graph: Graph, segment: Segment) -> set[Node]:
    """The segment's outputs that go to the caller, and that no later operator reads or writes."""
    own = set(segment.steps)
    used = {node.root for step in graph.steps if step not in own and not step.is_view for node in step.operands}
    returned = {node.root for node in graph.outputs} - used
    return {node for node in segment.outputs if node in returned and node not in segment.carried}

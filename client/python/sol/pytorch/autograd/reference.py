"""PyTorch's own gradients of a segment, for a plan's to be compared with.

PyTorch saves several times as much for a backward pass as a plan does. So a segment with large activations is cut into
chunks, as by checkpoints: the forward pass keeps only what crosses a cut, and each chunk runs again just before its
backward pass. The operators and their operands are the same, and so are the gradients.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.graph.graph import Graph, Node, Step, tensors_in
from sol.pytorch.graph.partition import Segment
from sol.pytorch.graph.replay import Replay, Values

_CHUNK_BYTES = 128 << 20
_FEWEST_CHUNKS = 4  # Fewer would save too little memory to pay for a second forward pass.

# Makes scalars of a segment's outputs, from which the backward pass starts.
Losses = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
# Gets an input's position and a term of its gradient.
Receiver = Callable[[int, torch.Tensor], None]


def leaf_for(position: int, tensor: torch.Tensor, receive: Receiver) -> torch.Tensor:
    """An alias of an input, which hands its gradient on as soon as it has one, and keeps none."""
    leaf = tensor.detach().requires_grad_(tensor.requires_grad)
    if leaf.requires_grad:
        leaf.register_post_accumulate_grad_hook(functools.partial(_hand_on, receive, position))  # type: ignore[no-untyped-call]
    return leaf


def _hand_on(receive: Receiver, position: int, leaf: torch.Tensor) -> None:
    gradient, leaf.grad = leaf.grad, None
    if gradient is not None:
        receive(position, gradient)


def _nothing(_tensor: Any) -> Any:
    return None


class Reference:
    def __init__(self, graph: Graph, segment: Segment, keys: Mapping[Step, int], share: float) -> None:
        """`share` is the part of the recorded batch that it gets."""
        self._graph, self._segment, self._keys = graph, segment, keys
        self._positions = {node: position for position, node in enumerate(segment.inputs)}
        self._last_uses: dict[Node, Step] = {}
        for step in segment.steps:
            measured = graph.measured_in([*step.arguments.values()])
            self._last_uses.update(dict.fromkeys([*step.results, *step.operands, *measured], step))
        for node in (*segment.outputs, *segment.carriers.values()):
            self._last_uses.pop(node, None)
        # On a GPU, attention may draw from a generator that a second run would find in another state.
        self._chunks = [segment.steps] if graph.gpu else self._cut(_CHUNK_BYTES / share)

    def pull_back(self, inputs: Sequence[torch.Tensor], losses: Losses, receive: Receiver) -> None:
        """`inputs` are all of the plan's. Those that require gradients get them."""
        entries = [dict(zip(self._segment.inputs, inputs, strict=False))]
        with torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing):
            for chunk in self._chunks[:-1]:
                entries.append(self._run(chunk, entries[-1], inputs))
        gradients: Values = {}  # Of the tensors that cross the cut after the chunk.
        for chunk in reversed(self._chunks):
            leaves, crossing = self._leaves_for(entries.pop(), inputs, receive)
            values = self._run(chunk, leaves, inputs)
            if chunk is self._chunks[-1]:
                segment = self._segment
                roots = losses([torch.empty(0) if n in segment.carried else values[n] for n in segment.outputs])
            else:
                roots = [values[node] for node in gradients]
            del values
            torch.autograd.backward(roots, list(gradients.values()) or None)
            gradients = {node: gradient for node in crossing if (gradient := leaves[node].grad) is not None}
            if entries:
                release_freed_memory()

    def _leaves_for(
        self, entry: Values, inputs: Sequence[torch.Tensor], receive: Receiver
    ) -> tuple[Values, list[Node]]:
        """Returns the tensors without their history, and which of them an earlier chunk has made or written."""
        leaves, crossing = {}, []
        for node, tensor in entry.items():
            if node in self._positions and tensor is inputs[self._positions[node]]:
                leaves[node] = leaf_for(self._positions[node], tensor, receive)
            else:
                leaves[node] = tensor.detach().requires_grad_(tensor.requires_grad)
                crossing.append(node)
        return leaves, crossing

    def _run(self, chunk: list[Step], entry: Values, inputs: Sequence[torch.Tensor]) -> Values:
        """Returns what later chunks need, and changes nothing in `entry`."""
        written = {node.root for step in chunk for node in step.writes}
        values = entry | {node: entry[node].clone() for node in self._segment.updates if node.root in written}
        for step in chunk:
            key = {"random_key": inputs[self._keys[step]]} if step in self._keys else {}
            replay = Replay(step, self._graph, self._segment.carriers)
            values.update(zip(step.results, tensors_in(replay.call(values, **key)), strict=True))
            for node in {*step.operands, *step.results, *self._graph.measured_in([*step.arguments.values()])}:
                if self._last_uses.get(node) is step:
                    values.pop(node, None)
        return values

    def _cut(self, chunk_bytes: float) -> list[list[Step]]:
        """No cut separates a write from the step that has made its tensor, or a view of that."""
        steps = self._segment.steps
        last_writes = {node.root: number for number, step in enumerate(steps) for node in step.writes}
        sizes = [sum(node.nbytes for node in step.differentiable if not node.source) for step in steps]
        if sum(sizes) < _FEWEST_CHUNKS * chunk_bytes:
            return [steps]
        chunks: list[list[Step]] = []
        filled, joined_until = math.inf, -1
        for number, (step, size) in enumerate(zip(steps, sizes, strict=True)):
            if filled >= chunk_bytes and number > joined_until:
                chunks.append([])
                filled = 0
            chunks[-1].append(step)
            filled += size
            joined_until = max([joined_until, *(last_writes.get(node.root, -1) for node in step.results)])
        return chunks

"""Adds the tensors and the operator calls of a run to its Graph."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from sol.pytorch.base.lines import users_line
from sol.pytorch.base.refusals import NeedsDynamo, Unsupported
from sol.pytorch.base.tensors import PLAIN_TYPES, obstacle_in, storage_of
from sol.pytorch.graph import packing
from sol.pytorch.graph.graph import Computed, Graph, Node, Step, leaves_of, tensors_in
from sol.pytorch.graph.schemas import Schema
from sol.pytorch.graph.size_node import SizeNode
from sol.pytorch.graph.symbolic import expression_of, is_symbolic, node_of, number_of, pinned
from sol.pytorch.graph.trace import selects_an_algorithm
from sol.pytorch.graph.tracking import FunctionCall, FunctionWatch, comes_from_a_function

_EVERY_AXIS = range(64)
# When these return their argument itself, they do so at every size.
_IDENTITIES = {"aten::to", "aten::dropout", "aten::feature_dropout", "aten::alpha_dropout", "aten::resolve_conj"}


class GraphBuilder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.inputs: list[torch.Tensor] = []  # Those of the graph.
        self.reachable: Mapping[int, torch.Tensor] = {}  # The tensors, by id, whose identity is guarded.
        self.outside: set[int] = set()  # The ids of the inputs' storages.
        self._functions = FunctionWatch()
        self._has_read_an_integer = False
        # Weak, so that recording needs no more memory than running.
        self._nodes: dict[int, tuple[weakref.ref[torch.Tensor], Node]] = {}

    def known(self, tensor: torch.Tensor) -> Node | None:
        entry = self._nodes.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def node_of(self, tensor: torch.Tensor) -> Node:
        if (node := self.known(tensor)) is not None:
            if not node.from_function and self._functions.has_made(tensor):
                raise NeedsDynamo("the model calls an autograd.Function through another name than its apply")
            return node
        if id(tensor) not in self.reachable:
            raise NeedsDynamo("the model uses a tensor that is no argument, attribute, global or closure variable")
        return self.add_input(tensor, parameter=True)

    def add_input(self, tensor: torch.Tensor, parameter: bool) -> Node:
        node = self._add_node(tensor)
        node.from_function = comes_from_a_function(tensor)
        self.inputs.append(tensor)
        self.outside.add(storage_of(tensor))
        self.graph.inputs.append(node)
        if parameter:
            self.graph.parameters.add(node)
        return node

    def note_holders(self) -> None:
        for holder in self.reachable.values():
            if type(holder) not in PLAIN_TYPES and not holder.is_inference():
                nodes = map(self.known, tensors_in([*vars(holder).values()]))
                self.graph.holders |= {node: weakref.ref(holder) for node in nodes if node is not None}

    def sizes_of(self, node: Node) -> tuple[Any, ...]:
        if node.obstacle is not None:  # No plan could get its sizes, so they are fixed from now on.
            node.variable = ()
        return tuple(
            number_of(SizeNode(size, ("size", node.id, axis), self.graph.guards)) if axis in node.variable else size
            for axis, size in enumerate(node.shape)
        )

    def begin(self, func: Any, schema: Schema, named: dict[str, Any], written: list[torch.Tensor]) -> Step:
        """To be called before the operator runs, which may change its arguments."""
        self._functions.look()
        operands: list[Node] = []
        arguments = {name: self._encode(_as_taken(schema, name, value), operands) for name, value in named.items()}
        writes = [self.node_of(tensor) for tensor in written]
        return Step(
            func, schema, arguments, operands, writes, {}, grad_enabled=torch.is_grad_enabled(), line=users_line()
        )

    def finish(self, step: Step, tensors: list[torch.Tensor], result: Any) -> None:
        """`tensors` are those of the step's operands."""
        schema = step.schema
        self._functions.note_operator(isinstance(step.func, FunctionCall))
        if schema.name in _IDENTITIES and result is tensors[0] and step.arguments.get("memory_format") is None:
            return
        owners = {storage_of(tensor): node for tensor, node in zip(tensors[::-1], step.operands[::-1], strict=True)}
        varies = any(node.variable for node in step.operands) or any(self.graph.measured_in([*step.arguments.values()]))
        varies = varies or schema.sized_by_values or not schema.translated
        for leaf in leaves_of(result):
            if not isinstance(leaf, torch.Tensor):
                step.values.append(leaf)
            elif (node := self.known(leaf)) is not None and node in step.writes:
                step.results.append(node)
            else:
                node = self._add_node(leaf)
                node.step, node.source = step, None if schema.rate else owners.get(storage_of(leaf))
                node.variable = _EVERY_AXIS if varies else ()
                step.results.append(node)
        if step.grad_enabled:
            step.differentiable = [n for n, t in zip(step.results, tensors_in(result), strict=True) if t.requires_grad]
        for tensor, node in zip(tensors, step.operands, strict=True):
            if node in step.writes and step.tracked and tensor.requires_grad:
                node.requires_grad = node.root.requires_grad = True
            if node in step.writes and node.obstacle is None and tensor.shape != node.shape:
                raise NeedsDynamo(f"{schema.name} resizes a tensor in place")
        step.follows_a_read = self._has_read_an_integer
        self._has_read_an_integer |= any(type(value) is int for value in step.values)
        step.fallback, step.deliberate = _fallback_of(step), schema.is_library_call
        self.graph.steps.append(step)

    def add_measurement(self, lengths: torch.Tensor, sizes: torch.Tensor) -> None:
        """Adds the step in which the host reads a packed sequence's sizes.

        Sorting the lengths changes neither size. So if the caller has given them, it comes first, and cuts no plan.
        """
        step = self._add_reading(packing.measure, packing.MEASURE, {"lengths": lengths}, sizes)
        chain = [step.operands[0]]
        while (maker := chain[-1].step) is not None and _reorders(maker, chain[-1]):
            chain.append(maker.operands[0])
        written = {node.root for each in self.graph.steps for node in each.writes}
        if chain[-1].step is None and chain[-1].on_host and written.isdisjoint(node.root for node in chain):
            step.operands[0] = step.arguments["lengths"] = chain[-1]
            self.graph.steps.insert(0, self.graph.steps.pop())

    def add_count(self, count: torch.Tensor, size: torch.Tensor) -> None:
        """Adds the step in which the host reads how many elements a mask selects."""
        self._add_reading(packing.measure_count, packing.MEASURE_COUNT, {"count": count}, size)

    def _add_reading(self, func: Any, schema: Schema, named: dict[str, torch.Tensor], sizes: torch.Tensor) -> Step:
        step = self.begin(func, schema, named, [])
        self.finish(step, [*named.values()], sizes)
        step.fallback, step.deliberate, step.measures = "it reads sizes that depend on values", True, True
        return step

    def rename(self, tensor: torch.Tensor, node: Node) -> None:
        self._nodes[id(tensor)] = weakref.ref(tensor), node

    def _add_node(self, tensor: torch.Tensor) -> Node:
        if type(tensor) not in PLAIN_TYPES:
            raise Unsupported(f"tensors of class {type(tensor).__name__} are not supported")
        if tensor.is_cuda or tensor.is_xpu:
            if self.graph.gpu not in (None, tensor.device):
                raise Unsupported(f"its tensors are on several GPUs: {self.graph.gpu} and {tensor.device}")
            self.graph.gpu = tensor.device
        elif not tensor.is_cpu:
            raise Unsupported(f"tensors on the device {tensor.device} are not supported")
        node = Node(len(self.graph.nodes), tensor.dtype, obstacle=obstacle_in(tensor), on_host=tensor.is_cpu)
        node.requires_grad, node.from_function = tensor.requires_grad, self._functions.has_made(tensor)
        if not tensor.is_nested:
            node.shape = tuple(tensor.shape)
            node.strides = tensor.stride() if tensor.layout == torch.strided else ()
        self.graph.nodes.append(node)
        self.rename(tensor, node)
        return node

    def _encode(self, value: Any, operands: list[Node]) -> Any:
        if isinstance(value, torch.Tensor):
            operands.append(self.node_of(value))
            return operands[-1]
        if isinstance(value, (list, tuple)):
            return [self._encode(item, operands) for item in value]
        if isinstance(value, torch.UntypedStorage):
            raise NeedsDynamo(f"the model gives an operator a {type(value).__name__}, whose state cannot be guarded")
        if not is_symbolic(value):
            return value
        expression = expression_of(value, self.graph.guards)
        return Computed(expression, node_of(value).is_float()) if isinstance(expression, tuple) else expression


def _as_taken(schema: Schema, name: str, value: Any) -> Any:
    """Fixes a symbolic float where a plan could not compute with it."""
    is_float = is_symbolic(value) and node_of(value).is_float()
    return pinned(value, schema.name) if is_float and selects_an_algorithm(schema.name, name) else value


def _reorders(step: Step, result: Node) -> bool:
    """Whether the result has the same integers as the step's operand, in any order."""
    keeps_values = step.schema.name in ("aten::sort", "aten::to", "aten::_to_copy", "aten::clone", "aten::detach")
    return (
        keeps_values
        and result is step.results[0]
        and result.dtype == torch.int64
        and not step.operands[0].dtype.is_floating_point
    )


def _fallback_of(step: Step) -> str | None:
    """Why the step must fall back to PyTorch, as far as can be told without asking the plugin."""
    schema, made = step.schema, [node for node in step.results if node.step is step]
    if isinstance(step.func, FunctionCall):
        return "it has a backward of its own"
    if schema.is_library_call:
        return "it is a custom operator" if schema.custom else "a GPU's prefix sum would be slower"
    if not schema.translated:
        return "it draws random numbers" if schema.random and not schema.sized_by_values else "SOL lacks the operator"
    if obstacle := next((node.obstacle for node in (*step.operands, *made) if node.obstacle), None):
        return obstacle
    if any(isinstance(value, complex) for value in step.arguments.values()):
        return "complex numbers are not supported"
    if any(node.source for node in made):
        if any(node.source is not step.operands[0] for node in made):
            return "its results share memory with its arguments"
        if any(node.dtype != step.operands[0].dtype for node in made):
            return "viewing a tensor as another dtype is not supported"
    if schema.name == "aten::index" and any(node.dtype in (torch.bool, torch.uint8) for node in step.operands[1:]):
        return "a mask makes sizes depend on values"
    return None

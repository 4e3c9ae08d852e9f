"""Writes a segment in the trace format that docs/formats.md describes."""

import json
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from sol.pytorch.base.tensors import DTYPES, dense_order, exact_order, fills

from .caches import Cache
from .conventions import flags_for
from .graph import Computed, Graph, Node, Step
from .partition import Segment

_VERSION = 2
_MOST_NARROW = 2**30  # Half of what 32 bits can count, since a plan may pad a tensor.
# Arguments that are left out, because their effect shows in the result, which the trace describes.
_IMPLIED = frozenset(
    (
        "device",
        "dtype",
        "layout",
        "memory_format",
        "pin_memory",
        "non_blocking",
        "copy",
        "cudnn_enable",
        "cudnn_enabled",
    )
)
# Floats are inputs, so that a sweep over one shares a plan, unless the value selects an algorithm or gives a size.
_LITERALS = frozenset(("exponent", "ord", "dropout", "scale_factors", "scales", "scales_d", "scales_h", "scales_w"))
_PADS = ("aten::pad", "aten::constant_pad_nd")

# For each of a tensor's dimensions: None if it is fixed, or else a label that it shares only with equal dimensions.
Labels = Mapping[Node, Sequence[Hashable | None]]
# By the positions of calibrated weights: their layer's statistics, and whether it keeps more bits.
Tables = Mapping[int, tuple[torch.Tensor, bool]]


def selects_an_algorithm(operator: str, argument: str) -> bool:
    """Whether a plan needs the value of this float when it is compiled."""
    return argument in _LITERALS or argument == "p" or operator == "aten::arange"


def _is_literal(step: Step, name: str) -> bool:
    if name == step.schema.rate:
        return False
    if step.calls_attention_kernel:
        return True
    if name in ("p", "dropout_p") and (name != "p" or "dropout" in step.schema.name):
        return not step.arguments[name]
    return selects_an_algorithm(step.schema.name, name)


def _dtype_of_floats(step: Step) -> torch.dtype:
    """The dtype in which the step gets Python's floats."""
    dtypes = {torch.get_default_dtype(), *(node.dtype for node in (*step.operands, *step.results))}
    whole = any(not node.dtype.is_floating_point and node.dtype != torch.bool for node in step.results[:1])
    return torch.float64 if whole or torch.float64 in dtypes else torch.float32


def _single_position(step: Step) -> int | None:
    """The index that the step selects along a dimension, if that is all it does."""
    name, given = step.schema.name.removesuffix("_copy"), step.arguments
    position = given.get("index" if name == "aten::select" else "start")
    if type(position) is not int:
        return None
    is_thin_slice = name == "aten::slice" and position >= 0 and given.get("end") == position + 1
    if is_thin_slice and step.results[0].shape[given.get("dim", 0)] == 1:
        return position
    return position if name == "aten::select" or (name == "aten::narrow" and given["length"] == 1) else None


def _is_row_major_owner(node: Node) -> bool:
    """Whether it is row-major and owns its memory, so that reshaping it makes a view at every size."""
    axes = list(range(len(node.shape)))
    return (
        node.source is None and exact_order(node.shape, node.strides) == axes and fills(node.shape, node.strides, axes)
    )


def order_of(node: Node, compiled: bool) -> list[int]:
    """The dimension order in which a plan gets the tensor. One with gaps is copied to row-major first."""
    exact = exact_order(node.shape, node.strides)
    if compiled and 0 not in node.shape and fills(node.shape, node.strides, exact):
        return exact
    return dense_order(node.shape, node.strides) or list(range(len(node.shape)))


def is_wide(graph: Graph) -> bool:
    """Whether its kernels count elements in 64 bits."""
    is_possible = graph.gpu is not None and graph.gpu.type == "cuda"
    return is_possible and any(math.prod(node.shape) > _MOST_NARROW for node in graph.nodes)


class Trace:
    """One segment's trace. Tensors are renumbered, so that the segments of repeated layers have equal traces."""

    def __init__(
        self,
        graph: Graph,
        segment: Segment,
        labels: Labels,
        flags_indices: bool = False,
        tables: Tables | None = None,
        caches: Sequence[Sequence[Cache]] = (),
    ) -> None:
        """With `flags_indices`, the last scalar and the last output are the flag that index_flags.py describes."""
        self.scalars: list[torch.Tensor] = []  # The plan's inputs that follow the segment's.
        self.keys: dict[Step, int] = {}  # Which of those is the key of each step that draws random numbers.
        self.symbols: dict[Hashable, tuple[int, int]] = {}  # The number and the value for each label.
        self.axes: dict[tuple[int, int], int] = {}  # The symbol of each variable dimension of an input, by positions.
        self._graph = graph
        self._segment = segment
        self._ids: dict[object, int] = {}
        self._tracked = any(step.tracked for step in segment.steps)
        self._inputs = [self._input(node, labels.get(node, ())) for node in segment.inputs]
        self._calls = [self._call(step) for step in segment.steps]
        self._outputs = [self._output(node) for node in segment.outputs + segment.updates]
        self._guards = [self._expression(guard) for guard in segment.guards]
        self.caches = caches
        self._header: dict[str, Any] = {"libraries": graph.libraries} if graph.libraries else {}
        for position, (table, keeps_bits) in (tables or {}).items():
            entry = {"weights": position, "statistics": len(self._inputs), "keeps_bits": keeps_bits}
            self._header.setdefault("calibration", []).append(entry)
            self._scalar(table)
        self.flags_indices = flags_indices
        if flags_indices:
            self._header["index_flag"] = self._scalar(torch.ones((), dtype=torch.bool, device="cpu"))["id"]
        if is_wide(graph):
            self._header["wide"] = True
        for group in caches:
            self._append_in_place(group)

    @property
    def dimensions(self) -> list[int]:
        """Of all of the plan's inputs, as they were recorded."""
        values = [value for _, value in self.symbols.values()]
        return [size if type(size) is int else values[size[1]] for entry in self._inputs for size in entry["shape"]]

    @property
    def inputs(self) -> int:
        return len(self._inputs)

    @property
    def outputs(self) -> int:
        """How many, without the flag."""
        return len(self._outputs)

    def text(self, **options: Any) -> str:
        trace = {
            "version": _VERSION,
            "symbols": [value for _, value in self.symbols.values()],
            "outputs": self._outputs,
            "inputs": self._inputs,
            "calls": self._calls,
            "guards": self._guards,
        }
        return json.dumps(trace | self._header | options, separators=(",", ":"))

    def _append_in_place(self, group: Sequence[Cache]) -> None:
        """Puts buffers in the places of the caches' tensors, among the inputs and the outputs."""
        segment, first = self._segment, group[0]
        rows = len(first.after.shape) - 2
        capacity, start = (
            self._symbol((name, first.before), value)
            for name, value in (("capacity", first.after.shape[rows]), ("start", 1))
        )
        length = self._inputs[segment.inputs.index(first.before)]["shape"][rows]
        total = "size", self._id(first.after), rows
        for cache in group:
            entry = self._inputs[segment.inputs.index(cache.before)]
            place = {"start": {"size": ("sub", start, 1)}, "length": {"size": length}}
            parts = {"rows": entry}
            entry |= {"id": self._id(("rows", cache.before)), "order": list(range(rows + 2))}
            entry["shape"][rows] = capacity
            if cache.is_coded:
                entry["dtype"] = "i8"
                parts["scales"] = entry | {
                    "id": self._id(("scales", cache.before)),
                    "dtype": "f32",
                    "shape": [*entry["shape"][:-1], 1],
                }
                self._inputs.append(parts["scales"])
            arguments = place | {name: {"id": part["id"]} for name, part in parts.items()}
            self._header.setdefault("caches", []).append(
                {"op": "sol::cached", "arguments": arguments, "results": [self._tensor(cache.before)]}
            )
            other = {"other": {"id": self._id(cache.step.operands[1])}}
            self._calls[segment.steps.index(cache.step)] |= {"op": "sol::append", "arguments": arguments | other}
            self._outputs[segment.outputs.index(cache.after)], *scales = (
                {"id": part["id"], "order": part["order"], "in_place": True, "appended": True}
                for part in parts.values()
            )
            self._outputs += scales
            self._guards.append(("equal", ("size", self._id(cache.after), rows), total))
        sizes = {"dtype": "bool", "shape": [start, length, 0], "order": [0, 1, 2], "parameter": False}
        self._inputs.append({"id": self._id(("place", first.before)), **sizes})
        self._outputs.append({"sizes": [total]})

    def _symbol(self, label: Hashable, value: int) -> tuple[str, int]:
        return "symbol", self.symbols.setdefault(label, (len(self.symbols), value))[0]

    def _id(self, key: object) -> int:
        return self._ids.setdefault(key, len(self._ids))

    def _tensor(self, node: Node) -> dict[str, Any]:
        return {"id": self._id(node), "dtype": DTYPES[node.dtype], "shape": list(node.shape)}

    def _input(self, node: Node, labels: Sequence[Hashable | None]) -> dict[str, Any]:
        entry = self._tensor(node)
        for axis, label in enumerate(labels):
            if label is not None and node.shape[axis] > 0:
                entry["shape"][axis] = symbol = self._symbol(label, node.shape[axis])
                self.axes[entry["id"], axis] = symbol[1]
        order = order_of(node, node.step is not None and node.step.fallback is None)
        entry |= {"order": order, "parameter": node in self._graph.parameters}
        return entry | {"differentiable": True} if self._tracked and node.requires_grad else entry

    def _output(self, node: Node) -> dict[str, Any]:
        if node in self._segment.carried:
            return {"sizes": self._id(self._segment.carried[node])}
        entry = {"id": self._id(node), "order": order_of(node, compiled=True)}
        tracked = node in self._segment.tracked_updates if node in self._segment.updates else node.requires_grad
        if self._tracked and tracked:
            return entry | {"differentiable": True}
        # Autograd may have to rerun a segment from the values that a visible update has replaced.
        is_needed = self._tracked and node in self._segment.visible_updates - self._segment.counters
        return entry | {"in_place": True} if node in self._segment.updates and not is_needed else entry

    def _expression(self, expression: Any) -> Any:
        if not isinstance(expression, tuple):
            return expression
        name, a, b = expression
        if name != "size":
            return name, self._expression(a), self._expression(b)
        node = self._graph.nodes[a]
        return name, self._id(self._segment.carriers.get(node, node)), b

    def _number(self, value: float, step: Step) -> dict[str, Any]:
        return self._scalar(torch.scalar_tensor(value, dtype=torch.float64, device="cpu").to(_dtype_of_floats(step)))

    def _integer(self, value: int) -> dict[str, Any]:
        return self._scalar(torch.tensor(value, dtype=torch.int64 if value < 2**63 else torch.uint64, device="cpu"))

    def _scalar(self, tensor: torch.Tensor) -> dict[str, Any]:
        self.scalars.append(tensor)
        number = self._id(len(self.scalars))
        layout = {"shape": list(tensor.shape), "order": list(range(tensor.ndim))}
        self._inputs.append({"id": number, "dtype": DTYPES[tensor.dtype], **layout, "parameter": True})
        return {"id": number, "number": True}

    def _argument(self, value: Any, step: Step, name: str) -> Any:
        if isinstance(value, Node):
            return {"id": self._id(value)}
        if isinstance(value, list):
            return [self._argument(item, step, name) for item in value]
        if isinstance(value, Computed) and value.is_float:
            return {"float": self._expression(value.expression), "dtype": DTYPES[_dtype_of_floats(step)]}
        if isinstance(value, Computed):
            return {"size": self._expression(value.expression)}
        may_be_data = step.schema.reads_value or (step.follows_a_read and name in step.schema.numbers)
        if type(value) is int and may_be_data and not _is_literal(step, name):
            return self._integer(value)
        if not isinstance(value, float):
            return value if value is None or isinstance(value, (int, str)) else str(value)
        pads_integers = step.schema.name in _PADS and not step.results[0].dtype.is_floating_point
        if pads_integers and value.is_integer() and abs(value) < 2**31:  # A GPU is slow at float64.
            return self._integer(int(value))
        if not _is_literal(step, name):
            return self._number(value, step)
        return value if math.isfinite(value) else {"real": str(value)}

    def _call(self, step: Step) -> dict[str, Any]:
        position = _single_position(step) if step.follows_a_read else None
        names = step.arguments.keys() - _IMPLIED if position is None else {"self", "dim"}
        arguments = {name: self._argument(value, step, name) for name, value in step.arguments.items() if name in names}
        if position is not None:
            arguments["index"] = self._integer(position)
        if step.schema.rate in arguments:
            self.keys[step] = len(self.scalars)
            arguments["random_key"] = self._scalar(torch.zeros((), dtype=torch.int64, device="cpu"))
        arguments |= (step.extras or {}) | flags_for(step, self._graph.gpu)
        call: dict[str, Any] = {"op": step.schema.name, "arguments": arguments}
        if self._tracked and (not step.grad_enabled or step.schema.name == "aten::detach"):
            call["detached"] = True
        if self._tracked and step.checkpoint:
            call["checkpoint"] = step.checkpoint
        if step.schema.reads_value:
            return call | {"value": self._argument(step.values[0], step, "value")}
        if step.schema.written:
            call["writes"] = self._id(step.writes[0])
        elif step.is_view:
            call["view"] = True
            if _is_row_major_owner(step.operands[0]) and step.schema.name in ("aten::reshape", "aten::flatten"):
                call["always"] = True
        return call | {"results": [self._result(node, step) for node in step.results]}

    def _result(self, node: Node, step: Step) -> dict[str, Any]:
        """A view of a tensor without a gradient is not cut off, since a write may give that tensor one."""
        cut_off = self._tracked and node not in step.differentiable and not step.is_view and not step.writes
        return self._tensor(node) | {"detached": True} if cut_off else self._tensor(node)

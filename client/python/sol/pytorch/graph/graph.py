"""What one run of a model did: its tensors, the operators between them, and what it assumed about sizes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from sol.pytorch.base.dispatch_keys import Autocast

from .expressions import Expression, Guards
from .schemas import Schema


@dataclass(eq=False, slots=True)
class Node:
    """A tensor. It keeps its node when it is written to."""

    id: int
    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    obstacle: str | None = None  # Why no kernel can read it.
    step: Step | None = None  # None for an input.
    source: Node | None = None  # What it is a view of.
    variable: Any = ()  # The dimensions for which the model got symbolic sizes.
    requires_grad: bool = False  # Whether it did at any time in the run.
    from_function: bool = False  # It came with the backward of an autograd.Function.
    on_host: bool = False

    @property
    def root(self) -> Node:
        """The owner of its memory."""
        node = self
        while node.source is not None:
            node = node.source
        return node

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Computed:
    """An argument that follows from sizes."""

    expression: Expression
    is_float: bool = False


@dataclass(eq=False, slots=True)
class Step:
    """A call of an operator. Its arguments, by name, have Nodes for tensors."""

    func: Any
    schema: Schema
    arguments: dict[str, Any]
    operands: list[Node]
    writes: list[Node]
    autocast: Autocast
    results: list[Node] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)  # The results that are no tensors, which Python has seen.
    fallback: str | None = None  # Why PyTorch has to run it.
    extras: dict[str, Any] | None = None  # Arguments for the plugin alone.
    grad_enabled: bool = False
    differentiable: list[Node] = field(default_factory=list)  # The results to which autograd follows it.
    checkpoint: int = 0  # The number of the checkpoint that it is inside, or 0.
    follows_a_read: bool = False  # Python has read an integer from a tensor earlier, so its integers may be data.
    deliberate: bool = False  # It falls back by design: `framework_rng` asks for that, or a GPU model uses the CPU.
    measures: bool = False  # It only reads sizes for a plan, and does none of the model's work.
    part_of: str = ""  # The operator that the model has called, if PyTorch has decomposed it into this and others.
    line: str = ""  # Of the user's code.

    @property
    def tracked(self) -> bool:
        return bool(self.differentiable)

    @property
    def calls_attention_kernel(self) -> bool:
        return self.extras is not None and "kernel" in self.extras

    @property
    def draws_in_library(self) -> bool:
        """Whether a plan makes this call with random numbers from the GPU's generator."""
        return self.calls_attention_kernel and bool(self.arguments.get("dropout_p"))

    @property
    def is_view(self) -> bool:
        """Whether it only makes a view, which can be made again wherever it is needed."""
        return self.fallback is None and not self.writes and bool(self.results) and self.results[0].source is not None


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)  # By id.
    inputs: list[Node] = field(default_factory=list)  # The arguments, then parameters and constants.
    parameters: set[Node] = field(default_factory=set)
    private: set[Node] = field(default_factory=set)  # The parameters that are SOL's own copies.
    # The tensor subclasses that some parameters are attributes of, as codes are of a quantized tensor.
    holders: dict[Node, weakref.ref[torch.Tensor]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    guards: Guards = field(default_factory=Guards)
    outputs: list[Node] = field(default_factory=list)
    held: set[Node] = field(default_factory=set)  # The inputs that lie in objects of other classes, such as a KV cache.
    stored: list[Node] = field(default_factory=list)  # The outputs that go into the arguments' objects.
    lasting: list[Node] = field(default_factory=list)  # The outputs that may stay on a device.
    sizes: list[Expression] = field(default_factory=list)  # The outputs that are numbers.
    # If it holds only for inputs with these very sizes and strides: the line that has made it so.
    reads_layout: str = ""
    gpu: torch.device | None = None  # Where its tensors are, unless they are all on the host.
    library_setting: str = "never"  # As sol.config["libraries"], after what rules library calls out.
    offloads: bool = False  # Whether tensors on the host go to a device, where PyTorch's kernels cannot follow.

    @property
    def libraries(self) -> str | None:
        """The contractions that go to PyTorch's kernels: "all", those in "bfloat16", or None."""
        return self.libraries_on(self.gpu)

    def written_among(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Of a call's inputs, those that it writes."""
        roots = {node.root for step in self.steps for node in step.writes}
        return [tensor for node, tensor in zip(self.inputs, inputs, strict=True) if node in roots]

    def libraries_on(self, gpu: torch.device | None) -> str | None:
        if self.library_setting == "never" or (gpu is None and self.offloads):
            return None
        if self.library_setting == "always" or gpu is not None:
            return "all"
        return "bfloat16" if torch.cpu._is_amx_tile_supported() else None

    def measured_in(self, value: Any) -> Iterator[Node]:
        """The tensors whose sizes an argument, an expression or a guard uses."""
        if isinstance(value, Computed):
            yield from self.measured_in(value.expression)
        elif isinstance(value, tuple) and value[0] == "size":
            yield self.nodes[value[1]]
        elif isinstance(value, (list, tuple)):
            for item in value:
                if not isinstance(item, (int, Node)):
                    yield from self.measured_in(item)


def substitute(argument: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of an argument with `replace` applied to each Node and Computed in it."""
    if isinstance(argument, list):
        return [substitute(item, replace) for item in argument]
    return replace(argument) if isinstance(argument, (Node, Computed)) else argument


def leaves_of(value: Any) -> list[Any]:
    """The items of an operator's argument or result."""
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in leaves_of(item)]
    return [] if value is None else [value]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]

"""Ties the statistics and the measurements of quantized layers to a model's tensors."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from sol._core.precision import Precision
from sol._core.quantization.measurements import deliver
from sol._core.quantization.state import Quantization
from sol.pytorch.graph.graph import Graph, Node
from sol.pytorch.graph.trace import Tables


def frozen_floats(graph: Graph) -> set[Node]:
    written = {node.root for step in graph.steps for node in step.writes}
    return {node for node in graph.parameters - written if node.dtype.is_floating_point and node.obstacle is None}


class Hooks(NamedTuple):
    """What a quantizing precision adds to a launch. Each gets the plan's inputs."""

    # It also gets the outputs that follow the network's own.
    measured: Callable[[list[torch.Tensor], list[torch.Tensor]], None] | None = None
    accepts: Callable[[list[torch.Tensor]], bool] | None = None  # It is asked before weights are prepacked.


@dataclass
class Layers:
    quantization: Quantization = field(default_factory=Quantization)
    model: Any = None  # It has their names, if it is a module.

    def holds_for(self, name: str, weights: Iterable[torch.Tensor]) -> bool:
        """As Quantization.check."""
        return self.quantization.check(name, (tensor.detach() for tensor in weights))

    def tables_for(self, weights: Mapping[int, torch.Tensor], precision: Precision) -> Tables:
        """`weights` are by their positions among a plan's inputs."""
        if (
            not precision.quantizes
            or precision.purpose == "ranges"
            or not (calibration := self.quantization.calibration)
        ):
            return {}
        return {
            position: (torch.tensor(found[0].rows(), dtype=torch.float32, device="cpu"), found[1])
            for position, tensor in weights.items()
            if (found := calibration.of(tensor.detach(), precision.dtype))
        }

    def hooks_for(self, name: str, frozen: list[int], precision: Precision, is_calibrated: bool) -> Hooks:
        if precision.measures:
            return Hooks(measured=functools.partial(self._deliver, precision.purpose, frozen))
        calibration = self.quantization.calibration

        def accepts(inputs: list[torch.Tensor]) -> bool:
            return (
                self.holds_for(name, map(inputs.__getitem__, frozen)) and self.quantization.calibration is calibration
            )

        return Hooks(accepts=accepts if is_calibrated else None)

    def _deliver(
        self, purpose: str, frozen: Iterable[int], inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        model = self.model
        tensors = [*model.named_buffers(), *model.named_parameters()] if isinstance(model, torch.nn.Module) else []
        names = {id(tensor): name.removesuffix(".weight") for name, tensor in tensors}

        def weights_at(position: int) -> tuple[torch.Tensor, str]:
            return inputs[position].detach(), names.get(id(inputs[position]), "")

        deliver(self.quantization, purpose, outputs, weights_at, (inputs[position].detach() for position in frozen))

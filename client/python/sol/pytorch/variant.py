"""What SOL knows about the calls that resemble one recorded call."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._config import config
from .guards import Snapshot
from .recording import Program
from .tensors import allocate, is_dense


def _layouts_of(tensors: list[torch.Tensor]) -> list[object]:
    return [(tensor.shape, tensor.stride(), tensor.storage_offset()) for tensor in tensors]


class Variant:
    """A plan, with the parameters that it reads and the snapshots that it depends on."""

    def __init__(self, program: Program, arguments: int, snapshots: list[Snapshot]) -> None:
        self.template = program.template
        self.snapshots = snapshots
        self.parameters = program.inputs[arguments:]
        self.verified = False
        self.executable: _native.Executable | None = None
        self._layouts = _layouts_of(program.inputs) if program.reads_layout else None
        self._copied = [position for position, tensor in enumerate(program.inputs) if not is_dense(tensor)]

    def inputs(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        inputs = arguments + self.parameters
        for position in self._copied:
            inputs[position] = inputs[position].contiguous()
        return inputs

    def run(self, arguments: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """None if the plan does not hold for this call."""
        if self.executable is None or (torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters)):
            return None
        if self._layouts is not None and self._layouts != _layouts_of(arguments + self.parameters):
            return None
        return self.executable.run(self.inputs(arguments), allocate)


@dataclass
class Refusal:
    """Why such calls run in PyTorch, remembered so that they are not recorded again and again."""

    reason: str
    snapshots: list[Snapshot]
    expires: float
    settings: dict[str, Any]

    def stands(self) -> bool:
        return time.monotonic() < self.expires and all(config[key] == value for key, value in self.settings.items())

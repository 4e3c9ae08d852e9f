"""Results that stay on their device until something other than a plan wants their values."""

from typing import Any

import torch

from sol import _native

from .deferred import DeferredTensor, changing, without_memory
from .tensors import DTYPES, allocate

_DTYPES = tuple(DTYPES)
_HOST = torch.device("cpu")


class DeviceTensor(DeferredTensor):
    """A result that is still on its device. Its first use on the host copies it there."""

    _place: "_native.Resident | torch.Tensor"

    @staticmethod
    def __new__(cls: type["DeviceTensor"], resident: _native.Resident) -> "DeviceTensor":
        shape, strides, dtype = resident.layout
        tensor = without_memory(cls, shape, strides, dtype=_DTYPES[dtype], device=_HOST)
        tensor._place = resident
        return tensor

    def is_deferred(self) -> bool:
        return isinstance(self._place, _native.Resident)

    def plain(self) -> torch.Tensor:
        if isinstance(self._place, _native.Resident):
            with changing, torch.inference_mode(False):
                if isinstance(self._place, _native.Resident):
                    self._place = self._place.fetch(allocate)
        assert isinstance(self._place, torch.Tensor)
        return self._place


def for_plan(tensor: torch.Tensor, plan: _native.Executable) -> Any:
    """The tensor as that plan can take it: its Resident if that is on the plan's device, and else a host tensor."""
    if type(tensor) is not DeviceTensor:
        return tensor
    place = tensor._place
    return place if isinstance(place, _native.Resident) and place.serves(plan) else tensor.plain()

"""Results that stay on their device until something other than a plan wants their values."""

import threading
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from sol import _native

from .objects import replacing
from .tensors import DTYPES, allocate

_DTYPES = tuple(DTYPES)
_HOST = torch.device("cpu")
_PROPERTIES = (
    "shape dtype device ndim layout requires_grad is_cpu is_cuda is_xpu is_meta is_sparse is_nested is_leaf grad_fn"
)
_METHODS = "size dim numel nelement stride is_contiguous is_floating_point is_complex is_neg element_size __len__"
_NEED_NO_VALUES = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(torch.Tensor, name) for name in _METHODS.split()]
)
_fetching = threading.Lock()


class DeviceTensor(torch.Tensor):
    """A result that is still on its device. It has no host memory, so nothing can read stale values. Its first use on
    the host copies it to a plain tensor, which it stands for from then on.
    """

    _place: "_native.Resident | torch.Tensor"

    @staticmethod
    def __new__(cls: type["DeviceTensor"], resident: _native.Resident) -> "DeviceTensor":
        shape, strides, dtype = resident.layout
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=_DTYPES[dtype], device=_HOST)
        tensor._place = resident
        return tensor

    def on_host(self) -> torch.Tensor:
        if isinstance(self._place, _native.Resident):
            with _fetching, torch.inference_mode(False):
                if isinstance(self._place, _native.Resident):
                    self._place = self._place.fetch(allocate)
        assert isinstance(self._place, torch.Tensor)
        return self._place

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES and isinstance(getattr(args[0], "_place", None), _native.Resident):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(DeviceTensor, DeviceTensor.on_host, (args, kwargs or {}))
        return func(*args, **kwargs)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.on_host() if type(tensor) is DeviceTensor else tensor


def for_plan(tensor: torch.Tensor, plan: _native.Executable) -> Any:
    """The tensor as that plan can take it: its Resident if that is on the plan's device, and else a host tensor."""
    if type(tensor) is not DeviceTensor:
        return tensor
    place = tensor._place
    return place if isinstance(place, _native.Resident) and place.serves(plan) else tensor.on_host()


def with_plain_tensors(value: Any, seen: set[int]) -> Any:
    """Replaces each DeviceTensor in `value` with a plain tensor, in place where it can."""
    return replacing(value, on_host, seen)

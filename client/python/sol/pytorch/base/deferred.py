"""Results that keep the form which suits the next plan, until something other than a plan wants their values."""

import copy
import threading
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from .objects import replacing

_PROPERTIES = (
    "shape dtype device ndim layout requires_grad is_cpu is_cuda is_xpu is_meta is_sparse is_nested is_leaf grad_fn"
)
_METHODS = "size dim numel nelement stride is_contiguous is_floating_point is_complex is_neg element_size __len__"
_NEED_NO_VALUES = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(torch.Tensor, name) for name in _METHODS.split()]
)
_Kind = TypeVar("_Kind", bound="DeferredTensor")
# Held while a deferred tensor changes its form.
changing = threading.RLock()


class DeferredTensor(torch.Tensor):
    """It has no memory of its own, so nothing can read stale values. Its first use makes a plain tensor, which it
    stands for from then on.
    """

    __slots__ = ()

    def is_deferred(self) -> bool:
        raise NotImplementedError

    def plain(self) -> torch.Tensor:
        raise NotImplementedError

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return copy.deepcopy(self.plain(), memo)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _NEED_NO_VALUES and isinstance(args[0], DeferredTensor) and args[0].is_deferred():
                return func(*args, **(kwargs or {}))
            return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(DeferredTensor, plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def without_memory(cls: type[_Kind], *layout: Any, **named: Any) -> _Kind:
    """Native code that asks it for its address, as to_dlpack() does, gets an error and not a null pointer."""
    tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, **named)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.plain() if isinstance(tensor, DeferredTensor) else tensor


def with_plain_tensors(value: Any, seen: set[int]) -> Any:
    """Replaces each DeferredTensor in `value` with a plain tensor, in place where it can."""
    return replacing(value, lambda part: plain(part) if issubclass(type(part), DeferredTensor) else part, seen)

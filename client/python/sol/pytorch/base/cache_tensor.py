"""A KV cache's tensor, as some rows of a longer buffer that plans append to.

To all other code it is the tensor that PyTorch would have made. Cutting rows off and reordering the batch, which
`generate` does between calls, keep it in its buffer. Any other use copies it out.
"""

import itertools
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch

from .deferred import DeferredTensor, changing, without_memory

_LEAST_SCALE = 1e-36
_WHOLE = slice(None)


@dataclass(eq=False, slots=True)
class Buffer:
    """Floats, or int8 with a scale for each row. The rows from `end` on mean nothing to any tensor."""

    values: torch.Tensor
    scales: torch.Tensor | None
    end: int

    @classmethod
    def holding(cls, tensor: torch.Tensor, capacity: int, is_coded: bool) -> "Buffer":
        """A new one that starts with the tensor's rows."""
        count, values, scales = tensor.shape[-2], tensor, None
        if type(tensor) is CacheTensor and tensor.is_deferred() and (tensor.buffer.scales is not None) == is_coded:
            values, scales = tensor.buffer.parts(tensor.rows.start, count)
        elif is_coded:  # As the plans round the rows that they append.
            scales = tensor.abs().amax(-1, keepdim=True).float() / 127
            values = (tensor * (1 / scales.clamp(min=_LEAST_SCALE))).round_().to(torch.int8)
        return cls(_with_room(values, capacity), None if scales is None else _with_room(scales, capacity), count)

    def parts(self, start: int, count: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self.values.narrow(-2, start, count), None if self.scales is None else self.scales.narrow(
            -2, start, count
        )

    def read(self, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):
            values, scales = self.parts(start, count)
            return (
                values.clone(memory_format=torch.contiguous_format) if scales is None else (values * scales).to(dtype)
            )


def _with_room(rows: torch.Tensor, capacity: int) -> torch.Tensor:
    whole = rows.new_empty((*rows.shape[:-2], capacity, rows.shape[-1]))
    whole.narrow(-2, 0, rows.shape[-2]).copy_(rows)
    return whole


@dataclass(slots=True)
class _Base:
    """Shared by a tensor and its slices, which must share their memory once they have any."""

    start: int
    count: int
    values: torch.Tensor | None = None


@dataclass(eq=False, slots=True)
class Rows:
    """Where a tensor lies in its buffer, and what PyTorch sees of it. The rows are its last dimension but one.

    The tensors that one call has made share one of these, for as long as they have neither `base` nor `values`.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    capacity: int
    start: int = 0
    hidden: int = 0  # For a window: the rows before it in the tensor that it has been cut from.
    base: _Base | None = None
    values: torch.Tensor | None = None
    key: object = field(init=False)  # As that of a plain tensor among a call's arguments.

    def __post_init__(self) -> None:
        is_contiguous = self.whole().count == self.shape[-2] or set(self.shape[:-2]) == {1}
        device = -1 if self.device.type == "cpu" else self.device
        self.key = torch.Tensor, self.dtype, device, len(self.shape), is_contiguous, False

    def whole(self) -> _Base:
        return self.base or _Base(self.start - self.hidden, self.hidden + self.shape[-2])

    def tensors_in(self, buffers: Sequence[Buffer]) -> list["CacheTensor"]:
        whole = (*self.shape[:-2], self.whole().count, self.shape[-1])
        strides = tuple(itertools.accumulate(whole[:0:-1], operator.mul, initial=1))[::-1]
        layout = self.shape, strides, 0, None, self.dtype, torch.strided, self.device
        tensors = [without_memory(CacheTensor, *layout) for _ in buffers]
        for tensor, buffer in zip(tensors, buffers, strict=True):
            tensor.buffer, tensor.rows = buffer, self
        return tensors


class CacheTensor(DeferredTensor):
    __slots__ = ("buffer", "rows")

    buffer: Buffer
    rows: Rows

    def is_deferred(self) -> bool:
        return self.rows.base is None or self.rows.base.values is None

    def owns_buffer(self) -> bool:
        """Whether no other tensor has rows in it."""
        alone = SimpleNamespace(buffer=object())
        return sys.getrefcount(self.buffer) == sys.getrefcount(alone.buffer)

    def copy_of_values(self) -> torch.Tensor:
        """With the strides of plain(). It stays in its buffer."""
        base = self.rows.whole()
        return self._own_part(base, self.buffer.read(base.start, base.count, self.rows.dtype))

    def plain(self) -> torch.Tensor:
        with changing:
            if (values := self.rows.values) is None:
                base = self._shared_base()
                if base.values is None:
                    base.values = self.buffer.read(base.start, base.count, self.rows.dtype)
                values = self.rows.values = self._own_part(base, base.values)
                self.rows.key = None
                del self.buffer
            return values

    def _shared_base(self) -> _Base:
        with changing:
            if (base := self.rows.base) is None:
                self.rows = replace(self.rows, base=(base := self.rows.whole()))
            return base

    def _own_part(self, base: _Base, values: torch.Tensor) -> torch.Tensor:
        count = self.rows.shape[-2]
        return values if count == base.count else values.narrow(-2, self.rows.start - base.start, count)

    def _sliced(self, part: slice) -> torch.Tensor | None:
        shape, dtype, device = self.rows.shape, self.rows.dtype, self.rows.device
        if any(bound is not None and type(bound) is not int for bound in (part.start, part.stop)):
            return None
        if part.step not in (None, 1) or not (kept := range(shape[-2])[part]):
            return None
        shape, start = (*shape[:-2], len(kept), shape[-1]), self.rows.start + kept.start
        return Rows(shape, dtype, device, self.rows.capacity, start, base=self._shared_base()).tensors_in(
            [self.buffer]
        )[0]

    def _reordered(self, index: torch.Tensor) -> torch.Tensor:
        own, scales = self.rows, self.buffer.scales
        values, scales = (
            self.buffer.values.index_select(0, index),
            None if scales is None else scales.index_select(0, index),
        )
        rows = Rows((len(values), *own.shape[1:]), own.dtype, own.device, own.capacity, own.start)
        return rows.tensors_in([Buffer(values, scales, own.start + own.shape[-2])])[0]

    def _in_buffer(self, func: Any, args: Sequence[Any]) -> torch.Tensor | None:
        """The result of one of the operators that need no copy of it. None for any other."""
        rank = len(self.rows.shape)
        if func is torch.Tensor.__getitem__ and type(index := args[1]) is tuple:
            if index and index[0] is Ellipsis:
                index = (_WHOLE,) * (rank + 1 - len(index)) + index[1:]
            if len(index) == rank and all(type(each) is slice for each in index):
                is_whole = all(each.start is each.stop is each.step is None for each in (*index[:-2], index[-1]))
                return self._sliced(index[-2]) if is_whole else None
        if func is torch.Tensor.index_select and len(args) == 3 and type(args[1]) is int and args[1] == 0:
            return self._reordered(args[2]) if type(args[2]) is torch.Tensor and args[2].numel() else None
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_own = args and not kwargs and type(args[0]) is cls and args[0].is_deferred()
        if is_own and (result := args[0]._in_buffer(func, args)) is not None:
            return result
        return super().__torch_function__(func, types, args, kwargs)

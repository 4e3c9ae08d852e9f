"""Passes the memory of a large result from one training step to the next.

A result has to be an ordinary tensor, so it cannot come from the pool, and malloc maps a large one afresh each time.
But once the caller has dropped a result and its gradient has taken its place, nobody else has that memory. It is then
kept for the same result of the next step.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence

import torch

from .tensors import DTYPES, empty_on_host

_MOST_KEPT = 4
_DTYPES = tuple(DTYPES)


class Spares:
    def __init__(self, on_idle: Callable[[int, int], None]) -> None:
        """`on_idle` gets the address and the size of memory whose contents no longer matter."""
        self._on_idle = on_idle
        self._kept: dict[int, torch.UntypedStorage] = {}  # By their sizes.

    def __call__(self, shape: Sequence[int], strides: Sequence[int], dtype: int) -> torch.Tensor:
        """An ordinary tensor, in kept memory if there is some of just that size."""
        storage = self._kept.pop(torch.Size(shape).numel() * _DTYPES[dtype].itemsize, None)
        if storage is None:
            self.release()
            return empty_on_host(tuple(shape), tuple(strides), _DTYPES[dtype])  # type: ignore[no-any-return]
        return _tensor_on(storage, shape, strides, _DTYPES[dtype])

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """Takes over a dense tensor that nothing else uses. Its memory is kept once the returned alias has died."""
        part = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
        weakref.finalize(part, self._keep, tensor.untyped_storage()).atexit = False
        storage = torch.frombuffer(part, dtype=torch.uint8).untyped_storage()
        return _tensor_on(storage, tensor.shape, tensor.stride(), tensor.dtype)

    def release(self) -> None:
        self._kept.clear()

    def _keep(self, storage: torch.UntypedStorage) -> None:
        if len(self._kept) < _MOST_KEPT:
            self._on_idle(storage.data_ptr(), storage.nbytes())
            self._kept[storage.nbytes()] = storage


def _tensor_on(
    storage: torch.UntypedStorage, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """`data` gives it the version of a new tensor."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides).data

"""Memory for a training step's saved tensors, temporaries and gradients.

These are large and short-lived. In malloc's heap they leave holes that double the process's size, and come back in
small pages, which cost more to map than to fill. Here they lie in huge pages, which each tensor gives back as it dies.
"""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import _native
from .tensors import DTYPES, allocate

_HUGE_PAGE = 2 << 20
_LEAST_BYTES = 1 << 17
_DTYPES = tuple(DTYPES)


def _has_huge_pages() -> bool:
    with contextlib.suppress(OSError):
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return False


_USABLE = _has_huge_pages()


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class _Mapping(mmap.mmap):
    """Hands out its parts in turn."""

    used: int

    def take(self, size: int) -> torch.UntypedStorage:
        part = memoryview(self)[self.used : self.used + size]
        weakref.finalize(part, self.madvise, mmap.MADV_DONTNEED, self.used, _whole_pages(size)).atexit = False
        self.used += _whole_pages(size)
        return torch.frombuffer(part, dtype=torch.uint8).untyped_storage()

    def __call__(self, shape: Sequence[int], strides: Sequence[int], dtype: int) -> torch.Tensor:
        tensor = torch.empty(0, dtype=_DTYPES[dtype], device="cpu")
        return tensor.set_(self.take(torch.Size(shape).numel() * tensor.itemsize), 0, shape, strides)


def _mapping_for(sizes: Sequence[int]) -> _Mapping | None:
    total = sum(_whole_pages(size) for size in sizes if size >= _LEAST_BYTES)
    if not _USABLE or total < 4 * _HUGE_PAGE:
        return None
    try:
        mapping = _Mapping(-1, total + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        mapping.used = -ctypes.addressof(ctypes.c_char.from_buffer(mapping)) % _HUGE_PAGE
        mapping.madvise(mmap.MADV_HUGEPAGE, mapping.used, total // _HUGE_PAGE * _HUGE_PAGE)
    except OSError:  # If memory has run out, PyTorch's allocator says so in the way that scripts expect.
        return None
    return mapping


def run_stage(
    run: _native.Pass, number: int, inputs: list[torch.Tensor], public: Sequence[int], private: Sequence[int]
) -> dict[int, torch.Tensor] | None:
    """Returns the stage's outputs by their buffers. The `public` ones are the model's results, and PyTorch's own."""
    sizes = [*map(run.bytes, private), run.arena_bytes(number)]
    mapping = _mapping_for(sizes)
    *sources, arena = (mapping if mapping is not None and size >= _LEAST_BYTES else allocate for size in sizes)
    outputs = {buffer: run.blank(buffer, allocate) for buffer in public}
    outputs.update((buffer, run.blank(buffer, source)) for buffer, source in zip(private, sources, strict=True))
    return outputs if run.run(number, inputs, outputs, arena) else None


def release_freed_memory() -> None:
    """The heap would keep what a recording has freed, in holes that a plan never fills."""
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)

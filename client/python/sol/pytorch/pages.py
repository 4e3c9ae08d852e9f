"""Memory for a training step's saved tensors, temporaries and gradients.

These are large and short-lived. In malloc's heap they leave holes that double the process's size, and come back in
small pages, which cost more to map than to fill. Here they share one range of huge pages. Free ones stay mapped for the
next step, but the system may take them whenever it is short.
"""

import bisect
import collections
import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Sequence

import torch

from .. import _native
from .offload import Pass
from .tensors import DTYPES, allocate

_HUGE_PAGE = 2 << 20
_LEAST_BYTES = 1 << 17
_SLACK = 1.05
# Pythons that were built on an old system, as conda's are, lack these.
_MAP_NORESERVE = 0x4000
_MADV_FREE = 8
_DTYPES = tuple(DTYPES)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Pool:
    """Takes the first gap that is large enough. It lives as long as a plan or a tensor that uses it."""

    def __init__(self) -> None:
        self._gaps: list[tuple[int, int]] = []  # Their starts and ends, in order.
        self._returned: collections.deque[tuple[int, int]] = collections.deque()  # A tensor may die at any moment.
        self._mapped: set[int] = set()  # The starts of the huge pages that have been used.
        self._in_use = self._most_in_use = 0
        self._lock = threading.Lock()
        size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        with contextlib.suppress(OSError):  # PyTorch's allocator then serves.
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
            self._first = -ctypes.addressof(ctypes.c_char.from_buffer(self._memory)) % _HUGE_PAGE
            self._gaps.append((self._first, size))
            self._memory.madvise(mmap.MADV_HUGEPAGE)

    def __call__(self, shape: Sequence[int], strides: Sequence[int], dtype: int) -> torch.Tensor:
        size = torch.Size(shape).numel() * _DTYPES[dtype].itemsize
        if (start := self._take(length := _rounded_up(size, mmap.PAGESIZE))) is None:
            return torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device="cpu")
        part = memoryview(self._memory)[start : start + size]
        weakref.finalize(part, self._give_back, start, start + length).atexit = False
        storage = torch.frombuffer(part, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=_DTYPES[dtype], device="cpu").set_(storage, 0, shape, strides)

    def release(self) -> None:
        """Unmaps the free pages."""
        with self._lock:
            self._collect()
            self._most_in_use = 0
            self._unmap(len(self._mapped))

    def _take(self, length: int) -> int | None:
        with self._lock:
            self._collect()
            for position, (start, end) in enumerate(self._gaps):
                if end - start >= length:
                    self._gaps[position : position + 1] = [(start + length, end)] if end - start > length else []
                    self._count(start, length)
                    return start
        return None

    def _count(self, start: int, length: int) -> None:
        """Gaps that are too small for what comes must not add to the peak."""
        self._in_use += length
        self._most_in_use = max(self._most_in_use, self._in_use)
        self._mapped.update(range(start - (start - self._first) % _HUGE_PAGE, start + length, _HUGE_PAGE))
        self._unmap(len(self._mapped) - int(self._most_in_use * _SLACK) // _HUGE_PAGE - 1)

    def _unmap(self, count: int) -> None:
        for start, end in self._gaps:
            if count <= 0 or not self._mapped:
                return
            pages = [
                page for page in self._pages_in(start, min(end, max(self._mapped) + _HUGE_PAGE)) if page in self._mapped
            ][:count]
            if pages:
                self._advise(mmap.MADV_DONTNEED, pages[0], pages[-1] + _HUGE_PAGE)
            self._mapped.difference_update(pages)
            count -= len(pages)

    def _give_back(self, start: int, end: int) -> None:
        self._advise(_MADV_FREE, start, end)
        self._returned.append((start, end))

    def _collect(self) -> None:
        gaps = self._gaps
        while self._returned:
            start, end = self._returned.pop()
            self._in_use -= end - start
            low = high = bisect.bisect(gaps, (start, end))
            if high < len(gaps) and gaps[high][0] == end:
                end, high = gaps[high][1], high + 1
            if low > 0 and gaps[low - 1][1] == start:
                start, low = gaps[low - 1][0], low - 1
            gaps[low:high] = [(start, end)]

    def _pages_in(self, start: int, end: int) -> range:
        return range(_rounded_up(start - self._first, _HUGE_PAGE) + self._first, end - _HUGE_PAGE + 1, _HUGE_PAGE)

    def _advise(self, advice: int, start: int, end: int) -> None:
        """Only of whole huge pages, which would otherwise be broken up."""
        if pages := self._pages_in(start, end):
            with contextlib.suppress(OSError):  # Locked memory cannot be given back.
                self._memory.madvise(advice, pages[0], len(pages) * _HUGE_PAGE)


_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


def shared_pool() -> Pool:
    """A forked child has its own, since a thread of its parent's may have held the lock."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), Pool())


def release_freed_memory() -> None:
    """A recording uses the heap and a plan the pool, and neither can use what the other has freed."""
    release_pool()
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def release_pool() -> None:
    if (pool := _pools.get(os.getpid())) is not None:
        pool.release()


# Or the next step would copy, in small pages, all that it shares with a DataLoader's workers.
os.register_at_fork(before=release_pool)


def run_stage(
    run: Pass,
    number: int,
    inputs: list[torch.Tensor],
    public: Sequence[int],
    private: Sequence[int],
) -> dict[int, torch.Tensor] | None:
    """Returns the stage's outputs by their buffers. The `public` ones are the model's results, and PyTorch's own."""
    if not isinstance(run, _native.Pass):
        made = run.run(number, inputs, private)
        return None if made is None else dict(zip(run.outputs_of(number), made, strict=True))
    pool = shared_pool()
    outputs = {buffer: run.blank(buffer, allocate) for buffer in public}
    outputs.update((b, run.blank(b, pool if run.bytes(b) >= _LEAST_BYTES else allocate)) for b in private)
    return (
        outputs
        if run.run(number, inputs, outputs, pool if run.arena_bytes(number) >= _LEAST_BYTES else allocate)
        else None
    )

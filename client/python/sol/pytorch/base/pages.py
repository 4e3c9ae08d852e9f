"""A memory pool for a training step's saved tensors, temporaries and gradients.

These are large and short-lived. In malloc's heap they leave holes that double the process's size, and come back in
small pages, which cost more to map than to fill. Here they share one range of huge pages. Free pages stay mapped for
the next step, but the system may reclaim them under memory pressure (MADV_FREE).

Tensors leave holes here too. When a new one fits none of them, their pages are moved to its addresses. So the holes add
nothing to the peak, and a step has no page faults, each of which clears 2 MB and in a virtual machine may ask the host.
"""

import bisect
import collections
import contextlib
import ctypes
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch

from sol import _native

from .spares import Spares
from .tensors import DTYPES

_HUGE_PAGE = 2 << 20
_LEAST_BYTES = 1 << 17
_SLACK = 1.05
# Pythons that were built on an old system, as conda's are, lack these.
_MAP_NORESERVE = 0x4000
_MADV_FREE = 8
# MREMAP_MAYMOVE, MREMAP_FIXED and MREMAP_DONTUNMAP, which Linux has had since 5.7.
_MOVE_ONLY_PAGES = 1 | 2 | 4
# Each page that moves may become a mapping of its own, and by default a process can have 65,530 of those.
_MOST_MOVED_PAGES = 16384
_DTYPES = tuple(DTYPES)
_LIBC = ctypes.CDLL(None)
_mremap = ctypes.PYFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
)(("mremap", _LIBC))


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _mark_idle(address: int, size: int) -> None:
    """Lets the system reclaim the whole huge pages in that range."""
    start = _rounded_up(address, _HUGE_PAGE)
    if (length := (address + size - start) // _HUGE_PAGE * _HUGE_PAGE) > 0:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_FREE)


class Pool:
    """A first-fit allocator over one mapping. It lives as long as a plan or a tensor that uses it."""

    def __init__(self) -> None:
        self.spares = Spares(_mark_idle)
        self._gaps: list[tuple[int, int]] = []  # Their starts and ends, in order.
        self._returned: collections.deque[tuple[int, int]] = collections.deque()  # A tensor may die at any moment.
        self._mapped: set[int] = set()  # The starts of the huge pages that have been used.
        self._moved: set[int] = set()  # Those that a move has split off the mapping.
        self._in_use = self._most_in_use = 0
        self._lock = threading.Lock()
        size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        with contextlib.suppress(OSError):  # PyTorch's allocator then serves.
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
            self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            self._first = -self._address % _HUGE_PAGE
            self._gaps.append((self._first, size))
            self._memory.madvise(mmap.MADV_HUGEPAGE)

    def __call__(self, shape: Sequence[int], strides: Sequence[int], dtype: int) -> torch.Tensor:
        size = torch.Size(shape).numel() * _DTYPES[dtype].itemsize
        if (start := self._take(length := _rounded_up(size, mmap.PAGESIZE))) is None:
            return torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device="cpu")
        part = memoryview(self._memory)[start : start + size]
        weakref.finalize(part, self._give_back, start, start + length).atexit = False
        return torch.frombuffer(part, dtype=_DTYPES[dtype]).as_strided_(shape, strides)

    def release(self) -> None:
        """Unmaps the free pages."""
        self.spares.release()
        with self._lock:
            self._collect()
            self._most_in_use = 0
            for start, end in self._gaps:
                self._unmap(start, end)
            self._mapped.difference_update([*self._free_pages()])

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
        """Counts an allocation, and gives it free pages from elsewhere if new ones would add to the peak."""
        self._in_use += length
        self._most_in_use = max(self._most_in_use, self._in_use)
        pages = range(start - (start - self._first) % _HUGE_PAGE, start + length, _HUGE_PAGE)
        new = [page for page in pages if page not in self._mapped]
        self._mapped.update(new)
        excess = len(self._mapped) - int(self._most_in_use * _SLACK) // _HUGE_PAGE - 1
        for free in [*itertools.islice(self._free_pages(), max(excess, 0))]:
            if not (new and self._move(free, new.pop())):
                self._unmap(free, free + _HUGE_PAGE)
            self._mapped.remove(free)

    def _free_pages(self) -> Iterator[int]:
        """Those that are mapped, and that no tensor has a part of. The highest, which are needed last, come first."""
        limit = max(self._mapped, default=0) + _HUGE_PAGE
        for start, end in reversed(self._gaps):
            yield from (page for page in reversed(self._pages_in(start, min(end, limit))) if page in self._mapped)

    def _move(self, source: int, target: int) -> bool:
        """Moves a page's memory. Both addresses stay valid. Older kernels cannot move a range of several mappings."""
        if len(self._moved) >= _MOST_MOVED_PAGES and not {source, target} <= self._moved:
            return False
        self._moved.update((source, target))
        there = self._address + target
        return bool(_mremap(self._address + source, _HUGE_PAGE, _HUGE_PAGE, _MOVE_ONLY_PAGES, there) == there)

    def _give_back(self, start: int, end: int) -> None:
        _mark_idle(self._address + start, end - start)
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

    def _unmap(self, start: int, end: int) -> None:
        """Unmaps whole huge pages only, since a partial range would split them."""
        if pages := self._pages_in(start, end):
            with contextlib.suppress(OSError):  # Locked memory cannot be given back.
                self._memory.madvise(mmap.MADV_DONTNEED, pages[0], len(pages) * _HUGE_PAGE)


_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


def shared_pool() -> Pool:
    """This process's pool. A forked child gets its own, since a thread of the parent may have held the lock."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), Pool())


def release_freed_memory() -> None:
    """Returns free memory to the system. Recordings use the heap and plans the pool, so neither reuses the other's."""
    release_pool()
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        _LIBC.malloc_trim(0)


def release_pool() -> None:
    if (pool := _pools.get(os.getpid())) is not None:
        pool.release()


# Otherwise copy-on-write would make the next step copy, in small pages, all that it shares with DataLoader workers.
os.register_at_fork(before=release_pool)


def run_stage(
    run: _native.Execution,
    number: int,
    inputs: list[torch.Tensor],
    private: Sequence[int],
    given: dict[int, torch.Tensor] | None = None,
) -> dict[int, torch.Tensor] | None:
    """Returns the stage's outputs by their buffers, or None if a check fails.

    The model never sees the `private` ones, so they are allocated from the pool, or stay on the plan's device.
    """
    given = dict(given or {})
    if not run.is_on_host:
        return run.run(number, inputs, given, set(private), None)
    pool = shared_pool()
    given |= {buffer: run.blank(buffer, pool) for buffer in private if run.bytes(buffer) >= _LEAST_BYTES}
    return run.run(number, inputs, given, set(), pool if run.arena_bytes(number) >= _LEAST_BYTES else None)

"""Takes a checkpoint's pages out of the resident memory, once plans read only what has been packed from them.

They stay in the system's cache of files, and come back by themselves if anything reads the weights again.
"""

import bisect
import ctypes
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

import torch

_LIBC = ctypes.PyDLL(None)  # It keeps the GIL.
_LEAST_BYTES = 32 << 20
# A mapping of a file, with its addresses, and how much of it the process has changed.
_MAPPING = re.compile(
    rb"^(\w+)-(\w+) \S+ \w+ (?!00:0[01] )\S+ [1-9]\d* .*\n"
    rb"(?:[A-Z].*\n)*?Anonymous: +(\d+) kB\n(?:[A-Z].*\n)*?Swap: +(\d+) kB",
    re.MULTILINE,
)


def release_mapped(weights: Iterable[torch.Tensor]) -> None:
    """A mapping that has been written to keeps all its pages, since the changed ones exist nowhere else."""
    # PyTorch's own memory can be resized, and a mapping cannot.
    mapped = [tensor for tensor in weights if tensor.is_cpu and not tensor.untyped_storage().resizable()]
    if sum(tensor.nbytes for tensor in mapped) < _LEAST_BYTES:
        return
    addresses = sorted(tensor.data_ptr() for tensor in mapped)
    vectors = sorted(
        (t.data_ptr(), t.nbytes) for t in mapped if t.ndim <= 1 and t.is_contiguous() and t.nbytes < _LEAST_BYTES
    )
    for found in _MAPPING.finditer(Path("/proc/self/smaps").read_bytes()):
        start, end = int(found[1], 16), int(found[2], 16)
        has_weights = bisect.bisect_left(addresses, start) < bisect.bisect_left(addresses, end)
        if has_weights and found[3] == found[4] == b"0":
            _release(start, end, [vector for vector in vectors if start <= vector[0] < end])


def _release(start: int, end: int, vectors: list[tuple[int, int]]) -> None:
    """Each call reads the vectors, and one fault may map megabytes around it. So they stay mapped, in small pages."""
    _advise(start, end, mmap.MADV_NOHUGEPAGE)
    _advise(start, end, mmap.MADV_DONTNEED)
    for address, size in vectors:
        ctypes.string_at(address, size)
    for address, size in [*vectors, (end, 0)]:
        _advise(start, address - address % mmap.PAGESIZE, mmap.MADV_DONTNEED)
        start = max(start, address + size + -(address + size) % mmap.PAGESIZE)


def _advise(start: int, end: int, advice: int) -> None:
    if start < end:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)

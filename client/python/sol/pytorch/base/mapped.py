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
    advise = ctypes.PyDLL(None).madvise  # It keeps the GIL.
    for found in _MAPPING.finditer(Path("/proc/self/smaps").read_bytes()):
        start, end = int(found[1], 16), int(found[2], 16)
        has_weights = bisect.bisect_left(addresses, start) < bisect.bisect_left(addresses, end)
        if has_weights and found[3] == found[4] == b"0":
            advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)

"""Reports an index that is out of range on a GPU, without waiting for the GPU.

Each stream has a flag there that says whether all indices so far have been in range. Plans read and update it, and once
it is false they change nothing that lasts, and their results are NaN. A copy of it reaches the host in its own time.
"""

import atexit
import ctypes
import os

import torch

from .modes import is_capturing

_STREAMS = 256  # More than PyTorch has. Any beyond share flags.
_SPACING = 16  # Kernels want their tensors aligned.


class IndexFlags:
    """One GPU's flags. All are allocated at once, since pinned memory cannot be while a graph is being captured."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        with torch.inference_mode(False):
            self._flags = torch.ones(_STREAMS, _SPACING, dtype=torch.bool, device=gpu)
            self._copies = torch.ones(_STREAMS, dtype=torch.bool, device="cpu", pin_memory=True)
        torch.cuda.current_stream(gpu).synchronize()
        self._address = self._copies.data_ptr()
        self._by_stream: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def current(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The current stream's flag, and the place on the host that it is to be copied to."""
        stream = torch._C._cuda_getCurrentRawStream(self._gpu.index)
        if (pair := self._by_stream.get(stream)) is None:
            slot = len(self._by_stream) % _STREAMS
            with torch.inference_mode(False):
                pair = self._by_stream[stream] = self._flags[slot, 0].data, self._copies[slot].data
        return pair

    def require_in_range(self) -> None:
        if 0 not in ctypes.string_at(self._address, _STREAMS) or is_capturing():
            return
        torch.cuda.synchronize(self._gpu)
        self._flags.fill_(True)
        self._copies.fill_(True)
        torch.cuda.synchronize(self._gpu)
        raise IndexError(
            f"an index was out of range in an earlier call on {self._gpu}, such as a token of an embedding or a class"
            " of a loss; the results since have been NaN, and CUDA_LAUNCH_BLOCKING=1 shows the call"
        )


of_gpus: dict[torch.device, IndexFlags] = {}
os.register_at_fork(after_in_child=of_gpus.clear)


def can_flag(gpu: torch.device | None) -> bool:
    """If not, the host waits for each check."""
    return gpu is not None and gpu.type == "cuda" and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1"


def flags_of(gpu: torch.device) -> IndexFlags:
    return of_gpus.get(gpu) or of_gpus.setdefault(gpu, IndexFlags(gpu))


def require_indices_in_range() -> None:
    """Raises IndexError if word of a bad index has reached the host."""
    for flags in tuple(of_gpus.values()):
        flags.require_in_range()


atexit.register(require_indices_in_range)

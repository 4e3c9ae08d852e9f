"""Plans for tensors that PyTorch has on a GPU, behind the same calls as those on the host."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from .. import _native
from .._config import Placement, config
from ..device import local_placement
from .tensors import DTYPES

# The plugin, and DLPack's number, for each kind of GPU. Under ROCm, PyTorch calls AMD's cards "cuda" too.
_KINDS = {"cuda": ("amd", 10) if torch.version.hip else ("nvidia", 2), "xpu": ("intel", 14)}


def _index_of(device: torch.device) -> int:
    """PyTorch passes over some of Intel's cards, such as the processor's own beside a discrete one."""
    if device.type == "cuda":
        return device.index
    uuids = [uuid.replace("-", "") for *_, uuid in _native.local_devices("intel") or ()]
    own = str(torch.xpu.get_device_properties(device).uuid).replace("-", "")
    if any(uuids) and own not in uuids:
        raise _native.Error(f"Level Zero does not list {device}")
    return uuids.index(own) if own in uuids else 0


def placement_of(device: torch.device) -> Placement:
    """It has the compiler options of sol.device.set, if that has chosen a card of the same vendor."""
    chosen, family = config.planning.placement, _KINDS[device.type][0]
    options = chosen.options if chosen.device.partition(":")[0] == family else ""
    return local_placement(family, _index_of(device))._replace(options=options, offloads=False, in_place=True)


@functools.cache
def _lender_for(device: torch.device) -> _native.Lender:
    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        # Pinned memory may change before a copy that does not block has read it.
        return tensor.detach().to(device, non_blocking=tensor.dim() == 0 and not tensor.is_pinned(), copy=True)

    def idle_queue() -> int:
        (stream := torch.xpu.current_stream(device)).synchronize()
        return int(stream.sycl_queue)

    allocator, kind = _native.Allocator(empty, tuple(DTYPES)), _KINDS[device.type][1]
    if device.type == "xpu":  # Releases differ in how DLPack counts these. The guards know a tensor's device.
        return _native.Lender((kind, -1), allocator, bring, idle_queue)
    stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
    return _native.Lender((kind, device.index), allocator, bring, stream)


class InPlacePass:
    """One call's way through the stages of a plan."""

    def __init__(self, plan: _native.InPlace, stay: _native.Stay) -> None:
        self._plan, self._stay = plan, stay

    @property
    def timings(self) -> list[_native.Timing] | None:
        return self._stay.timings

    @timings.setter
    def timings(self, timings: list[_native.Timing] | None) -> None:
        self._stay.timings = timings

    def fits(self, buffer: int, tensor: torch.Tensor) -> bool:
        return self._stay.fits(buffer, tensor)

    def blank(self, buffer: int, _allocator: _native.Allocator) -> Any:
        return self._stay.blank(buffer)

    def outputs_of(self, stage: int) -> list[int]:
        return self._plan.stages[stage].outputs

    def run(self, stage: int, inputs: list[torch.Tensor], _staying: Collection[int]) -> list[torch.Tensor] | None:
        return self._stay.run(stage, inputs)


class InPlaceRunner:
    """What the executable itself is on the host."""

    def __init__(self, plan: _native.InPlace, device: torch.device, guests: set[int]) -> None:
        """`guests` are the positions of the inputs that are on the host, and are copied in each call."""
        self._plan, self._lender, self._guests = plan, _lender_for(device), guests
        self.prepared_from = plan.prepared_from

    def begin(self, inputs: list[Any]) -> InPlacePass | None:
        stay = self._plan.stay(inputs, self._lender, self._guests)
        return None if stay is None else InPlacePass(self._plan, stay)

    def prepare(self, inputs: list[Any], versions: dict[int, int], shelf: _native.Shelf) -> _native.Prepared | None:
        stay = self._plan.stay(inputs, self._lender, self._guests)
        return None if stay is None else stay.prepare(inputs, versions, shelf)

    def run(self, inputs: list[Any], _allocate: Any, prepared: _native.Prepared | None = None) -> list[Any] | None:
        stay = self._plan.stay(inputs, self._lender, self._guests)
        return None if stay is None else stay.run(0, inputs, prepared)

    def profile(
        self, inputs: list[Any], _allocate: Any, prepared: _native.Prepared | None = None
    ) -> list[_native.Timing]:
        if (stay := self._plan.stay(inputs, self._lender, self._guests)) is None:
            raise _native.Error("the plan does not hold for these inputs")
        stay.timings = []
        stay.run(0, inputs, prepared)
        return stay.timings or []

"""Tells the executor how PyTorch makes tensors and where it keeps them, for plans that run on a device."""

import functools

import torch

from sol import _native
from sol._core.config import Placement, config
from sol._core.devices import local_placement
from sol.pytorch.base.resident import DeviceTensor, for_plan
from sol.pytorch.base.tensors import DTYPES, empty_on_host

# The plugin, and DLPack's number, for each kind of GPU. Under ROCm, PyTorch calls AMD's GPUs "cuda" too.
_KINDS = {"cuda": ("amd", 10) if torch.version.hip else ("nvidia", 2), "xpu": ("intel", 14)}


def _index_of(device: torch.device) -> int:
    """The runtime's index for a device. PyTorch skips some Intel GPUs, such as an integrated one beside a discrete."""
    if device.type == "cuda":
        return device.index
    uuids = [each.uuid.replace("-", "") for each in _native.local_devices("intel") or ()]
    own = str(torch.xpu.get_device_properties(device).uuid).replace("-", "")
    if any(uuids) and own not in uuids:
        raise _native.Error(f"Level Zero does not list {device}")
    return uuids.index(own) if own in uuids else 0


def placement_of(device: torch.device) -> Placement:
    """The placement for a GPU tensor. It keeps sol.device.set's compiler options if the vendor is the same."""
    chosen, family = config.planning.placement, _KINDS[device.type][0]
    options = chosen.options if chosen.device.partition(":")[0] == family else ""
    return local_placement(family, _index_of(device))._replace(options=options, offloads=False, zero_copy=True)


def zero_copy_allocator(device: torch.device, host_inputs: set[int]) -> _native.Allocator:
    """For tensors that PyTorch has on a GPU. The inputs at the positions `host_inputs` are copied in each call."""

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        # Pinned memory may change before a copy that does not block has read it.
        return tensor.detach().to(device, non_blocking=tensor.dim() == 0 and not tensor.is_pinned(), copy=True)

    def idle_queue() -> int:
        (stream := torch.xpu.current_stream(device)).synchronize()
        return int(stream.sycl_queue)

    kind = _KINDS[device.type][1]
    if device.type == "xpu":  # Releases differ in how DLPack counts these. The guards know a tensor's device.
        zero_copy = _native.ZeroCopy((kind, -1), bring, idle_queue, host_inputs)
    else:
        stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
        zero_copy = _native.ZeroCopy((kind, device.index), bring, stream, host_inputs)
    return _native.Allocator(empty, tuple(DTYPES), zero_copy=zero_copy)


def offloading_allocator(resident: set[int]) -> _native.Allocator:
    """For tensors on the host that are copied to a device. The outputs in the buffers `resident` stay there."""
    return _native.Allocator(
        empty_on_host, tuple(DTYPES), residency=_native.Residency(DeviceTensor, for_plan, resident)
    )

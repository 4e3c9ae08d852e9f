"""Tells the executor how PyTorch makes tensors and where it keeps them, for plans that run on a device."""

import functools
from typing import Any

import torch

from sol import _native
from sol._core.config import Placement, config
from sol._core.devices import local_placement
from sol.pytorch.base.resident import DeviceTensor, for_plan
from sol.pytorch.base.tensors import DTYPES, empty_on_host

from .cuda_graphs import StageGraphs

# The plugin, and DLPack's number, for each kind of GPU. Under ROCm, PyTorch calls AMD's GPUs "cuda" too.
_KINDS = {"cuda": ("amd", 10) if torch.version.hip else ("nvidia", 2), "xpu": ("intel", 14)}
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def _index_of(device: torch.device) -> int:
    """The runtime's index for a device. PyTorch skips some Intel GPUs, such as an integrated one beside a discrete."""
    if device.type == "cuda":
        return device.index
    uuids = [each.uuid.replace("-", "") for each in _native.local_devices("intel") or ()]
    own = str(torch.xpu.get_device_properties(device).uuid).replace("-", "")
    if any(uuids) and own not in uuids:
        raise _native.Error(f"Level Zero does not list {device}")
    return uuids.index(own) if own in uuids else 0


def _generation_of(device: torch.device) -> str:
    if device.type != "cuda":
        return ""
    about = torch.cuda.get_device_properties(device)
    return (
        f"amd:{about.gcnArchName.partition(':')[0]}" if torch.version.hip else f"nvidia:sm_{about.major}{about.minor}"
    )


def placement_of(device: torch.device) -> Placement:
    """The placement for a GPU tensor. It keeps sol.device.set's compiler options if the vendor is the same."""
    chosen, family = config.planning.placement, _KINDS[device.type][0]
    options = chosen.options if chosen.device.partition(":")[0] == family else ""
    local = local_placement(family, _index_of(device))
    return local._replace(options=options, offloads=False, zero_copy=True, generation=_generation_of(device))


def zero_copy_allocator(device: torch.device, host_inputs: set[int], stages: int) -> _native.Allocator:
    """For tensors that PyTorch has on a GPU. The inputs at the positions `host_inputs` are copied in each call."""

    is_cuda, index = device.type == "cuda", device.index

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if is_cuda and torch._C._cuda_getDevice() == index:
            return _empty_on_current_gpu(shape, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu and tensor.dim() == 0:  # A kernel's argument needs no copy from the host.
            return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
        return tensor.detach().to(device, copy=True)

    def idle_queue() -> int:
        (stream := torch.xpu.current_stream(device)).synchronize()
        return int(stream.sycl_queue)

    kind = _KINDS[device.type][1]
    if device.type == "xpu":
        zero_copy = _native.ZeroCopy((kind, device.index), bring, idle_queue, host_inputs, {}, True)
    else:
        stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
        graphs: dict[int, Any] = {stage: StageGraphs(device) for stage in range(stages)}
        zero_copy = _native.ZeroCopy((kind, device.index), bring, stream, host_inputs, graphs, False)
    return _native.Allocator(empty, tuple(DTYPES), zero_copy=zero_copy)


def offloading_allocator(resident: set[int]) -> _native.Allocator:
    """For tensors on the host that are copied to a device. The outputs in the buffers `resident` stay there."""
    return _native.Allocator(
        empty_on_host, tuple(DTYPES), residency=_native.Residency(DeviceTensor, for_plan, resident)
    )

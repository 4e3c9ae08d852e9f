"""Imported first, in a process that has preloaded the test driver, it makes PyTorch's CUDA tensors work without a GPU.

Their memory, allocator, streams, autograd and DLPack are PyTorch's own. Its CPU kernels stand in, on copies.
"""

import functools
import time
import warnings

import torch
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves, tree_map

from sol._native import call_unwatched
from sol.pytorch.guards.interception import observing

aten = torch.ops.aten
delay = 0.0  # Seconds that each kernel takes more.
_KEPT = {"empty", "empty_strided", "resize_", "set_", "view", "as_strided", "_reshape_alias", "unfold", "record_stream"}
_KEPT |= {"view_as_real", "view_as_complex", "is_pinned", "is_set_to", "_has_compatible_shallow_copy_type"}
_ALSO_REPLACED = {"aten::copy_", "aten::convolution", "aten::convolution_backward", "aten::native_dropout"}
_library = torch.library.Library("aten", "IMPL")
_true_copy = torch.library.get_kernel(aten.copy_.default, "CUDA")


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _move(target, source):
    _true_copy.call_boxed(torch._C.DispatchKeySet(DispatchKey.CUDA), target, source)


def _on_cpu(operator):
    def kernel(*args, **kwargs):
        if delay and operator is not aten.copy_.default:
            time.sleep(delay)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = [t.device for t in tensors if t.is_cuda] or [torch.device(kwargs["device"])]
        mixes = any(word in operator.name() for word in ("copy_", "index"))
        if not mixes and any(t.device != devices[0] and (t.is_cuda or t.dim() > 0) for t in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices[0]} and another")
        storages, twins = {}, []

        def down(value):
            if not isinstance(value, torch.Tensor) or not value.is_cuda:
                return torch.device("cpu") if isinstance(value, torch.device) else value
            if (key := value.untyped_storage()._cdata) not in storages:
                storages[key] = torch.empty(value.untyped_storage().nbytes(), dtype=torch.uint8, device="cpu")
                _move(storages[key], _bytes_of(value))
            twin = torch.empty(0, dtype=value.dtype, device="cpu")
            twin.set_(
                storages[key].untyped_storage().clone() if not value.numel() else storages[key].untyped_storage(),
                value.storage_offset(),
                value.shape,
                value.stride(),
            )
            twin = torch._neg_view(twin) if value.is_neg() else twin
            twins.append((value, twin))
            return twin

        def up(value):
            if not isinstance(value, torch.Tensor) or any(value is tensor for tensor in tensors):
                return value
            if (own := next((tensor for tensor, twin in twins if twin is value), None)) is not None:
                return own
            own = torch.empty(0, dtype=value.dtype, device=devices[0])
            memory = torch.empty(value.untyped_storage().nbytes(), dtype=torch.uint8, device=devices[0])
            _move(memory, _bytes_of(value))
            return own.set_(memory.untyped_storage(), value.storage_offset(), value.shape, value.stride())

        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            # A number that stood for a tensor arrives as the number, which only a choice among overloads takes.
            takes_number = any(
                str(a.type) == "Tensor" and not torch.is_tensor(v)
                for a, v in zip(operator._schema.arguments, args, strict=False)
            )
            results = (operator.overloadpacket if takes_number else operator)(
                *tree_map(down, args), **tree_map(down, kwargs)
            )
            for tensor, twin in twins if operator._schema.is_mutable or "batch_norm" in operator.name() else ():
                if tensor.shape != twin.shape:
                    tensor.resize_(twin.shape).as_strided_(twin.shape, twin.stride())
                _move(_bytes_of(tensor), _bytes_of(twin))
            return tree_map(up, results)

    def unseen(*args, **kwargs):
        """SOL must not take it for the model's Python."""
        with observing(None):
            return kernel(*args, **kwargs)

    return functools.partial(call_unwatched, unseen)


def _replace_kernels():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        own = name.startswith("aten::") and has(name, "CUDA") and has(name, "CPU") and packet not in _KEPT
        own |= packet.startswith("_foreach_") and has(name, "CUDA")  # On the CPU, these are loops over other kernels.
        if own or name in _ALSO_REPLACED:
            _library.impl(name, _on_cpu(getattr(getattr(aten, packet), overload or "default")), "CUDA")


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _replace_kernels()
torch.backends.cudnn.enabled = False
for fused in (
    torch.backends.cuda.enable_flash_sdp,
    torch.backends.cuda.enable_mem_efficient_sdp,
    torch.backends.cuda.enable_cudnn_sdp,
):
    fused(False)

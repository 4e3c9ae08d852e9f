"""Imported first, in a process that has preloaded the test driver, it makes PyTorch's CUDA tensors work without a GPU.

Their memory, allocator, streams, autograd and DLPack are PyTorch's own. Its CPU kernels stand in, on copies. While a
stream is captured they are queued instead, and later work on the card's own memory.
"""

import contextlib
import ctypes
import functools
import time
import warnings

import torch
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from sol._native import call_unwatched
from sol.pytorch.guards.interception import observing

aten = torch.ops.aten
delay = 0.0  # Seconds that each kernel takes more.
_KEPT = {"empty", "empty_strided", "resize_", "set_", "view", "as_strided", "_reshape_alias", "unfold", "record_stream"}
_KEPT |= {"view_as_real", "view_as_complex", "is_pinned", "is_set_to", "_has_compatible_shallow_copy_type"}
_ALSO_REPLACED = {"aten::copy_", "aten::convolution", "aten::convolution_backward", "aten::native_dropout"}
_callbacks = []
_library = torch.library.Library("aten", "IMPL")
_true_copy = torch.library.get_kernel(aten.copy_.default, "CUDA")


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@contextlib.contextmanager
def _unreported():
    """A stand-in's own waits must not count for torch.cuda.set_sync_debug_mode."""
    mode = torch._C._cuda_get_sync_debug_mode()
    torch._C._cuda_set_sync_debug_mode(0)
    try:
        yield
    finally:
        torch._C._cuda_set_sync_debug_mode(mode)


def _move(target, source, non_blocking=False):
    _true_copy.call_boxed(torch._C.DispatchKeySet(DispatchKey.CUDA), target, source, non_blocking)


def _in_place_on_host(tensor):
    """A CPU tensor at the same address. The driver lets the host touch it only while a stream runs."""
    if not isinstance(tensor, torch.Tensor) or not tensor.is_cuda:
        return torch.device("cpu") if isinstance(tensor, torch.device) else tensor
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return twin.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _queued(operator, args, kwargs):
    """A first run on zeros shows what the results look like. Like a real kernel, the queued one keeps nothing alive."""
    given = tree_leaves((args, kwargs))
    twins = tree_map(_in_place_on_host, (args, kwargs))
    blanks = tree_map_only(torch.Tensor, torch.zeros_like, twins)

    def result_for(blank):
        own = [tensor for tensor, other in zip(given, tree_leaves(blanks), strict=True) if other is blank]
        return own[0] if own else torch.empty_strided(blank.shape, blank.stride(), dtype=blank.dtype, device="cuda")

    results = tree_map_only(torch.Tensor, result_for, operator(*blanks[0], **blanks[1]))
    places = tree_leaves(tree_map(_in_place_on_host, results))

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def run(_):
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            for place, value in zip(places, tree_leaves(operator(*twins[0], **twins[1])), strict=True):
                if place is not None:
                    place.copy_(value)

    _callbacks.append(run)
    ctypes.CDLL(None).cudaLaunchHostFunc(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), run, None)
    return results


def _on_cpu(operator):
    def kernel(*args, **kwargs):
        if delay and operator is not aten.copy_.default:
            time.sleep(delay)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = [t.device for t in tensors if t.is_cuda] or [torch.device(kwargs["device"])]
        mixes = any(word in operator.name() for word in ("copy_", "index"))
        if not mixes and any(t.device != devices[0] and (t.is_cuda or t.dim() > 0) for t in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices[0]} and another")
        crosses = operator is aten.copy_.default and args[0].is_cuda != args[1].is_cuda
        if crosses and args[2:] == (True,) and args[0].is_cpu and args[0].is_pinned():
            return _move(*args) or args[0]
        if torch._C._cuda_get_sync_debug_mode() and (crosses or operator is aten._local_scalar_dense.default):
            raise RuntimeError(f"{operator} waits for the GPU, or copies from the host")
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

        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView(), _unreported():
            # A number that stood for a tensor arrives as the number, which only a choice among overloads takes.
            takes_number = any(
                str(a.type) == "Tensor" and not torch.is_tensor(v)
                for a, v in zip(operator._schema.arguments, args, strict=False)
            )
            function = operator.overloadpacket if takes_number else operator
            if torch.cuda.is_current_stream_capturing() and not crosses:
                return _queued(function, args, kwargs)
            results = function(*tree_map(down, args), **tree_map(down, kwargs))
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


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_at(handle):
    """Despite its name, this function of PyTorch's leaves the handle alone."""
    return torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr(_new_capsule(handle, None, None))


def _called_back(function):
    """Sets the pointer of that name in tests/fakes/drivers/libtorch.cpp."""
    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)(torch.no_grad()(function)))
    pointer = ctypes.c_void_p.in_dll(ctypes.CDLL(None), function.__name__)
    pointer.value = ctypes.cast(_callbacks[-1], ctypes.c_void_p).value


@_called_back
def fake_matmul(*handles):
    result, a, b, *bias = map(_tensor_at, filter(None, handles))
    result.copy_(torch.addmm(*bias, a, b) if bias else a.to(result.dtype) @ b.to(result.dtype))
    return 0


@_called_back
def fake_convolution_backward(tensors, lists, numbers, results):
    def array(address, count, kind=ctypes.c_int64):
        return list((kind * count).from_address(address))

    rank, transposed, groups = array(numbers, 3)
    *window, wanted = array(lists, 5)
    strides, padding, dilations, output_padding = (array(address, rank) for address in window)
    mask = list(map(bool, array(wanted, 3, ctypes.c_int32)))
    gradients = aten.convolution_backward(
        *map(_tensor_at, array(tensors, 3)),
        None,
        strides,
        padding,
        dilations,
        bool(transposed),
        output_padding,
        groups,
        mask,
    )
    for place, gradient in zip(array(results, 2), gradients, strict=False):
        if gradient is not None:
            handle = _open_capsule(torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(gradient), None)
            ctypes.c_void_p.from_address(place).value = handle
    return 0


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

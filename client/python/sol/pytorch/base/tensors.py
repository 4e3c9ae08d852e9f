"""What SOL needs to know about a tensor's type and memory."""

import math
from collections.abc import Callable, Sequence

import torch

from sol import _native

# Maps PyTorch's dtypes to their names in the IR, in the order of their numbers.
DTYPES: dict[torch.dtype, str] = {getattr(torch, name): short for short, name in _native.dtypes.items()}
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# Older releases of PyTorch have named dimensions, which kernels would neither check nor pass on.
has_names: Callable[[torch.Tensor], bool] = getattr(torch.Tensor, "has_names", lambda _tensor: False)


def obstacle_in(tensor: torch.Tensor) -> str | None:
    """Why no kernel can read the tensor. None if one can."""
    if tensor.dtype not in DTYPES:
        return f"tensors of {tensor.dtype} are not supported"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return "sparse, nested and lazily negated tensors are not supported"
    return "named tensors are not supported" if has_names(tensor) else None


def storage_of(tensor: torch.Tensor) -> int:
    """An id that is the same for tensors that share memory, while they live."""
    return torch._C.TensorBase.untyped_storage(tensor)._cdata if tensor.layout == torch.strided else id(tensor)


def exact_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions in memory order, outermost first. The order also reproduces the strides of size-1 dimensions."""
    return sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))


def fills(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    """Whether the elements fill a block of memory in that order, with no gap and no overlap."""
    expected = 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != expected:
            return math.prod(shape) == 0
        expected *= shape[axis]
    return True


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The order in which the tensor is dense, preferring row-major. None if it has gaps or overlaps."""
    if fills(shape, strides, range(len(shape))):
        return list(range(len(shape)))
    order = exact_order(shape, strides)
    return order if fills(shape, strides, order) else None


def span_of(tensor: torch.Tensor) -> int:
    """The number of memory elements from the tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def may_repeat_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two indices may address one element, as in an expanded tensor or in sliding windows."""
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=False)):
        if size > 1 and stride < span:
            return 0 not in shape
        span += (size - 1) * stride
    return False


def overlapping(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The positions of the tensors whose memory overlaps another's, or that may overlap themselves."""
    spans = []
    found: set[int] = set()
    for position, tensor in enumerate(tensors):
        if tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0:
            spans.append((tensor.data_ptr(), tensor.data_ptr() + span_of(tensor) * tensor.itemsize, position))
            if not tensor.is_contiguous() and may_repeat_elements(tensor.shape, tensor.stride()):
                found.add(position)
    furthest = (0, 0)
    for start, end, position in sorted(spans):
        if start < furthest[0]:
            found |= {position, furthest[1]}
        furthest = max(furthest, (end, position))
    return found


# This one bypasses the dispatcher, which takes longer than a small model does.
empty_on_host = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
allocate = _native.Allocator(empty_on_host, tuple(DTYPES))


def size_carrier(*sizes: int) -> torch.Tensor:
    """Integers enter and leave a plan as the shape of a tensor that has no elements."""
    return torch.empty((*sizes, 0), dtype=torch.bool, device="cpu")

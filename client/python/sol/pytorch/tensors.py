"""What SOL needs to know about a tensor, and what it refuses."""

import torch

DTYPES = {torch.bool: "bool", torch.uint8: "u8", torch.int32: "i32", torch.int64: "i64", torch.float32: "f32"}
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_BY_NUMBER = tuple(DTYPES)  # As in graph.capnp.


class Unsupported(Exception):
    """SOL cannot vouch for a call. The text says why, for the user."""


def describe(tensor: torch.Tensor) -> dict[str, object]:
    if type(tensor) not in PLAIN_TYPES:
        raise Unsupported(f"tensors of class {type(tensor).__name__} are not supported")
    if not tensor.is_cpu:
        raise Unsupported(f"tensors on the device {tensor.device} are not supported")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unsupported("sparse, nested and lazily negated tensors are not supported")
    if tensor.dtype not in DTYPES:
        raise Unsupported(f"tensors of {tensor.dtype} are not supported")
    return {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape)}


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions as they lie in memory, outermost first."""
    axes = list(range(tensor.dim()))
    strides = tensor.stride()
    return axes if tensor.is_contiguous() or 0 in strides else sorted(axes, key=lambda axis: -strides[axis])


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a block of memory, with no gap and no overlap."""
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def allocate(shape: list[int], strides: list[int], dtype: int) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=_BY_NUMBER[dtype], device="cpu")

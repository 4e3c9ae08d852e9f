"""Converts between PyTorch's tensors and NumPy's arrays, without a copy where the memory allows it."""

import warnings

import numpy as np
import torch

from sol._core.program.arrays import Array, dtype_named


def array_of(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().cpu().view(torch.int16).numpy().view(dtype_named("bf16"))
    return tensor.numpy(force=True)


def tensor_of(array: Array) -> torch.Tensor:
    """A tensor that may share the array's memory. It must not be written to if the array is read-only."""
    if array.dtype.name == "bfloat16":
        return tensor_of(array.view(np.int16)).view(torch.bfloat16)
    if not array.flags.c_contiguous:
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.from_numpy(array)

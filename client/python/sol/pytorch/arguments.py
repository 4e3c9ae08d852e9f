"""A call's arguments: its tensors, and a key for all the rest."""

import enum
from typing import Any

import torch

from .tensors import PLAIN_TYPES, Unsupported

_VALUE_TYPES = (type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.memory_format, enum.Enum)


def flatten(value: Any, tensors: list[torch.Tensor]) -> object:
    """Appends each distinct tensor in `value`. Values have one key if only tensors' sizes and data differ."""
    kind = type(value)
    if kind in PLAIN_TYPES:
        for position, earlier in enumerate(tensors):
            if earlier is value:
                return position
        tensors.append(value)
        if value.layout is not torch.strided or value.is_neg():
            raise Unsupported("sparse and lazily negated tensors are not supported")
        return kind, value.dtype, value.dim(), value.is_contiguous(), value.requires_grad
    if isinstance(value, (tuple, list)):
        return kind, *[flatten(item, tensors) for item in value]
    if isinstance(value, dict):
        return kind, *[(name, flatten(item, tensors)) for name, item in value.items()]
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, _VALUE_TYPES):
        return kind, value
    raise Unsupported(f"arguments of class {kind.__name__} are not supported")


def is_plain_value(value: Any) -> bool:
    return isinstance(value, (*_VALUE_TYPES, float))


class Dimensions:
    """Decides which of the arguments' dimensions are variable: the batch, and any that has been seen to change."""

    def __init__(self, vdims: tuple[bool, ...]) -> None:
        self._vdims = vdims
        self._seen: list[list[tuple[int, ...]]] = []

    def symbols(self, tensors: list[torch.Tensor]) -> dict[tuple[int, int], int]:
        """The symbol for each variable (tensor, dimension). Dimensions that have always been equal share one."""
        shapes = [tuple(tensor.shape) for tensor in tensors]
        self._seen = [*self._seen[:1], *self._seen[1:][-3:], shapes]
        batch = next((shape[0] for shape in shapes if shape), None)
        numbers: dict[tuple[int, ...], int] = {}
        symbols = {}
        for position, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                history = tuple(seen[position][axis] for seen in self._seen)
                is_batch = axis == 0 and size == batch
                if size > 0 and (is_batch or len(set(history)) > 1):
                    number = numbers.setdefault((is_batch, *history), len(numbers))
                    if number >= len(self._vdims) or self._vdims[number]:
                        symbols[position, axis] = number
        return symbols

"""The structure of what a model returns."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from .arguments import is_plain_value
from .symbolic import pinned
from .tensors import Unsupported

# A compiled float32 result may differ from PyTorch's by this share of the largest finite element, plus the floor.
_TOLERANCE = 1e-3
_FLOOR = 1e-6


def _flatten(result: Any) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten(result, lambda value: type(value) is torch.Size)  # Or it would come back as a tuple.


def without_symbols(result: Any) -> Any:
    leaves, spec = _flatten(result)
    replaced = pinned(leaves)
    return result if replaced is leaves else pytree.tree_unflatten(replaced, spec)


def outputs_of(result: Any, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
    """The distinct tensors in a result, less those that are arguments passed through."""
    found = {id(leaf): leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)}
    for argument in arguments:
        found.pop(id(argument), None)
    return list(found.values())


class Template:
    """Builds results like a recorded one, around other tensors."""

    def __init__(self, result: Any, arguments: list[torch.Tensor]) -> None:
        leaves, self._spec = _flatten(result)
        positions = {id(tensor): i for i, tensor in enumerate([*arguments, *outputs_of(result, arguments)])}
        self._leaves = [(positions[id(leaf)], None) if id(leaf) in positions else (None, leaf) for leaf in leaves]
        if any(vars(tensor) for tensor in outputs_of(result, arguments)):
            raise Unsupported("the model sets an attribute on a tensor that it returns")
        self._single = self._spec.is_leaf()
        for position, value in self._leaves:
            if position is None and not is_plain_value(value) and type(value) is not torch.Size:
                raise Unsupported(f"results of class {type(value).__name__} are not supported")

    def build(self, arguments: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        tensors = arguments + outputs
        leaves = [value if position is None else tensors[position] for position, value in self._leaves]
        return leaves[0] if self._single else pytree.tree_unflatten(leaves, self._spec)


def verify(compiled: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    if [(t.dtype, t.shape) for t in compiled] != [(t.dtype, t.shape) for t in expected]:
        raise Unsupported("verification failed: the compiled outputs have other shapes than PyTorch's")
    for position, (ours, theirs) in enumerate(zip(compiled, expected, strict=True)):
        if theirs.is_floating_point() and theirs.numel() > 0:
            limit = _TOLERANCE * float(theirs.nan_to_num(0, 0, 0).abs_().max()) + _FLOOR
            agrees = torch.allclose(ours, theirs, rtol=0, atol=limit, equal_nan=True)
        else:
            agrees = torch.equal(ours, theirs)
        if not agrees:
            error = float((ours.double() - theirs.double()).abs().max())
            raise Unsupported(f"verification failed: output {position} differs from PyTorch's by up to {error:.3g}")

"""Records `nonzero` and selection by a mask as plain indexing, with a variable number of indices.

One plan counts the true elements, the host reads the count, and the next plan finds their positions by a prefix sum.
On a GPU, PyTorch's own `nonzero` finds them, as a library call.
"""

from collections.abc import Sequence
from typing import Any

import torch

from sol.pytorch.base.tensors import obstacle_in
from sol.pytorch.graph.graph import tensors_in
from sol.pytorch.graph.numbering import ValueNumbers
from sol.pytorch.graph.packing import FIND_TRUE, find_true, measure_count
from sol.pytorch.graph.symbolic import plain
from sol.pytorch.guards.interception import observing

from .builder import GraphBuilder

_PUTS = ("aten::index_put", "aten::index_put_")
_NONZEROS = ("aten::nonzero", "aten::argwhere", "aten::nonzero_numpy", "aten::where")
_NAMES = (*_NONZEROS, "aten::masked_select", "aten::index", *_PUTS)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype == torch.bool


def selects(name: str, named: dict[str, Any]) -> bool:
    """Whether the call has sizes that depend on a mask, and Masks can record it."""
    if name not in _NAMES or "out" in named or (name == "aten::where" and len(named) > 1):
        return False
    tensors = tensors_in([*named.values()])
    if any(obstacle_in(tensor) or tensor.device != tensors[0].device for tensor in tensors):
        return False
    if "indices" not in named:
        return all(tensor.dim() > 0 for tensor in tensors) and (name in _NONZEROS or _is_mask(named["mask"]))
    masks = list(filter(_is_mask, named["indices"]))
    if not masks or any(mask.dim() == 0 for mask in masks):
        return False
    if name not in _PUTS or len(tensors_in(named["indices"])) > 1:
        return True
    # The plugin writes the same values to each selected element without counting them.
    trailing = named["self"].dim() - len(named["indices"]) + 1 - masks[0].dim()
    return any(size != 1 for size in named["values"].shape[: max(named["values"].dim() - trailing, 0)])


class Masks:
    """Its methods run as the model's code does, so the recorder sees their operators."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._numbers = ValueNumbers(builder.graph)
        self._found: dict[object, torch.Tensor] = {}  # The positions for each mask's value number.

    def record(self, func: Any, name: str, named: dict[str, Any]) -> Any:
        """None if the call is wrong, which PyTorch has to say."""
        tensor = next(iter(named.values()))
        if name in _NONZEROS[1:]:
            return tensor.nonzero() if name == "aten::argwhere" else tensor.nonzero().unbind(1)
        if name == "aten::nonzero":
            return torch.stack(self._coordinates(tensor if _is_mask(tensor) else tensor != 0), 1)
        if name == "aten::masked_select":
            tensor, mask = torch.broadcast_tensors(tensor, named["mask"])  # type: ignore[no-untyped-call]
            return tensor.reshape(-1).index_select(0, self._positions(mask))
        if (indices := self._without_masks(tensor.shape, named["indices"])) is None:
            return None
        return func(**named | {"indices": indices})

    def _without_masks(self, shape: Sequence[Any], given: Sequence[Any]) -> list[Any] | None:
        indices: list[Any] = []
        for index in given:
            if not _is_mask(index):
                indices.append(index)
            elif tuple(shape[len(indices) : len(indices) + index.dim()]) == tuple(index.shape):
                indices += self._coordinates(index)
            else:
                return None
        return indices

    def _coordinates(self, mask: torch.Tensor) -> list[torch.Tensor]:
        rest, found = self._positions(mask), list[torch.Tensor]()
        for size in reversed(mask.shape[1:]):
            divisor = size if plain(size) else 1
            found.insert(0, rest % divisor)
            rest = torch.div(rest, divisor, rounding_mode="floor")
        return [rest, *found]

    def _positions(self, mask: torch.Tensor) -> torch.Tensor:
        """Those of the true elements, in row-major order. Each count ends a plan, so equal masks share one.

        The layers of a graph network, for example, all take the self-loops out of the same edges.
        """
        node = self._builder.known(mask)
        number = None if node is None else self._numbers.of(node)
        if (earlier := self._found.get(number)) is not None and self._is_recorded(earlier):
            return earlier
        graph = self._builder.graph
        calls_pytorch = graph.offloads or graph.libraries_on(None if mask.is_cpu else mask.device) == "all"
        positions = (self._by_pytorch if calls_pytorch else self._by_prefix_sum)(mask.reshape(-1))
        if number is not None:
            self._found[number] = positions
        return positions

    def _by_prefix_sum(self, flat: torch.Tensor) -> torch.Tensor:
        count = self._size_of(flat.sum())
        ranks = flat.cumsum(0) * flat  # The false elements all go to slot 0, which is dropped.
        return ranks.new_zeros(count + 1).scatter(0, ranks, torch.arange(flat.numel(), device=flat.device))[1:]

    def _by_pytorch(self, flat: torch.Tensor) -> torch.Tensor:
        """SOL's scan on a GPU has one thread for each vector."""
        with observing(None), torch._C._DisableTorchDispatch():
            positions = find_true(flat)
            if self._builder.known(flat) is not None:  # Or else the recording has failed.
                self._builder.finish(self._builder.begin(find_true, FIND_TRUE, {"mask": flat}, []), [flat], positions)
        return positions

    def _is_recorded(self, tensor: torch.Tensor) -> bool:
        """The steps of a decomposition may have been discarded."""
        node = self._builder.known(tensor)
        return node is not None and node.step in self._builder.graph.steps

    def _size_of(self, count: torch.Tensor) -> Any:
        """Has the host read a count, and returns it as a variable size."""
        with observing(None), torch._C._DisableTorchDispatch():
            carrier = measure_count(count)
            if self._builder.known(count) is not None:  # Or else the recording has failed.
                self._builder.add_count(count, carrier)
        return carrier.shape[0]

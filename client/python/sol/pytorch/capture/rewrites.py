"""Decompositions, for operators that PyTorch's C++ does not decompose, or only by fixing their symbolic sizes.

Each takes the operator's own arguments, and may return None to decline.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sol.pytorch.graph.graph import tensors_in

aten = torch.ops.aten


def _broadcast(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    shape: list[Any] = [1] * max((tensor.dim() for tensor in tensors), default=0)
    for tensor in tensors:
        for axis, size in enumerate(tensor.shape, len(shape) - tensor.dim()):
            if (type(shape[axis]) is int and shape[axis] == 1) or (shape[axis] != size and size != 1):
                shape[axis] = size
    return [tensor.expand(shape) for tensor in tensors]


def _meshgrid(tensors: Sequence[torch.Tensor], indexing: str = "ij") -> list[torch.Tensor]:
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [tensors[axis].numel() for axis in axes]
    return [
        tensor.view([shape[own] if axis == own else 1 for axis in range(len(axes))]).expand(shape)
        for tensor, own in zip(tensors, axes, strict=True)
    ]


def _einsum(equation: str, tensors: Sequence[torch.Tensor], **_options: Any) -> torch.Tensor | None:
    before, _, after = equation.replace(" ", "").partition("->")
    permutes = len(tensors) == 1 and before.isalpha() and sorted(set(before)) == sorted(before) == sorted(after)
    return tensors[0].permute([before.index(label) for label in after]) if permutes else None


def _scatter_into(view: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def scatter(tensor: torch.Tensor, source: torch.Tensor, *args: Any) -> torch.Tensor:
        result = tensor.clone()
        view(result, *args).copy_(source)
        return result

    return scatter


def _diag_embed(tensor: torch.Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> torch.Tensor:
    shape, side = list(tensor.shape[:-1]), tensor.shape[-1] + abs(offset)
    for axis in sorted(dim % (tensor.dim() + 1) for dim in (dim1, dim2)):
        shape.insert(axis, side)
    return _scatter_into(torch.diagonal)(tensor.new_zeros(shape), tensor, offset, dim1, dim2)


def _rot90(tensor: torch.Tensor, turns: int = 1, dims: Sequence[int] = (0, 1)) -> torch.Tensor:
    flipped = [[], [dims[1]], list(dims), [dims[0]]][turns % 4]
    return (tensor.flip(flipped).transpose(*dims) if turns % 2 else tensor.flip(flipped)).clone()


def _pdist(points: torch.Tensor, p: float = 2.0) -> torch.Tensor:
    count = points.shape[0]
    rows, pairs = (torch.arange(n, device=points.device) for n in (count, count * (count - 1) // 2))
    starts = rows * (2 * count - rows - 1) // 2
    first = torch.searchsorted(starts, pairs, right=True) - 1
    left, right = points[first], points[pairs - starts[first] + first + 1]
    return torch.cdist(left[:, None], right[:, None], p).flatten().clone()


def _embedding_bag(
    weight: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    scales_gradients: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: torch.Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> torch.Tensor | None:
    """Only the first result: the others serve the backward pass."""
    if (scales_gradients or sparse or mode == 2) and weight.requires_grad and torch.is_grad_enabled():
        return None  # Their gradients follow rules of their own.
    count, bags = indices.shape[0], offsets.shape[0] - has_last_offset
    torch._assert_async((offsets[:1] == 0).all() & (offsets <= count).all() & (offsets[1:] >= offsets[:-1]).all())
    bag = torch.searchsorted(offsets.long(), torch.arange(count, device=indices.device), right=True) - 1
    if padding is not None:  # Padding goes to an extra bag, which is dropped.
        bag = bag.masked_fill(indices == padding % weight.shape[0], bags)
    rows = weight.index_select(0, indices) if factors is None else weight.index_select(0, indices) * factors[:, None]
    totals = weight.new_zeros((bags + 1, weight.shape[1]))
    reduction = ("sum", "mean", "amax")[mode]
    return totals.scatter_reduce(0, bag[:, None].expand_as(rows), rows, reduction, include_self=False)[:bags].clone()


def _histc(tensor: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0) -> torch.Tensor | None:
    if min == max or tensor.itemsize < 4:
        return None
    values = tensor.flatten()
    places = ((values - min) * bins / (max - min)).long().clamp(0, bins - 1)
    return values.new_zeros(bins).index_add(0, places, ((values >= min) & (values <= max)).to(values.dtype))


@functools.cache
def _without_out(func: Any) -> Any:
    """The overload that takes the same arguments, and returns its result."""
    wanted = [(each.name, str(each.type)) for each in func._schema.arguments if each.name != "out"]
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next((f for f in overloads if [(a.name, str(a.type)) for a in f._schema.arguments] == wanted), None)


def through_a_copy(func: Any, named: dict[str, Any]) -> torch.Tensor | None:
    """For ``out=``. It declines where PyTorch would resize or convert the result, or would raise."""
    out, given = named["out"], {name: value for name, value in named.items() if name != "out"}
    is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in([*named.values()]))
    if not isinstance(out, torch.Tensor) or is_tracked or (functional := _without_out(func)) is None:
        return None
    result = functional(**given)
    fits = isinstance(result, torch.Tensor) and (result.dtype, result.device) == (out.dtype, out.device)
    return out.copy_(result) if fits and result.shape == out.shape else None


# These make new tensors. The model gets PyTorch's own, so verification checks the rewrite too.
COMPUTATIONS: dict[str, Callable[..., torch.Tensor | None]] = {
    "aten::histc": _histc,
    "aten::diag_embed": _diag_embed,
    "aten::diagonal_scatter": _scatter_into(torch.diagonal),
    "aten::select_scatter": _scatter_into(aten.select.int),
    "aten::slice_scatter": _scatter_into(aten.slice.Tensor),
    "aten::embedding_bag": _embedding_bag,
    "aten::_embedding_bag": _embedding_bag,
    "aten::pdist": _pdist,
    "aten::_pdist_forward": _pdist,
    "aten::rot90": _rot90,
    "aten::trace": lambda tensor: tensor.diagonal().sum(),
}
VIEWS: dict[str, Callable[..., Any]] = {
    "aten::broadcast_tensors": _broadcast,
    "aten::einsum": _einsum,
    "aten::meshgrid": _meshgrid,
    # As views of one tensor, these need only the other's sizes, and not its memory.
    "aten::expand_as": lambda tensor, other: tensor.expand(other.shape),
    "aten::reshape_as": lambda tensor, other: tensor.reshape(other.shape),
    "aten::view_as": lambda tensor, other: tensor.view(other.shape),
    "aten::type_as": lambda tensor, other: tensor.to(other.dtype),
}

"""The steps in which the host reads sizes that depend on values: a packed sequence's, and the count of a mask.

It hands them to the next plan as the shape of a tensor without elements.
"""

from typing import Any

import torch

from .schemas import Schema


def measure(lengths: torch.Tensor) -> torch.Tensor:
    """Its shape is the number of packed rows, that of steps, and 0."""
    each = lengths.tolist()
    return torch.empty((sum(each), max(each), 0), dtype=torch.bool, device="cpu")


def measure_count(count: torch.Tensor) -> torch.Tensor:
    return torch.empty((int(count), 0), dtype=torch.bool, device="cpu")


def find_true(mask: torch.Tensor) -> torch.Tensor:
    """The positions in a vector, by PyTorch's own kernel."""
    return mask.nonzero().view(-1)


def pack(input: torch.Tensor, lengths: torch.Tensor, batch_first: bool, sizes: torch.Tensor) -> Any:
    """SOL's own form of pack_padded_sequence. Only the plugin needs `sizes`."""
    del sizes
    return torch.ops.aten._pack_padded_sequence(input, lengths, batch_first)


MEASURE = Schema("sol::measure_sequences", sized_by_values=True)
MEASURE_COUNT = Schema("sol::measure_count", sized_by_values=True)
FIND_TRUE = Schema("aten::nonzero", sized_by_values=True, is_library_call=True)
PACK = Schema("sol::pack_sequences", translated=True)

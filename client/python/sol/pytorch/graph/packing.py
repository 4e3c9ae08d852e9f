"""SOL's own form of pack_padded_sequence, whose results have sizes that depend on the sequences' lengths.

The host reads those two sizes before the plan runs, and hands them over as the shape of a tensor without elements.
"""

from typing import Any

import torch

from .schemas import Schema


def measure(lengths: torch.Tensor) -> torch.Tensor:
    """Its shape is the number of packed rows, that of steps, and 0."""
    each = lengths.tolist()
    return torch.empty((sum(each), max(each), 0), dtype=torch.bool, device="cpu")


def pack(input: torch.Tensor, lengths: torch.Tensor, batch_first: bool, sizes: torch.Tensor) -> Any:
    """Only the plugin needs `sizes`."""
    del sizes
    return torch.ops.aten._pack_padded_sequence(input, lengths, batch_first)


MEASURE = Schema("sol::measure_sequences", sized_by_values=True)
PACK = Schema("sol::pack_sequences", translated=True)

"""Repeats the last call's way at the least cost, because choosing it afresh takes longer than a small model runs."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._config import config
from .arguments import Call
from .modes import current_mode, obstacle
from .tensors import allocate, has_names
from .variant import Variant

# From positional arguments to the result, or to None if the call has to go the long way.
Shortcut = Callable[[tuple[Any, ...]], torch.Tensor | None]


def shortcut_for(variant: Variant, call: Call) -> Shortcut | None:
    """There is one for a single plan that takes tensors by position and returns one."""
    launch, mode, planning = variant.program.only_launch, current_mode(), config.planning
    plain = not call.kwargs and [type(value) for value in call.args] == [torch.Tensor] * len(call.tensors)
    if launch is None or not (plain and variant.verified and variant.template.is_one_output) or variant.roles:
        return None
    if not variant.facts.are_about_attributes_alone:
        return None
    run, holds, state = launch.execute, variant.guard.holds, variant.state
    count, gradients, rest = len(call.tensors), variant.minds_gradients, variant.parameters + launch.scalars
    tensor_class = torch.Tensor

    def repeat(args: tuple[Any, ...]) -> torch.Tensor | None:
        """The plan itself checks dtypes, sizes and strides."""
        if len(args) != count or (count > 1 and len(set(map(id, args))) < count):
            return None
        for value in args:
            if (
                type(value) is not tensor_class
                or value.is_neg()
                or has_names(value)
                or id(value) in state
                or vars(value)
            ):
                return None
        if obstacle() or current_mode() != mode or config.planning is not planning or not holds():
            return None
        inputs = [*args, *rest]
        if gradients and any(tensor.requires_grad for tensor in inputs):
            return None
        try:
            outputs = run(inputs, allocate)
        except _native.Error:
            return None
        return outputs[0] if outputs else None

    return repeat

"""A fast path that repeats the last call's dispatch, because a full dispatch takes longer than a small model runs."""

from collections.abc import Callable
from typing import Any

import torch

from sol import _native
from sol._core.config import config
from sol.pytorch.base.modes import current_mode, is_profiling, obstacle
from sol.pytorch.base.tensors import has_names
from sol.pytorch.guards.arguments import Call

from .specialization import Specialization

# Maps positional arguments to the result, or to None if the call needs a full dispatch.
Shortcut = Callable[[tuple[Any, ...]], torch.Tensor | None]


def shortcut_for(specialization: Specialization, call: Call) -> Shortcut | None:
    """A shortcut, if the graph is a single plan that takes tensors by position and returns one."""
    launch, mode, planning = specialization.compiled.only_launch, current_mode(), config.planning
    plain = not call.kwargs and [type(value) for value in call.args] == [torch.Tensor] * len(call.tensors)
    if launch is None or not (plain and specialization.verified and specialization.template.is_one_output):
        return None
    if specialization.roles or call.carried is not None or not specialization.facts.are_about_attributes_alone:
        return None
    run, holds, state = launch.execute, specialization.guard.holds, specialization.state
    count, gradients = len(call.tensors), specialization.minds_gradients
    rest = specialization.parameters + launch.scalars
    tensor_class, allocator = torch.Tensor, launch.allocator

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
        if obstacle() or current_mode() != mode or config.planning is not planning or is_profiling() or not holds():
            return None
        inputs = [*args, *rest]
        if gradients and any(tensor.requires_grad for tensor in inputs):
            return None
        try:
            outputs = run(inputs, allocator)
        except _native.Error:
            return None
        return outputs[0] if outputs else None

    return repeat

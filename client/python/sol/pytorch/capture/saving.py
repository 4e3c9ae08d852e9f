"""Spares a long recording the memory of the tensors that autograd would save for it.

A recorded run's own backward pass is needed only if the call cannot be compiled. So once autograd has been given a few
hundred megabytes, it saves nothing more, and after a failure PyTorch runs the call again.
"""

import contextlib
import weakref
from typing import NoReturn

import torch

from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.graph.graph import Step

_MOST_SAVED_BYTES = 256 << 20
_BYTES_BETWEEN_RELEASES = 64 << 20


class _Placeholder:
    def unpack(self) -> NoReturn:
        raise RuntimeError("this tensor was made while SOL traced the model, and has no backward pass")


class Saving:
    def __init__(self, may_drop: bool) -> None:
        self.has_dropped = False
        self._may_drop = may_drop
        self._tracked_bytes = self._released_at = 0
        self._placeholders: weakref.WeakSet[_Placeholder] = weakref.WeakSet()

    @property
    def is_missed(self) -> bool:
        """Whether a tensor is still alive whose backward pass would need a dropped one."""
        return bool(self._placeholders)

    def count(self, step: Step) -> None:
        self._tracked_bytes += sum(node.nbytes for node in step.differentiable if not node.source)
        if self._tracked_bytes - self._released_at > _BYTES_BETWEEN_RELEASES:
            self._released_at = self._tracked_bytes
            release_freed_memory()

    def for_operator(self) -> contextlib.AbstractContextManager[None]:
        """The hooks surround only single operators, so the model never sees them."""
        if not self._may_drop or self._tracked_bytes <= _MOST_SAVED_BYTES:
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self._drop, _Placeholder.unpack)

    def _drop(self, _tensor: torch.Tensor) -> _Placeholder:
        self.has_dropped = True
        self._placeholders.add(placeholder := _Placeholder())
        return placeholder

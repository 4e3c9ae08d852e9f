"""A recorded call without its data, from which sol.explain makes a call to time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from sol.pytorch.base.dispatch_keys import current_autocast
from sol.pytorch.guards.arguments import Call
from sol.pytorch.guards.results import with_tensors

_MOST_KEPT = 2**16


class _Blank:
    """A tensor's type. Small tensors of integers keep their values, as masks and indices decide what a model does."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._layout = tensor.shape, tensor.stride()
        self._type: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
        self._requires_grad = tensor.requires_grad
        is_kept = not tensor.is_floating_point() and tensor.numel() <= _MOST_KEPT
        self._values = tensor.clone() if is_kept else None

    def tensor(self) -> torch.Tensor:
        if self._values is not None:
            return self._values.clone()
        tensor = torch.empty_strided(*self._layout, **self._type)
        tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1]).zero_()
        return tensor.requires_grad_(self._requires_grad)


class Example:
    def __init__(self, call: Call) -> None:
        blanks = {id(t): _Blank(t) for t in call.tensors[: call.given[0]] if type(t) is torch.Tensor}
        self._blanks = list(blanks.values())
        self._carried, self._reads_texts = call.carried, call.reads_texts
        self._modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), current_autocast()
        self._arguments = None
        with contextlib.suppress(RecursionError):  # An argument contains itself.
            self._arguments = with_tensors((call.args, call.kwargs), dict(blanks))

    @contextlib.contextmanager
    def call(self) -> Iterator[Call | None]:
        """A new call like the recorded one, for which that one's modes are on."""
        gradients, inference, autocast = self._modes
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients), contextlib.ExitStack() as casts:
            for kind in {*autocast, *current_autocast()}:
                casts.enter_context(torch.autocast(kind, autocast.get(kind), enabled=kind in autocast))
            if self._arguments is None:
                yield None
            else:
                args, kwargs = with_tensors(self._arguments, {id(blank): blank.tensor() for blank in self._blanks})
                yield Call(args, kwargs, self._carried, self._reads_texts)

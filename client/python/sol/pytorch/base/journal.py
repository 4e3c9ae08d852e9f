"""Undoes what a run did to tensors and to the random number generators."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .modes import is_capturing


class Journal:
    def __init__(self) -> None:
        self._random_state: torch.Tensor | None = None
        self._gpu_states: dict[Any, list[torch.Tensor]] = {}
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._histories: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def before_drawing(self, on_gpus: bool = True) -> None:
        if on_gpus and not self._gpu_states:
            kinds: tuple[Any, ...] = torch.cuda, torch.xpu
            self._gpu_states = {kind: kind.get_rng_state_all() for kind in kinds if kind.is_initialized()}
        if self._random_state is None:
            self._random_state = torch.get_rng_state()

    def before_writing(self, tensor: torch.Tensor, tracked: bool = False) -> None:
        """Saves a tensor's values. A `tracked` write also changes its autograd history, which is saved too."""
        owner = tensor if tensor._base is None else tensor._base
        if tracked and id(owner) not in self._histories and not (owner.is_leaf and owner.requires_grad):
            with torch.enable_grad():
                self._histories[id(owner)] = owner, owner.clone()
        elif id(tensor) not in self._saved and id(owner) not in self._histories:
            self._saved[id(tensor)] = tensor, tensor.data.clone()

    def written(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._saved.values()]

    def undo(self) -> None:
        if self._random_state is not None:
            torch.set_rng_state(self._random_state)
            self._random_state = None
        while self._gpu_states:
            kind, states = self._gpu_states.popitem()
            kind.set_rng_state_all(states)
        while self._histories:
            owner, before = self._histories.popitem()[1]
            with torch.enable_grad():
                owner.detach_().copy_(before)
        while self._saved:
            tensor, before = self._saved.popitem()[1]
            with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
                tensor.data.copy_(before)  # Through `data`, so the version counter does not change.


def generator_state(gpu: torch.device | None) -> torch.Tensor | None:
    """The state of a GPU's generator. It has none to show while a graph is being captured."""
    if gpu is None or is_capturing():
        return None
    return torch.cuda.default_generators[gpu.index].get_state()


@contextlib.contextmanager
def drawing_from(gpu: torch.device | None, state: torch.Tensor | None) -> Iterator[None]:
    """Sets a GPU's generator to a state for a while, if there is one."""
    if gpu is None or state is None:
        yield
        return
    with torch.random.fork_rng([gpu]):
        torch.cuda.set_rng_state(state, gpu)
        yield

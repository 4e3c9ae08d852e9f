"""Takes back what a run did to tensors and to the random number generator."""

import torch


class Journal:
    def __init__(self) -> None:
        self._random_state: torch.Tensor | None = None
        self._gpu_states: list[torch.Tensor] = []
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def before_drawing(self, on_gpus: bool = True) -> None:
        if on_gpus and not self._gpu_states and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._gpu_states = torch.cuda.get_rng_state_all()
        if self._random_state is None:
            self._random_state = torch.get_rng_state()

    def before_writing(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._saved:
            self._saved[id(tensor)] = tensor, tensor.data.clone()

    def written(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._saved.values()]

    def undo(self) -> None:
        if self._random_state is not None:
            torch.set_rng_state(self._random_state)
            self._random_state = None
        if self._gpu_states:
            torch.cuda.set_rng_state_all(self._gpu_states)
            self._gpu_states = []
        while self._saved:
            tensor, before = self._saved.popitem()[1]
            with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
                tensor.data.copy_(before)  # To autograd, this is no further change.

"""Takes back what a run did to tensors and to the random number generator."""

import torch


class Journal:
    def __init__(self) -> None:
        self._random_state: torch.Tensor | None = None
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def before_drawing(self) -> None:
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
        while self._saved:
            tensor, before = self._saved.popitem()[1]
            with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
                tensor.data.copy_(before)  # To autograd, this is no further change.

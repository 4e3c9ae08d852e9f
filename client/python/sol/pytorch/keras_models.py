"""What is particular to a Keras model on the torch back end, which is a torch.nn.Module."""

import sys
from typing import Any

import torch

from sol.pytorch.dispatch.dispatcher import Dispatcher
from sol.pytorch.dispatch.parts import suspended


def is_keras(kind: type) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and issubclass(kind, keras.Layer)


class KerasCallee:
    """Takes the calls of the model's `forward`."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tree = sys.modules["keras"].tree
        leaves = tree.flatten(args)
        if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in leaves):  # Keras is building the model.
            with suspended():
                return self._dispatcher.run(*args, **kwargs)
        return self._dispatcher.call(
            tree.map_structure(_as_tensor, args) if any(map(_is_array, leaves)) else args, kwargs
        )


def _is_array(value: Any) -> bool:
    return type(value) is sys.modules["numpy"].ndarray and value.dtype.kind in "bif"


def _as_tensor(value: Any) -> Any:
    """A functional model would convert an array only inside its `forward`, where a recording cannot follow it."""
    return sys.modules["keras"].ops.convert_to_tensor(value, value.dtype.name) if _is_array(value) else value

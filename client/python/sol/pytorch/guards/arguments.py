"""A call's arguments: its tensors, its integers, the objects that the model could change, and a key for the rest."""

from collections.abc import Sequence
from typing import Any

import torch

from sol.pytorch.base.objects import VALUE_TYPES, Form, Names, form_of, is_reference
from sol.pytorch.base.refusals import NeedsDynamo, Unsupported
from sol.pytorch.base.resident import DeviceTensor, with_plain_tensors
from sol.pytorch.base.tensors import PLAIN_TYPES, has_names

_PLAIN_CONTAINERS = (tuple, list, dict)


class Call:
    """One call's arguments. Calls share a key if only their tensors' sizes and data, and their integers, differ."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.args = list(args)
        self.kwargs = dict(kwargs)
        self.tensors: list[torch.Tensor] = []
        self.integers: list[int] = []
        self.places: list[tuple[int, int]] = []  # Of each integer: its object, and its position among the parts.
        self.objects: list[Any] = []
        self.states: list[tuple[Form, Names, list[Any]]] = []  # Of each object, before the call.
        self.references: list[Any] = []  # Functions, modules and classes, which the guards have to watch.
        self.held: set[int] = set()  # The tensors that lie in objects of other classes, such as a KV cache.
        self.on_device = False  # Whether any tensor is a result that may still be on its device.
        self._seen: dict[int, object] = {}
        try:
            self.key = self._key_of(self.args, False), self._key_of(self.kwargs, False)
        except RecursionError:
            raise NeedsDynamo("its arguments are nested too deeply") from None

    def on_host(self) -> "Call":
        """The same call with plain tensors, which also take their places in the arguments' objects."""
        return Call(*with_plain_tensors((self.args, self.kwargs), set())) if self.on_device else self

    def restore(self) -> None:
        """Undoes the model's changes to the objects."""
        for value, (form, names, parts) in zip(self.objects, self.states, strict=True):
            form.fill(value, names, parts)

    def _key_of(self, value: Any, held: bool) -> object:
        kind = type(value)
        if kind in VALUE_TYPES:
            return kind, value.hex() if kind is float else value
        if id(value) in self._seen:
            return self._seen[id(value)]
        if kind in PLAIN_TYPES or kind is DeviceTensor:
            self.on_device = self.on_device or kind is DeviceTensor
            if held:
                self.held.add(len(self.tensors))
            self._seen[id(value)] = len(self.tensors)
            self.tensors.append(value)
            return _tensor_key(value)
        if isinstance(value, torch.Tensor):
            raise Unsupported(f"tensors of class {kind.__name__} are not supported")
        if kind is slice and all(type(bound) in VALUE_TYPES for bound in (value.start, value.stop, value.step)):
            return kind, repr(value)
        if is_reference(value):
            self.references.append(value)
            return kind, value
        if (form := form_of(kind)) is None:
            raise NeedsDynamo(f"arguments of class {kind.__name__} are not supported")
        if kind not in _PLAIN_CONTAINERS:
            self.references.append(kind)
            held = held or form.mutable
        names, parts = form.split(value)
        if not form.mutable:
            return kind, names, *[self._key_of(part, held) for part in parts]
        number = len(self.objects)
        self._seen[id(value)] = "object", number
        self.objects.append(value)
        self.states.append((form, names, parts))
        key: list[object] = [kind, names]
        for position, part in enumerate(parts):
            if type(part) is int:
                self.integers.append(part)
                self.places.append((number, position))
                key.append(int)
            else:
                key.append(self._key_of(part, held))
        return tuple(key)


def _tensor_key(tensor: torch.Tensor) -> object:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unsupported("sparse, nested and lazily negated arguments are not supported")
    if type(tensor) is not DeviceTensor and has_names(tensor):
        raise Unsupported("named tensors are not supported")
    kind = torch.Tensor if type(tensor) is DeviceTensor else type(tensor)
    device = -1 if tensor.is_cpu else tensor.device
    return kind, tensor.dtype, device, tensor.dim(), tensor.is_contiguous(), tensor.requires_grad

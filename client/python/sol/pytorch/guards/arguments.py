"""A call's arguments: its tensors, its integers, the objects that the model could change, and a key for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sol.pytorch.base.cache_tensor import CacheTensor
from sol.pytorch.base.deferred import with_plain_tensors
from sol.pytorch.base.objects import VALUE_TYPES, Form, Names, form_of, is_reference
from sol.pytorch.base.refusals import NeedsDynamo, Unsupported
from sol.pytorch.base.resident import DeviceTensor
from sol.pytorch.base.tensors import PLAIN_TYPES, has_names
from sol.pytorch.graph.symbolic import is_symbolic

from .carried import Carried
from .opaque import is_stand_in, may_be_opaque, original_of

_PLAIN_CONTAINERS = (tuple, list, dict)


class Unfit(Exception):
    def __init__(self, tensor: torch.Tensor, reason: str) -> None:
        self.tensor, self.reason = tensor, reason


@dataclass(eq=False)
class Leaves:
    """All that a specialization needs of a call."""

    tensors: list[torch.Tensor]
    integers: list[int]
    objects: list[Any]
    opaque: list[Any]  # Only their classes are in the key.
    caches: set[int]  # The tensors that are CacheTensors.


class Call(Leaves):
    """One call's arguments. Calls share a key if only their tensors' sizes and data, and their integers, differ."""

    def __init__(
        self, args: Sequence[Any], kwargs: dict[str, Any], carried: Carried | None = None, reads_texts: bool = True
    ) -> None:
        """Unless the model `reads_texts`, lists of strings inside an argument, such as file names, are opaque."""
        super().__init__([], [], [], [], set())
        self.carried, self.reads_texts = carried, reads_texts
        self.args = list(args)
        self.kwargs = dict(kwargs)
        self.places: list[tuple[int, int]] = []  # Of each integer: its object, and its position among the parts.
        self.states: list[tuple[Form, Names, list[Any]]] = []  # Of each object, before the call.
        self.references: list[Any] = []  # Functions, modules and classes, which the guards have to watch.
        self.held: set[int] = set()  # The tensors that lie in objects of other classes, such as a KV cache.
        self.on_device = False  # Whether any tensor is a result that may still be on its device.
        self._seen: dict[int, object] = {}
        try:
            self.key: tuple[object, ...] = self._key_of(self.args, False), self._key_of(self.kwargs, False)
            self.given = len(self.tensors), len(self.integers)  # Those after these are carried.
            if carried is not None:
                self.key += (self._key_of(carried, False),)
        except RecursionError:
            raise NeedsDynamo("its arguments are nested too deeply") from None
        except Unfit as unfit:
            raise Unsupported(f"{unfit.reason}, and {self.name_of(unfit.tensor)} is one") from None

    def name_of(self, leaf: Any) -> str:
        for name, value in named_leaves(self).items():
            if (original_of(value) if is_stand_in(value) else value) is leaf:
                return name
        return "an argument"

    def with_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        """Another call of the same model."""
        return Call(args, kwargs, self.carried, self.reads_texts)

    def on_host(self) -> "Call":
        """The same call with plain tensors, which also take their places in the arguments' objects."""
        if not (self.on_device or self.caches):
            return self
        args, kwargs, _ = with_plain_tensors((self.args, self.kwargs, self.carried), set())
        return self.with_arguments(args, kwargs)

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
        if kind in PLAIN_TYPES or kind is DeviceTensor or kind is CacheTensor:
            self.on_device = self.on_device or kind is DeviceTensor
            if kind is CacheTensor:
                self.caches.add(len(self.tensors))
            if held:
                self.held.add(len(self.tensors))
            self._seen[id(value)] = len(self.tensors)
            self.tensors.append(value)
            return tensor_key(value)
        if isinstance(value, torch.Tensor):
            raise Unfit(value, f"tensors of class {kind.__name__} are not supported")
        if kind is slice and all(type(bound) in VALUE_TYPES for bound in (value.start, value.stop, value.step)):
            return kind, repr(value)
        if is_reference(value):
            self.references.append(value)
            return kind, value
        if (form := form_of(kind)) is None or (kind in (list, tuple) and self._is_unread_text(value)):
            if not may_be_opaque(kind):
                raise NeedsDynamo(f"arguments of class {kind.__name__} are not supported")
            self._seen[id(value)] = "opaque", len(self.opaque)
            self.opaque.append(value)
            return kind, "opaque"
        if kind not in _PLAIN_CONTAINERS and kind is not Carried:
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

    def _is_unread_text(self, value: Any) -> bool:
        if self.reads_texts or not value or type(value[0]) is not str or value is self.args:
            return False
        is_nested = all(value is not given for given in (*self.args, *self.kwargs.values()))
        return is_nested and all(type(item) is str for item in value)


def tensor_key(tensor: torch.Tensor) -> object:
    if type(tensor) is CacheTensor:
        return tensor.rows.key if tensor.is_deferred() else tensor_key(tensor.plain())
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unfit(tensor, "sparse, nested and lazily negated arguments are not supported")
    if type(tensor) is not DeviceTensor and has_names(tensor):
        raise Unfit(tensor, "named tensors are not supported")
    kind = torch.Tensor if type(tensor) is DeviceTensor else type(tensor)
    device = -1 if tensor.is_cpu else tensor.device
    return kind, tensor.dtype, device, tensor.dim(), tensor.is_contiguous(), tensor.requires_grad


def named_leaves(call: Call) -> dict[str, Any]:
    """All that is no container among the arguments, by names for messages, such as "argument 0.edge_index"."""
    found: dict[str, Any] = {}
    seen, opaque = set[int](), set(map(id, call.opaque))
    pending = [(f"argument {name}", value) for name, value in (*enumerate(call.args), *call.kwargs.items())]
    if call.carried is not None:
        pending += [(f"the attribute {name}", table.get(name)) for table, name in call.carried.attributes]
    for name, value in pending:
        is_opaque = is_stand_in(value) or id(value) in opaque
        is_leaf = is_opaque or type(value) in VALUE_TYPES or isinstance(value, torch.Tensor) or is_symbolic(value)
        if is_leaf or is_reference(value) or (form := form_of(type(value))) is None:
            found[name] = value
        elif id(value) not in seen:
            seen.add(id(value))
            (slots, attributes, keys), parts = form.split(value)
            steps = [f".{each}" for each in slots + attributes] + [f"[{key!r:.40}]" for key in keys]
            steps += [f"[{position}]" for position in range(len(parts) - len(steps))]
            pending += [(name + step, part) for step, part in zip(steps, parts, strict=True)]
    return found

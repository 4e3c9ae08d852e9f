"""What a call leaves behind: its result, and its changes to the objects among its arguments."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from sol.pytorch.base.objects import VALUE_TYPES, form_of, is_reference, replacing
from sol.pytorch.base.refusals import NeedsDynamo
from sol.pytorch.graph.symbolic import is_symbolic, pinned, plain

from .arguments import Call, Leaves
from .opaque import is_stand_in, original_of

# Makes one value from the call, the outputs, and the new objects made so far.
_Maker = Callable[[Leaves, list[Any], dict[int, Any]], Any]
# Attributes to set, with the position of their tensor among the arguments.
Hints = list[tuple[int, dict[str, Any]]]


def _same(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) is int and before == after)


class Template:
    """Does for another call, with other tensors and sizes, what the recorded call did."""

    def __init__(self, result: Any, call: Call, is_state: Callable[[Any], bool], hints: Hints) -> None:
        """`is_state` tells the objects that the model had before, and that it returns rather than makes."""
        self.tensors: list[torch.Tensor] = []  # Outputs come in this order, and then the sizes.
        self.sizes: list[Any] = []
        compiler = _Compiler(call, is_state, self.tensors, self.sizes)
        self._hints = hints
        self._changes = []
        self.changed_integers: set[int] = set()  # Their positions among the call's.
        self._stores: list[tuple[int, str, _Maker]] = []  # The changes to objects that only get new attribute values.
        for number, (value, (form, names, before)) in enumerate(zip(call.objects, call.states, strict=True)):
            new_names, parts = form.split(value)
            if new_names == names and len(parts) == len(before):
                self.changed_integers |= {
                    i
                    for i, (owner, part) in enumerate(call.places)
                    if owner == number and not _same(before[part], parts[part])
                }
            if form.has_attributes_alone and new_names == names:
                changed = [
                    (name, new) for name, old, new in zip(names[1], before, parts, strict=True) if not _same(old, new)
                ]
                self._stores += [(number, name, compiler.maker(part)) for name, part in changed]
            elif new_names != names or len(parts) != len(before) or not all(map(_same, before, parts)):
                self._changes.append((number, form, _plain_names(new_names), [compiler.maker(part) for part in parts]))
        self.held = len(self.tensors)  # How many of the tensors are stored into the arguments.
        self._result = compiler.maker(result)
        is_new_tensor = type(result) is torch.Tensor and bool(self.tensors)
        self.is_one_output = is_new_tensor and not (self._changes or self._stores or hints or vars(result))

    def build(self, call: Leaves, outputs: list[Any]) -> Any:
        made: dict[int, Any] = {}
        for position, attributes in self._hints:
            vars(call.tensors[position]).update(attributes)
        for number, name, make in self._stores:
            vars(call.objects[number])[name] = make(call, outputs, made)
        for number, form, names, makers in self._changes:
            form.fill(call.objects[number], names, [make(call, outputs, made) for make in makers])
        return self._result(call, outputs, made)


def _plain_names(names: Any) -> Any:
    if not all(type(key) in VALUE_TYPES or type(key) is tuple or is_reference(key) for key in pinned(names[2])):
        raise NeedsDynamo("a dict in its result has a key that is no plain value")
    return pinned(names)


class _Compiler:
    """Turns a result into maker functions, which hold on to nothing of the recorded call."""

    def __init__(self, call: Call, is_state: Callable[[Any], bool], tensors: list[Any], sizes: list[Any]) -> None:
        self._is_state = is_state
        self._tensors = tensors
        self._sizes = sizes
        self._makers: dict[int, _Maker | None] = {}
        for source, values in (("tensors", call.tensors), ("objects", call.objects), ("opaque", call.opaque)):
            for position, value in enumerate(values):
                self._makers[id(value)] = _argument(operator.attrgetter(source), position)

    def maker(self, value: Any) -> _Maker:
        if is_symbolic(value):
            self._sizes.insert(0, value)
            position = -len(self._sizes)
            return lambda _call, outputs, _made: outputs[position]
        if type(value) in VALUE_TYPES:
            return lambda _call, _outputs, _made: value
        if id(value) not in self._makers:
            self._makers[id(value)] = None
            self._makers[id(value)] = self._tensor(value) if isinstance(value, torch.Tensor) else self._object(value)
        if (maker := self._makers[id(value)]) is None:
            raise NeedsDynamo("its result contains itself")
        return maker

    def _tensor(self, tensor: torch.Tensor) -> _Maker:
        position = len(self._tensors)
        self._tensors.append(tensor)
        is_new_leaf = tensor.requires_grad and tensor.is_leaf and tensor._base is None
        if self._is_state(tensor) or not (vars(tensor) or is_new_leaf):
            return lambda _call, outputs, _made: outputs[position]
        attributes = dict(vars(tensor))
        if is_new_leaf:
            raise NeedsDynamo("the model returns a new tensor that requires gradients")
        if not all(type(value) in VALUE_TYPES for value in attributes.values()):
            raise NeedsDynamo("the model sets an attribute on a tensor that it returns")

        def make(_call: Leaves, outputs: list[Any], _made: dict[int, Any]) -> Any:
            vars(outputs[position]).update(attributes)
            return outputs[position]

        return make

    def _object(self, value: Any) -> _Maker:
        kind, form = type(value), form_of(type(value))
        if self._is_state(value) or isinstance(value, type) or (is_reference(value) and not callable(value)):
            return lambda _call, _outputs, _made: value
        if form is None or is_reference(value):
            raise NeedsDynamo(f"results of class {kind.__name__} are not supported")
        names, parts = form.split(value)
        number, names, makers = len(self._makers), _plain_names(names), [self.maker(part) for part in parts]

        def make(call: Leaves, outputs: list[Any], made: dict[int, Any]) -> Any:
            if number not in made:
                made[number] = form.make(kind, names, [part(call, outputs, made) for part in makers])
            return made[number]

        return make


def _argument(source: Callable[[Leaves], list[Any]], position: int) -> _Maker:
    return lambda call, _outputs, _made: source(call)[position]


def without_symbols(value: Any, seen: set[int]) -> Any:
    """Puts plain numbers in the places of symbolic ones, and arguments in those of their stand-ins."""
    return replacing(value, _as_the_model_has_it, seen, rename=plain)


def _as_the_model_has_it(value: Any) -> Any:
    if is_stand_in(value):
        return original_of(value)
    return plain(value) if is_symbolic(value) else value


def with_tensors(value: Any, tensors: dict[int, Any]) -> Any:
    """A copy of containers and objects, with other tensors for those of these ids."""
    if id(value) not in tensors:
        if type(value) in VALUE_TYPES or is_reference(value) or (form := form_of(type(value))) is None:
            return value
        names, parts = form.split(value)
        tensors[id(value)] = form.make(type(value), names, [with_tensors(part, tensors) for part in parts])
    return tensors[id(value)]

"""The numbers that a model gets from ``shape`` and ``size()`` while it is being recorded, and computes from those.

They behave as Python's int and float do. The plugin works out which of them are in fact variable.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from .expressions import Expression, Guards
from .size_node import COMPARISONS, USE_OF_VALUE, SizeNode, is_for_an_assertion


def is_symbolic(value: object) -> bool:
    return issubclass(type(value), (torch.SymInt, torch.SymFloat)) and type(vars(value)["node"]) is SizeNode


def node_of(value: object) -> SizeNode:
    node: SizeNode = vars(value)["node"]
    return node


def number_of(node: SizeNode) -> Any:
    if node.is_constant():
        return node.value
    kind: Any = Size if node.is_int() else Real
    return kind(node)


def _node_in(value: Any, guards: Guards) -> SizeNode:
    """A size that is left over from another recording counts as its value."""
    if is_symbolic(value) and node_of(value).guards is guards:
        return node_of(value)
    return SizeNode(plain(value), plain(value), guards)


def expression_of(value: Any, guards: Guards) -> Expression:
    return _node_in(value, guards).expression


def plain(value: Any) -> Any:
    """`value` with its symbolic numbers, inside lists and tuples too, as plain ones. It leaves no guard."""
    return _replace(value, lambda node: node.value)


def pinned(value: Any, cause: str = USE_OF_VALUE) -> Any:
    """Like `plain`, but it leaves a guard on each value."""
    return _replace(value, lambda node: node.pin(cause))


def _replace(value: Any, number: Callable[[SizeNode], Any]) -> Any:
    if type(value) in (list, tuple, torch.Size):
        items = [_replace(item, number) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return number(node_of(value)) if is_symbolic(value) else value


def _attribute(self: Any, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(pinned(self), name)


class Size(torch.SymInt):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that ``isinstance(n, int)`` takes the branch that it always does."""
        return int


class Real(torch.SymFloat):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or is_symbolic(value)


def _arithmetic(name: str, swapped: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        a, b = (other, self) if swapped else (self, other)
        if not _is_number(other):
            return getattr(operator, name)(pinned(a), pinned(b))
        guards = node_of(self).guards
        return number_of(_node_in(a, guards).combine(name, _node_in(b, guards)))

    return method


def _comparison(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not _is_number(other):
            unknown = other is None or isinstance(other, (torch.Tensor, str, tuple, list))
            return NotImplemented if unknown else getattr(operator, name)(pinned(self), other)
        return node_of(self).compare(name, _node_in(other, node_of(self).guards))

    return method


def _of_nodes(name: str) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        node = node_of(self)
        return number_of(getattr(node, name)(*(_node_in(other, node.guards) for other in others)))

    return method


def _on_the_number(function: Callable[..., Any], swapped: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        operands = pinned([self, *others])
        return function(*(reversed(operands) if swapped else operands))

    return method


def _as_text(function: Callable[..., str]) -> Callable[..., str]:
    def method(self: Any, *specification: str) -> str:
        return function(plain(self) if is_for_an_assertion() else pinned(self, "formatting it"), *specification)

    return method


def _methods() -> dict[str, Callable[..., Any]]:
    methods: dict[str, Callable[..., Any]] = {name: _comparison(name) for name in COMPARISONS}
    for name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow"):
        methods[name], methods["r" + name] = _arithmetic(name, False), _arithmetic(name, True)
    for name in ("and", "or", "xor", "lshift", "rshift"):
        function = getattr(operator, f"__{name}__")
        methods[name], methods["r" + name] = _on_the_number(function), _on_the_number(function, True)
    for name in ("neg", "floor", "ceil", "trunc", "sym_float", "sym_min", "sym_max"):
        methods[name] = _of_nodes(name)
    for function in (int, float, complex, hash, round, divmod, operator.invert):
        methods[function.__name__] = _on_the_number(function)
    for function in (format, repr, str):
        methods[function.__name__] = _as_text(function)
    for name in ("pos", "copy", "deepcopy"):
        methods[name] = lambda self, *_memo: self
    return methods | {
        "getattr": _attribute,
        "rdivmod": _on_the_number(divmod, True),
        "abs": lambda self: abs(pinned(self)) if type(self) is Real else max(self, -self),
        "bool": lambda self: self != 0,
        "sym_int": _of_nodes("trunc"),
        "sym_sqrt": lambda self: number_of(node_of(self).function("sqrt")),
        "array": lambda self, dtype=None, copy=None: sys.modules["numpy"].array(pinned(self), dtype),
        "reduce_ex": lambda self, _protocol: (self.__class__, (pinned(self),)),
    }


def _define_methods() -> None:
    for name, method in _methods().items():
        setattr(Size, f"__{name}__", method)
        setattr(Real, f"__{name}__", method)


_define_methods()

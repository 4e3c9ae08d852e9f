"""The integers that a model gets from ``shape`` and ``size()`` while it is being recorded.

Each knows its value and how it was computed. A comparison gives a plain bool and leaves a guard, and anything that
needs a real number leaves a guard on the value itself. The plugin works out which of them are in fact variable.
"""

import dis
import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

Expression = int | tuple[Any, ...]
Guards = dict[tuple[str, Expression, Expression], None]  # An ordered set.


class SizeNode:
    """The node behind a SymInt. If PyTorch calls a method that it lacks, the recording is redone with plain sizes."""

    def __init__(self, value: int, expression: Expression, guards: Guards) -> None:
        self.value = value
        self.expression = expression
        self.guards = guards

    def int_(self) -> int:
        self.guards["equal", self.expression, self.value] = None
        return self.value

    def guard_int(self, _file: str, _line: int) -> int:
        return self.int_()

    def maybe_as_int(self) -> None:
        return None

    def is_int(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    is_float = is_bool = is_nested_int
    has_hint = is_int

    def _graph_repr(self) -> str:
        return str(self.value if _is_for_an_assertion() else self.int_())

    str = _graph_repr


@functools.lru_cache(1024)
def _is_inside_assertion(code: types.CodeType, offset: int) -> bool:
    inside = False
    for step in dis.get_instructions(code) if "_assert" in code.co_names else ():
        if step.offset < offset and (step.opname == "POP_TOP" or step.argval == "_assert"):
            inside = step.opname != "POP_TOP"
    return inside


def _is_for_an_assertion() -> bool:
    """The message of ``torch._assert`` is formatted even when nobody will read it, and should not fix a size."""
    frame = sys._getframe(2)
    return _is_inside_assertion(frame.f_code, frame.f_lasti)


def is_symbolic(value: object) -> bool:
    return issubclass(type(value), torch.SymInt) and type(vars(value)["node"]) is SizeNode


def node_of(value: object) -> SizeNode:
    node: SizeNode = vars(value)["node"]
    return node


def expression_of(value: Any, guards: Guards) -> Expression:
    """A size that is left over from another recording counts as its value."""
    if not is_symbolic(value):
        return int(value)
    node = node_of(value)
    return node.expression if node.guards is guards else node.value


def evaluate(expression: Expression, shape_of: Callable[[int], Sequence[int]]) -> int:
    """Evaluates an expression or a guard, given the shape of the tensor with each id."""
    if not isinstance(expression, tuple):
        return expression
    name, a, b = expression
    if name == "size":
        return shape_of(a)[b]
    function = {"equal": operator.eq, "less": operator.lt}.get(name) or getattr(operator, name)
    return int(function(evaluate(a, shape_of), evaluate(b, shape_of)))


def plain(value: Any) -> Any:
    """`value` with its sizes, inside lists and tuples too, as plain integers. It leaves no guard."""
    return _replace(value, lambda node: node.value)


def pinned(value: Any) -> Any:
    """Like `plain`, but it leaves a guard on each value."""
    return _replace(value, SizeNode.int_)


def _replace(value: Any, number: Callable[[SizeNode], int]) -> Any:
    if type(value) in (list, tuple, torch.Size):
        items = [_replace(item, number) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return number(node_of(value)) if is_symbolic(value) else value


class Size(torch.SymInt):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that ``isinstance(n, int)`` takes the branch that it always does."""
        return int

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(node_of(self).int_(), name)


def _is_integer(value: object) -> bool:
    return type(value) is int or is_symbolic(value)


def _arithmetic(name: str, swapped: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        a, b = (other, self) if swapped else (self, other)
        if not _is_integer(other) or (name in ("floordiv", "mod") and plain(b) == 0):
            return getattr(operator, name)(pinned(a), pinned(b))
        guards = node_of(self).guards
        expression = (name, expression_of(a, guards), expression_of(b, guards))
        return Size(SizeNode(getattr(operator, name)(plain(a), plain(b)), expression, guards))  # type: ignore[arg-type]

    return method


def _comparison(name: str, guard: str, swapped: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not _is_integer(other):
            unknown = other is None or isinstance(other, (torch.Tensor, str, tuple, list))
            return NotImplemented if unknown else getattr(operator, name)(pinned(self), other)
        guards = node_of(self).guards
        a, b = (other, self) if swapped else (self, other)
        guards[guard, expression_of(a, guards), expression_of(b, guards)] = None
        return getattr(operator, name)(plain(self), plain(other))

    return method


def _on_the_number(function: Callable[..., Any], swapped: bool = False) -> Callable[..., Any]:
    def method(self: Size, *others: Any) -> Any:
        operands = pinned([self, *others])
        return function(*(reversed(operands) if swapped else operands))

    return method


def _as_text(function: Callable[..., str]) -> Callable[..., str]:
    def method(self: Size, *specification: str) -> str:
        return function(plain(self) if _is_for_an_assertion() else pinned(self), *specification)

    return method


def _define_methods() -> None:
    methods: dict[str, Callable[..., Any]] = {"neg": lambda self: 0 - self, "deepcopy": lambda self, _memo: self}
    for name in ("add", "sub", "mul", "floordiv", "mod"):
        methods[name], methods["r" + name] = _arithmetic(name, False), _arithmetic(name, True)
    for name, guard, swapped in (
        ("eq", "equal", False),
        ("ne", "equal", False),
        ("lt", "less", False),
        ("ge", "less", False),
        ("gt", "less", True),
        ("le", "less", True),
    ):
        methods[name] = _comparison(name, guard, swapped)
    for name in ("truediv", "pow", "and", "or", "xor", "lshift", "rshift"):
        function = getattr(operator, f"__{name}__")
        methods[name], methods["r" + name] = _on_the_number(function), _on_the_number(function, True)
    for name in ("abs", "invert", "float", "hash", "round", "divmod"):
        methods[name] = _on_the_number(getattr(int, f"__{name}__"))
    for name in ("format", "repr", "str"):
        methods[name] = _as_text(getattr(int, f"__{name}__"))
    for name in ("pos", "floor", "ceil", "trunc", "copy"):
        methods[name] = lambda self: self
    methods["reduce_ex"] = lambda self, _protocol: (int, (pinned(self),))
    for name, method in methods.items():
        setattr(Size, f"__{name}__", method)


_define_methods()

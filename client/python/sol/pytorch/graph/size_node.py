"""The node behind a symbolic size or float. PyTorch's C++ computes with it through the methods of c10::SymNodeImpl.

A node knows its value and how it was computed. A comparison is decided at once and leaves a guard. Whatever a plan
could not compute exactly as Python does fixes the sizes involved, and gives a constant.
"""

import dis
import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any

from sol.pytorch.base.lines import users_line

from .expressions import Expression, Guards, apply

USE_OF_VALUE = "a use of its value, such as int(), float() or range()"
_LARGEST_EXPONENT = 8  # No such power of a size overflows.
_LARGEST_FACTOR = 2**16  # A size times a fraction of such terms is exact in float64.
# For each comparison: its guard, and whether that has the operands swapped.
COMPARISONS = {
    "eq": ("equal", False),
    "ne": ("equal", False),
    "lt": ("less", False),
    "ge": ("less", False),
    "gt": ("less", True),
    "le": ("less", True),
}


class SizeNode:
    def __init__(self, value: Any, expression: Expression, guards: Guards) -> None:
        """`value` is an int, a float or a bool."""
        self.value = value
        self.expression = expression
        self.guards = guards
        # These three are for floats.
        self._sizes: tuple[SizeNode, ...] = ()  # The integers that it follows from.
        self._ratio: tuple[SizeNode, SizeNode] | None = None  # Integers whose quotient rounds as it does.
        self._stays_positive = False  # Whether it is above 0 wherever its sizes are.

    def wrap(self, value: Any) -> "SizeNode":
        return SizeNode(value, value, self.guards)

    def is_constant(self) -> bool:
        return not isinstance(self.expression, tuple)

    def pin(self, cause: str = USE_OF_VALUE) -> Any:
        """Its value, with guards that fix it."""
        for size in self._sizes:
            size.pin(cause)
        if self.is_int() and not self.is_constant():
            self.guards.setdefault(("equal", self.expression, self.value), f"{cause} at {users_line()}")
        return self.value

    def compare(self, name: str, other: "SizeNode") -> bool:
        if not (self.is_int() and other.is_int()):
            cause = "a comparison of floats"
            return bool(apply(name, self.pin(cause), other.pin(cause)))
        guard, swapped = COMPARISONS[name]
        a, b = (other, self) if swapped else (self, other)
        if not (a.is_constant() and b.is_constant()):
            self.guards.setdefault((guard, a.expression, b.expression), f"a comparison at {users_line()}")
        return bool(apply(name, self.value, other.value))

    def combine(self, name: str, other: "SizeNode") -> "SizeNode":
        """The result of the function of that name in `operator`."""
        is_whole = self.is_int() and other.is_int()
        if self.is_constant() and other.is_constant():
            return self.wrap(apply(name, self.value, other.value))
        if is_whole and (name in ("add", "sub", "mul") or (name in ("floordiv", "mod") and other.value != 0)):
            return SizeNode(
                apply(name, self.value, other.value), (name, self.expression, other.expression), self.guards
            )
        if is_whole and name == "pow" and other.is_constant() and 0 <= other.value <= _LARGEST_EXPONENT:
            return functools.reduce(lambda a, b: a.combine("mul", b), [self] * other.value or [self.wrap(1)])
        if self._can_follow(name, other):
            return self._float(name, other)
        return self.wrap(apply(name, self.pin("arithmetic"), other.pin("arithmetic")))

    def function(self, name: str) -> "SizeNode":
        """math.sqrt or math.log."""
        if self.guards.follows_floats and not self.is_constant() and self._is_positive():
            return self._float(name, self.wrap(0.0))
        return self.wrap(apply(name, self.pin(f"math.{name}"), 0))

    def _can_follow(self, name: str, other: "SizeNode") -> bool:
        """Whether the result is a float, and Python would raise at no other size."""
        if not self.guards.follows_floats or not (math.isfinite(self.value) and math.isfinite(other.value)):
            return False
        if name == "pow":
            is_modest = other.is_constant() and abs(other.value) <= _LARGEST_EXPONENT
            return is_modest and (self.is_float() or other.is_float() or other.value < 0) and self._is_positive()
        return name in ("add", "sub", "mul") or (name == "truediv" and other._is_positive())

    def _is_positive(self) -> bool:
        """It leaves guards under which that stays so."""
        if self.is_int() or self.is_constant():
            return self.compare("gt", self.wrap(0))
        return self._stays_positive and all(size._is_positive() for size in self._sizes)

    def _as_float(self) -> Expression:
        if self.is_constant():
            return float(self.value)
        return ("float", self.expression, 0) if self.is_int() else self.expression

    def _float(self, name: str, other: "SizeNode") -> "SizeNode":
        operands = self, other
        node = SizeNode(apply(name, self.value, other.value), (name, self._as_float(), other._as_float()), self.guards)
        variable = [each for each in operands if not each.is_constant()]
        node._sizes = tuple(dict.fromkeys(size for each in variable for size in each._sizes or [each]))
        keeps_sign = all(each.is_int() or each._stays_positive for each in variable)
        constants_are_positive = all(each.value > 0 for each in operands if each.is_constant())
        node._stays_positive = name in ("sqrt", "pow") or (
            name in ("add", "mul", "truediv") and keeps_sign and constants_are_positive
        )
        node._ratio = _ratio_of(name, self, other)
        self.guards.has_floats = True
        return node

    def floor(self) -> "SizeNode":
        if self._ratio is None:
            return self if self.is_int() else self.wrap(math.floor(self.pin("math.floor")))
        return self._ratio[0].combine("floordiv", self._ratio[1])

    def ceil(self) -> "SizeNode":
        if self._ratio is None:
            return self if self.is_int() else self.wrap(math.ceil(self.pin("math.ceil")))
        above, below = self._ratio
        return above.combine("add", below).combine("sub", self.wrap(1)).combine("floordiv", below)

    def trunc(self, cause: str = "math.trunc") -> "SizeNode":
        if self._ratio is None:
            return self if self.is_int() else self.wrap(math.trunc(self.pin(cause)))
        return self.ceil() if self._ratio[0].compare("lt", self.wrap(0)) else self.floor()

    def neg(self) -> "SizeNode":
        return self.wrap(0).combine("sub", self) if self.is_int() else self.wrap(-1.0).combine("mul", self)

    def sym_float(self) -> "SizeNode":
        return self.combine("mul", self.wrap(1.0))

    def sym_min(self, other: "SizeNode") -> "SizeNode":
        return other if other.compare("lt", self) else self

    def sym_max(self, other: "SizeNode") -> "SizeNode":
        return other if other.compare("gt", self) else self

    def sym_ite(self, then: "SizeNode", otherwise: "SizeNode") -> "SizeNode":
        return then if self.value else otherwise

    def sym_not(self) -> "SizeNode":
        return self.wrap(not self.value)

    def clone(self) -> "SizeNode":
        return self

    def is_int(self) -> bool:
        return type(self.value) is int

    def is_float(self) -> bool:
        return type(self.value) is float

    def is_bool(self) -> bool:
        return type(self.value) is bool

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.value if self.is_int() and self.is_constant() else None

    @property
    def hint(self) -> Any:
        return self.value

    def nested_int(self) -> None:
        return None

    def guard_value(self, *_place: object) -> Any:
        return self.pin()

    def text(self) -> str:
        return repr(self.value if is_for_an_assertion() else self.pin("formatting it"))


def _ratio_of(name: str, a: SizeNode, b: SizeNode) -> tuple[SizeNode, SizeNode] | None:
    """For an integer over an integer, or an integer times or over a simple fraction such as 0.5."""
    if name == "mul" and a.is_constant():
        a, b = b, a
    if name not in ("mul", "truediv") or not a.is_int():
        return None
    if b.is_int():
        return a, b
    above, below = b.value.as_integer_ratio()
    if not b.is_constant() or max(abs(above), below) > _LARGEST_FACTOR:
        return None
    if name == "truediv":
        above, below = below, above
    return a.combine("mul", a.wrap(above)), a.wrap(below)


@functools.lru_cache(1024)
def _is_inside_assertion(code: types.CodeType, offset: int) -> bool:
    inside = False
    for step in dis.get_instructions(code) if "_assert" in code.co_names else ():
        if step.offset < offset and (step.opname == "POP_TOP" or step.argval == "_assert"):
            inside = step.opname != "POP_TOP"
    return inside


def is_for_an_assertion() -> bool:
    """The message of ``torch._assert`` is formatted even when nobody will read it, and should not fix a size."""
    frame = sys._getframe(2)
    return _is_inside_assertion(frame.f_code, frame.f_lasti)


def _binary(name: str) -> Callable[[SizeNode, SizeNode], SizeNode]:
    if name in COMPARISONS:
        return lambda self, other: self.wrap(self.compare(name, other))
    return lambda self, other: self.combine(name, other)


def _define_protocol() -> None:
    """The rest of c10::SymNodeImpl, most of which are other names for the methods above."""
    operators = {name: name for name in (*COMPARISONS, "add", "sub", "mul", "truediv", "floordiv", "mod", "pow")}
    operators |= {"int_truediv": "truediv", "float_truediv": "truediv", "int_floordiv": "floordiv"}
    operators |= {"float_pow": "pow", "pow_by_natural": "pow", "sym_and": "and_", "sym_or": "or_"}
    methods: dict[str, Any] = {method: _binary(name) for method, name in operators.items()}
    guards = "int_ bool_ guard_int guard_float guard_bool guard_size_oblivious guard_or_false guard_or_true"
    methods |= dict.fromkeys([*guards.split(), "statically_known_true", "expect_true"], SizeNode.guard_value)
    methods |= dict.fromkeys(("wrap_int", "wrap_float", "wrap_bool"), SizeNode.wrap)
    methods |= dict.fromkeys(("str", "_graph_repr"), SizeNode.text)
    methods["expect_size"] = lambda self, *_place: self.compare("ge", self.wrap(0))
    for name, method in methods.items():
        setattr(SizeNode, name, method)


_define_protocol()

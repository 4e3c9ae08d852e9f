"""Numbers that follow from sizes, as trees, and the conditions on them that a recording holds under."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

# A constant, ("size", tensor, dimension), or (operator, a, b). "float", "sqrt" and "log" take no notice of b.
Expression = int | float | tuple[Any, ...]
Guard = tuple[str, Expression, Expression]

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "equal": operator.eq,
    "less": operator.lt,
    "float": lambda a, _: float(a),
    "sqrt": lambda a, _: math.sqrt(a),
    "log": lambda a, _: math.log(a),
}


class Guards(dict[Guard, str]):
    """One recording's guards, in order. One that may fix a size has its cause, for the user."""

    follows_floats = True  # Whether float arithmetic on a size gives a symbolic float, or fixes the size.
    has_floats = False


def apply(name: str, a: Any, b: Any) -> Any:
    return (_OPERATORS.get(name) or getattr(operator, name))(a, b)


def evaluate(expression: Expression, shape_of: Callable[[int], Sequence[int]]) -> Any:
    """Evaluates an expression or a guard, given the shape of the tensor with each id."""
    if not isinstance(expression, tuple):
        return expression
    name, a, b = expression
    return shape_of(a)[b] if name == "size" else apply(name, evaluate(a, shape_of), evaluate(b, shape_of))

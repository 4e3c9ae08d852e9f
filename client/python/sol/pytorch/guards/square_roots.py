"""Lets math.sqrt and math.log take symbolic sizes, which the functions in C would fix.

As with the shadows of built-ins, only the globals of the user's modules change, and only during a recording.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

from sol.pytorch.graph.symbolic import is_symbolic, node_of, number_of


def _symbolic(function: Callable[..., float]) -> Callable[..., Any]:
    def stand_in(value: Any, /, *base: Any) -> Any:
        if base or not is_symbolic(value):
            return function(value, *base)
        return number_of(node_of(value).function(function.__name__))

    return stand_in


_FUNCTIONS: dict[Any, Any] = {function: _symbolic(function) for function in (math.sqrt, math.log)}


class _Math:
    def __getattr__(self, name: str) -> Any:
        member = getattr(math, name)
        return _FUNCTIONS.get(member, member) if name in ("sqrt", "log") else member


MATH = _Math()
_STAND_INS = {id(math): MATH} | {id(function): stand_in for function, stand_in in _FUNCTIONS.items()}


class SquareRoots:
    def __init__(self) -> None:
        self._placed: list[tuple[dict[str, Any], str, Any]] = []

    def place(self, scope: dict[str, Any], names: Collection[str]) -> None:
        """For code with these names, whose globals have been guarded."""
        for name in scope.keys() & names if "sqrt" in names or "log" in names else ():
            if (stand_in := _STAND_INS.get(id(scope[name]))) is not None:
                self._placed.append((scope, name, scope[name]))
                scope[name] = stand_in

    def remove(self) -> None:
        while self._placed:
            scope, name, original = self._placed.pop()
            if scope.get(name) is _STAND_INS[id(original)]:
                scope[name] = original

"""The operations that one call has recorded and not yet computed. Values are integer ids."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sol import _native
from sol._core.program.arrays import Array, short_name
from sol._core.program.runner import Backward
from sol._core.trees import Form, rebuild

from .plans import Constant, Graph, Input, Plans, Step

# The operators whose results NumPy may lay out in another order than row-major, whatever their operands' order.
_PERMUTING = ("transpose", "einsum", "index")


class Recipe(NamedTuple):
    """The NumPy call that a value stands for."""

    function: Callable[..., Any]
    form: Form
    operands: list[int | Array]


class Trace:
    def __init__(self, plans: Plans, verifies: bool = True) -> None:
        self.values: list[Input | Step | Constant] = []
        self.known: dict[int, Array] = {}
        self.recipes: dict[int, Recipe] = {}
        self.watched: set[int] = set()  # The inputs that get gradients.
        self.permuted: set[int] = set()  # The values that NumPy might not lay out in row-major order.
        self.fallbacks: Counter[tuple[str, str]] = Counter()  # By the function's name and the reason.
        self.refusal: _native.Error | None = None  # Why a graph fell back to NumPy.
        self.compiled = False
        self._plans = plans
        self._verifies = verifies
        self._inputs: dict[int, int] = {}  # By the arrays' identities.
        self._unclaimed: set[int] = set()  # The computed values whose arrays nothing writes to.

    def add(self, value: Input | Step | Constant, rank: int = 0) -> int:
        self.values.append(value)
        step = value if isinstance(value, Step) and rank > 1 and (value.op, rank) != ("matmul", 2) else None
        if step is not None and (step.op in _PERMUTING or not self.permuted.isdisjoint(step.operands)):
            self.permuted.add(len(self.values) - 1)
        return len(self.values) - 1

    def input(self, array: Array, role: str) -> int:
        if (value := self._inputs.get(id(array))) is not None:
            return value
        short_name(array.dtype)
        value = self._inputs[id(array)] = self.add(Input(role, array.dtype, array.ndim))
        self.known[value] = array
        if array.ndim > 1 and not array.flags.c_contiguous:
            self.permuted.add(value)
        return value

    def compute(self, values: Iterable[int], may_share: bool) -> None:
        if not (goals := sorted(set(values) - self.known.keys())):
            return
        results, _, inputs = self.evaluate(goals, gradients=False)
        others = [self.known[value] for value in inputs]
        for value, array in zip(goals, results, strict=True):
            is_borrowed = not may_share and any(np.may_share_memory(array, other) for other in others)
            others.append(array := array.copy() if is_borrowed else array)
            self.values[value] = Input("argument", array.dtype, array.ndim)
            self.known[value] = array
            self._unclaimed.add(value)

    def take(self, value: int, as_laid_out: bool) -> Array:
        """A known value in memory of its own. With `as_laid_out`, that has the order which NumPy would give it."""
        array = self.known[value]
        if as_laid_out and value in self.permuted and value in self.recipes:
            laid_out = np.empty_like(self._replay([value], self.known.keys() - self.recipes.keys())[0])
            laid_out[...] = array
            return laid_out
        if value not in self._unclaimed:
            return array.copy("K")
        self._unclaimed.remove(value)
        self._inputs[id(array)] = value
        return array

    def evaluate(self, goals: Sequence[int], gradients: bool) -> tuple[list[Array], Backward | None, list[int]]:
        """Computes `goals`. Returns the results, the backward pass, and the input ids in their gradients' order."""
        needed = self._needed(goals, self.known, lambda value: getattr(self.values[value], "operands", ()))
        places = {value: place for place, value in enumerate(needed)}
        values = [self.values[value] for value in needed]
        for place, value in enumerate(values):
            if isinstance(value, Step):
                values[place] = Step(value.op, tuple([places[each] for each in value.operands]), value.attributes)
        inputs = [value for value in needed if value in self.known]
        wanted = [value in self.watched for value in inputs] if gradients else []
        graph = Graph(tuple(values), tuple(places[value] for value in goals))
        replay = (lambda: self._replay(goals, self.known)) if self._verifies else None
        try:
            results, backward = self._plans.run(graph, [self.known[value] for value in inputs], wanted, replay)
        except _native.Error as error:
            if any(wanted):
                raise
            self.refusal = error.with_traceback(None)
            return self._replay(goals, self.known), None, inputs
        self.compiled = True
        return results, backward, inputs

    def forget(self) -> None:
        """Drops the trace's arrays. Otherwise one array that the function has kept would keep them all alive."""
        for table in (self.known, self.recipes, self._inputs):
            table.clear()

    @staticmethod
    def _needed(goals: Sequence[int], given: Container[int], operands_of: Callable[[int], Sequence[int]]) -> list[int]:
        found, open_ = set(goals), list(goals)
        while open_:
            if (value := open_.pop()) not in given:
                open_ += (new := set(operands_of(value)) - found)
                found |= new
        return sorted(found)

    def _replay(self, goals: Sequence[int], given: Container[int]) -> list[Array]:
        """Computes `goals` in NumPy, with floating-point errors ignored, as a plan ignores them."""
        made: dict[int, Any] = {}
        for value in self._needed(goals, given, lambda v: [x for x in self.recipes[v].operands if isinstance(x, int)]):
            if value in given:
                made[value] = self.known[value]
                continue
            function, form, operands = self.recipes[value]
            args, kwargs = rebuild(form, [made[x] if isinstance(x, int) else x for x in operands])
            with np.errstate(all="ignore"):
                made[value] = np.asarray(function(*args, **kwargs))
        return [made[value] if made[value].base is None else made[value].copy("K") for value in goals]

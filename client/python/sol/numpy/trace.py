"""What one call has asked for, and has not been computed yet. Values go by their ids."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from ..flow.arrays import Array, short_name
from ..flow.runner import Backward
from ..flow.trees import Form, rebuild
from .plans import Constant, Graph, Input, Plans, Step

_MOST_COPIED_BYTES = 1 << 14


class NeedsNumPy(BaseException):
    """The function has to run again, on real arrays. It is no Exception, so that the function does not catch it."""


class Recipe(NamedTuple):
    """The call of NumPy's that a value stands for."""

    function: Callable[..., Any]
    form: Form
    operands: list[int | Array]


class Trace:
    def __init__(self, plans: Plans, verifies: bool = True) -> None:
        self.values: list[Input | Step | Constant] = []
        self.known: dict[int, Array] = {}
        self.recipes: dict[int, Recipe] = {}
        self.watched: set[int] = set()  # The inputs that get gradients.
        self.holders: list[weakref.ref[Any]] = []  # The function's arrays, each of which has an `id`.
        self.fallbacks: Counter[tuple[str, str]] = Counter()  # By the function's name and the reason.
        self.refusal: _native.Error | None = None  # Why NumPy has computed a graph.
        self.compiled = False
        self.over = False
        self._plans = plans
        self._verifies = verifies
        self._inputs: dict[int, int] = {}  # By the arrays' identities.
        self._locked: list[Array] = []

    def add(self, value: Input | Step | Constant) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def is_given(self, array: Array) -> bool:
        return id(array) in self._inputs

    def held(self, array: Array) -> Array:
        """It is read later, so it must not change meanwhile."""
        if array.nbytes <= _MOST_COPIED_BYTES:
            return array if self.is_given(array) else array.copy()
        return self.locked(array)

    def locked(self, array: Array) -> Array:
        for each in (array.base, array):  # A view can be unlocked only after its base.
            if isinstance(each, np.ndarray) and each.flags.writeable and not self.over:
                each.flags.writeable = False
                self._locked.append(each)
        return array

    def input(self, array: Array, role: str) -> int:
        if (value := self._inputs.get(id(array))) is not None:
            return value
        short_name(array.dtype)
        value = self._inputs[id(array)] = self.add(Input(role, array.dtype, array.ndim))
        self.known[value] = array
        return value

    def read(self, value: int) -> Array:
        """Computes it, and all else that the function still holds."""
        if value in self.known:
            return self.known[value]
        if self.watched:  # The gradients have to pass through it, so it stays in the graph.
            return self.evaluate([value], gradients=False)[0][0]
        self.settle(value)
        return self.known[value]

    def settle(self, *values: int) -> None:
        self.holders = [holder for holder in self.holders if holder() is not None]
        held = [holder.id for each in self.holders if (holder := each()) is not None]
        if goals := sorted({*values, *held} - self.known.keys()):
            for value, array in zip(goals, self.evaluate(goals, gradients=False)[0], strict=True):
                self.values[value] = Input("argument", array.dtype, array.ndim)
                self.known[value] = array

    def evaluate(self, goals: Sequence[int], gradients: bool) -> tuple[list[Array], Backward | None, list[int]]:
        """With the ids of the inputs, in the order of their gradients."""
        needed = self._needed(goals, lambda value: getattr(self.values[value], "operands", ()))
        places = {value: place for place, value in enumerate(needed)}
        values = [self.values[value] for value in needed]
        for place, value in enumerate(values):
            if isinstance(value, Step):
                values[place] = Step(value.op, tuple([places[each] for each in value.operands]), value.attributes)
        inputs = [value for value in needed if value in self.known]
        wanted = [value in self.watched for value in inputs] if gradients else []
        graph = Graph(tuple(values), tuple(places[value] for value in goals))
        replay = (lambda: self._replay(goals)) if self._verifies else None
        try:
            results, backward = self._plans.run(graph, [self.known[value] for value in inputs], wanted, replay)
        except _native.Error as error:
            if any(wanted):
                raise
            self.refusal = error.with_traceback(None)
            return self._replay(goals), None, inputs
        self.compiled = True
        return results, backward, inputs

    def end(self) -> None:
        self.over = True
        for array in self._locked:
            with contextlib.suppress(ValueError):  # Another thread has locked its base.
                array.flags.writeable = True
        self._locked.clear()

    def _needed(self, goals: Sequence[int], operands_of: Callable[[int], Sequence[int]]) -> list[int]:
        found, open_ = set(goals), list(goals)
        while open_:
            if (value := open_.pop()) not in self.known:
                open_ += (new := set(operands_of(value)) - found)
                found |= new
        return sorted(found)

    def _replay(self, goals: Sequence[int]) -> list[Array]:
        made: dict[int, Any] = dict(self.known)
        for value in self._needed(goals, lambda v: [x for x in self.recipes[v].operands if isinstance(x, int)]):
            if value not in made:
                function, form, operands = self.recipes[value]
                args, kwargs = rebuild(form, [made[x] if isinstance(x, int) else x for x in operands])
                made[value] = np.asarray(function(*args, **kwargs))
        return [made[value] if made[value].base is None else made[value].copy() for value in goals]

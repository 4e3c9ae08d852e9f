"""Gives traced arrays real memory, shared as NumPy would share it, once something has to write to it or look at it."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sol._core.program.arrays import Array, DType

from .trace import Trace

# A smaller array is copied for less than it costs to run one more plan.
_MOST_COPIED_BYTES = 1 << 20


@dataclass(eq=False, slots=True)
class Place:
    """A traced array's elements. It outlives the array while that has views."""

    id: int  # Of its value in the trace.
    shape: tuple[int, ...]
    dtype: DType
    memory: Array | None = None
    base: "Place | None" = None  # For a view that has no memory yet: what it is a view of.
    remake: Callable[[Array], Array] | None = None  # For such a view: the call that makes it from the base.

    @property
    def root(self) -> "Place":
        place = self
        while place.base is not None:
            place = place.base
        return place


class Memory:
    """The real memory of one call's arrays. Operations read lazily, so all pending ones run before any write."""

    def __init__(self, trace: Trace, is_one_plan: bool) -> None:
        """With `is_one_plan`, the function may write only to arrays of its own, which have no views."""
        self.is_one_plan = is_one_plan
        self.has_written = False  # Whether real memory may have been written.
        self.is_overdue = False  # A pending operation reads an array that the function could change unseen.
        self._trace = trace
        self._holders: list[weakref.ref[Any]] = []  # The function's arrays, each of which has a `place`.
        self._exposed: list[Array] = []
        self._arguments: list[Array] = []
        self._locked: list[Array] = []
        self._copies: dict[int, tuple[Array, Array]] = {}

    def add(self, holder: Any) -> None:
        self._holders.append(weakref.ref(holder))

    def protect(self, arguments: list[Array], reachable: Iterable[Array]) -> None:
        """Makes the arguments read-only, so that a write through an alias that was not found raises."""
        self._arguments = arguments
        self._exposed += [x for x in reachable if any(np.may_share_memory(x, each) for each in arguments)]
        self._lock()

    def is_exposed(self, place: Place) -> bool:
        """Whether the function has its memory as a plain array."""
        return bool(self._exposed) and place.memory is not None and self._meets_exposed(place.memory)

    def expose(self, array: Array) -> None:
        self._exposed.append(array)

    def is_private(self, place: Place) -> bool:
        root = place.root
        return root.memory is None and sum(each.root is root for each in self._places()) == 1

    def steady(self, array: Array, is_frozen: bool) -> Array:
        """A plain array's values as they are now, for an operation that is computed later."""
        if array.nbytes > _MOST_COPIED_BYTES and not self.is_one_plan:
            self.is_overdue |= not is_frozen
            return array
        known = self._copies.get(id(array))
        if known is None or not np.array_equal(known[1], array):
            known = self._copies[id(array)] = array, array.copy("K")
        return known[1]

    def read(self, place: Place) -> Array:
        """Its values, which are not to be written."""
        if place.memory is not None:
            return place.memory
        if place.id not in self._trace.known and self._trace.watched:  # The gradients have to pass through it.
            return self._trace.evaluate([place.id], gradients=False)[0][0]
        if place.id not in self._trace.known:
            self.settle(place.id)
        return self._trace.known[place.id]

    def settle(self, *values: int) -> None:
        """Computes these values, and all that the function still holds. Shared views are left to NumPy."""
        places, goals = self._places(), set(values)
        sharers = Counter(place.root for place in places)
        for place in places:
            if self.is_one_plan or (place.root.memory is None and sharers[place.root] == 1):
                place.base = place.remake = None
            goals.add(place.root.id)
        self._trace.compute(goals, may_share=self.is_one_plan)
        self.is_overdue = False

    @contextlib.contextmanager
    def opened(self, places: Iterable[Place]) -> Iterator[None]:
        """Within the block, these places have memory, and any memory may be written."""
        self.has_written = True
        self._realize(list(places), as_laid_out=True)
        try:
            yield
        finally:
            self._lock()

    def close(self) -> None:
        """Gives memory to all that the function has returned or kept."""
        try:
            self._realize(self._places(), as_laid_out=False)
        finally:
            self._unlock()
            self._arguments, self._exposed, self._copies = [], [], {}

    def holders(self) -> list[Any]:
        """The function's arrays that are still alive."""
        holders = [holder for each in self._holders if (holder := each()) is not None]
        self._holders = list(map(weakref.ref, holders))
        return holders

    def _places(self) -> list[Place]:
        return [holder.place for holder in self.holders()]

    def _realize(self, wanted: list[Place], as_laid_out: bool) -> None:
        self.settle()
        self._unlock()
        trace, places = self._trace, self._places()
        for root in [place.root for place in wanted]:
            if root.memory is None:
                root.memory = trace.take(root.id, as_laid_out)
                root.id = trace.input(root.memory, "argument")
        real = {place.root.id for place in places if place.root.memory is not None}
        real.update(trace.input(each, "argument") for each in self._arguments)
        for place in places:
            if place.root.memory is not None:
                self._remake(place)
            elif place.root.id in real:  # A copy that still has its original's id.
                self._detach_copy(place.root)

    def _detach_copy(self, root: Place) -> None:
        views = [place for place in self._places() if place.root is root]
        root.memory = self._trace.known[root.id].copy("K")
        root.id = self._trace.input(root.memory, "argument")
        for view in views:
            self._remake(view)

    def _remake(self, place: Place) -> None:
        chain = []
        while place.base is not None:
            chain.append(place)
            place = place.base
        for view in reversed(chain):
            assert view.remake is not None and view.base is not None and view.base.memory is not None
            view.memory = view.remake(view.base.memory)
            view.id, view.base, view.remake = self._trace.input(view.memory, "argument"), None, None

    def _meets_exposed(self, array: Array) -> bool:
        return any(np.may_share_memory(array, each) for each in self._exposed)

    def _lock(self) -> None:
        for array in self._arguments:
            if array.flags.writeable and not self._meets_exposed(array):
                array.flags.writeable = False
                self._locked.append(array)

    def _unlock(self) -> None:
        for array in sorted(self._locked, key=lambda each: each.base is not None):  # A view only after its base.
            with contextlib.suppress(ValueError):  # Another thread has locked its base.
                array.flags.writeable = True
        self._locked.clear()

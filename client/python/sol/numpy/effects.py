"""Undoes what a run of a NumPy function did to Python's state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sol._core.guards.framework import Framework
from sol._core.guards.snapshots import can_be_restored, first_change, restore
from sol._core.guards.watch import Abandoned, Watch
from sol._core.program.refusals import Unsupported

_NUMPY = Framework(package="numpy", tensors=(), layers=())


class Effects:
    """Watches one run. That takes a copy of each array which the function can reach, so it is for first calls."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self.lasting: str | None = None  # An effect that cannot be undone.
        self._may_last = True
        self._watch = Watch(_NUMPY, self._note)
        self._roots = function, arguments

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._watch.state.follow(*self._roots)
        with self._watch.running():
            yield

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Undoes the run afterwards. Raises Unsupported before any effect that cannot be undone."""
        self._may_last = False
        try:
            with self.watching():
                yield
        except Abandoned:
            raise Unsupported(self.lasting) from None
        finally:
            self.undo()

    def has_any(self) -> bool:
        return self.lasting is not None or first_change(self._watch.state.snapshots, lambda _, new: new) is not None

    def can_be_undone(self) -> bool:
        return self.lasting is None and can_be_restored(self._watch.state.snapshots)

    def undo(self) -> None:
        self._watch.undo_draws()
        restore(self._watch.state.snapshots)

    def _note(self, reason: str) -> None:
        self.lasting = self.lasting or reason.replace("the model", "it").replace("recorded", "taken back")
        if not self._may_last:
            raise Abandoned

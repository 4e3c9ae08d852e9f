"""Runs work, such as a compile, on a background thread."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class _Abandoned(BaseException):
    pass


class Background(Generic[Result]):
    """Runs `work` on a thread. `work` gets a function to call periodically, which raises when the process exits."""

    def __init__(self, work: Callable[[Callable[[], None]], Result]) -> None:
        self.result: Result | None = None
        self.error: Exception | None = None
        self._abandoned = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(work,), name="sol compile", daemon=True)
        atexit.register(self._abandon)
        self._thread.start()

    def running(self) -> bool:
        """Whether the work is still going on. In a forked child it is over, with no result."""
        return self._process == os.getpid() and self._thread.is_alive()

    def _run(self, work: Callable[[Callable[[], None]], Result]) -> None:
        try:
            self.result = work(self._check)
        except Exception as error:
            self.error = error.with_traceback(None)
        except _Abandoned:
            return
        atexit.unregister(self._abandon)

    def _check(self) -> None:
        if self._abandoned:
            raise _Abandoned

    def _abandon(self) -> None:
        """Stops the thread at exit. Python would otherwise kill it in the middle of C++ code."""
        self._abandoned = True
        if self.running():
            self._thread.join()

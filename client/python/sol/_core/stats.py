"""sol.stats. Calls are counted here, and compiles and copies in libsol."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator

from sol import _native

_counters = Counter(dict.fromkeys(("compiled_calls", "eager_calls", "fallback_ops"), 0))  # Added to libsol's.
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counters[name] += amount


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leaves out what libsol counts meanwhile, for work that the user has not asked for."""
    before = dict(_native.counters())
    try:
        yield
    finally:
        for name, now in dict(_native.counters()).items():
            count(name, before[name] - now)


def stats() -> dict[str, int]:
    """This process's counters, which docs/usage.md explains."""
    with _lock:
        counters = _counters.copy()
    counters.update(dict(_native.counters()))
    return dict(counters)

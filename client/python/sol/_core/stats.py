"""sol.stats. Calls are counted here, and compiles and copies in libsol."""

import os
import threading

from sol import _native

_counters = dict.fromkeys(("compiled_calls", "eager_calls", "fallback_ops"), 0)
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counters[name] += amount


def stats() -> dict[str, int]:
    """This process's counters, which docs/usage.md explains."""
    with _lock:
        return _counters | dict(_native.counters())

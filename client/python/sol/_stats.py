import os
import threading

from . import _native

_NAMES = (
    "compiled_calls",
    "eager_calls",
    "fallback_ops",
    "networks_compiled",
    "network_hits",
    "kernels_compiled",
    "kernel_hits",
    "tuning_trials",
)
_TRAFFIC = ("weight_bytes_uploaded", "bytes_uploaded", "bytes_downloaded")
_counters = dict.fromkeys(_NAMES, 0)
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counters[name] += amount


def stats() -> dict[str, int]:
    """This process's counters, which docs/usage.md explains."""
    with _lock:
        return _counters | dict(zip(_TRAFFIC, _native.traffic(), strict=True))

"""The roofline model: the least time in which the machine could run a kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from sol import _native


class Ceilings(NamedTuple):
    """The machine's peak rates, as microbenchmarks measure them."""

    operations: float  # float32 operations per second, with a multiply-add counting as two.
    memory_bytes: float  # Bytes read from memory per second.
    cache_bytes: float  # Bytes read from the cores' L2 caches per second.
    cache_size: int  # The size of the last-level cache.


@functools.cache
def ceilings(threads: int, runtime: str = "cpu") -> Ceilings:
    return Ceilings(*_native.measure_ceilings(runtime, threads))


def least_seconds(launches: Sequence[_native.Timing], machine: Ceilings) -> list[float]:
    """Each launch's roofline time. Weights count as cached only if all fit, and other tensors as far as they fit."""
    weights = sum(dict(pair for launch in launches for pair in launch.weights).values())
    bounds = []
    for launch in launches:
        own = sum(size for _, size in launch.weights)
        uncached = (own if weights > machine.cache_size else 0) + max(launch.bytes - own - machine.cache_size, 0)
        arithmetic = launch.operations / machine.operations
        bounds.append(max(arithmetic, launch.bytes / machine.cache_bytes, uncached / machine.memory_bytes))
    return bounds

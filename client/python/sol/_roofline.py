"""The least time in which the machine could run a kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from . import _native


class Ceilings(NamedTuple):
    """Measured by loops that do nothing else."""

    operations: float  # In float32 a second, with a multiply-add counting as two.
    memory_bytes: float  # Read in a second.
    cache_bytes: float  # The same from each core's second-level cache.
    cache_size: int  # Of the last level.


@functools.cache
def ceilings(threads: int, runtime: str = "cpu") -> Ceilings:
    return Ceilings(*_native.measure_ceilings(runtime, threads))


def least_seconds(launches: Sequence[_native.Timing], machine: Ceilings) -> list[float]:
    """Weights come from memory unless all of them fit the cache, and a launch's other tensors unless they do."""
    weights = sum(dict(pair for launch in launches for pair in launch.weights).values())
    bounds = []
    for launch in launches:
        own = sum(size for _, size in launch.weights)
        uncached = (own if weights > machine.cache_size else 0) + max(launch.bytes - own - machine.cache_size, 0)
        bounds.append(
            max(
                launch.operations / machine.operations,
                launch.bytes / machine.cache_bytes,
                uncached / machine.memory_bytes,
            )
        )
    return bounds

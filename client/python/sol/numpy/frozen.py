"""Under a quantizing precision, a function's weights become part of its programs. This notices when they change."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sol._core.program.arrays import Array
from sol._core.program.runner import Runner

# One graph may serve several layers, each with its own weights.
_MOST_KEPT = 256
_MOST_SAMPLED = 4096


def _sample_of(weights: Array) -> bytes:
    return weights.flat[:: weights.size // _MOST_SAMPLED | 1].tobytes()


class _Held(NamedTuple):
    runner: Runner
    sources: list[Array]  # Kept alive, so that their addresses are not reused.
    samples: list[bytes]


class FrozenWeights:
    """The runners of one graph, by their weights. NumPy counts no versions, so samples of the values stand in."""

    def __init__(self) -> None:
        self._held: list[_Held] = []

    def runners(self) -> list[Runner]:
        return [each.runner for each in self._held]

    def runner_for(self, weights: dict[int, Array], make: Callable[[dict[int, Array]], Runner]) -> Runner:
        sources = list(weights.values())
        samples = list(map(_sample_of, sources))
        for each in self._held:
            if each.samples == samples and all(map(_is_same, each.sources, sources)):
                return each.runner
        current = [each for each in self._held if each.samples == list(map(_sample_of, each.sources))]
        made = _Held(make({position: np.ascontiguousarray(x) for position, x in weights.items()}), sources, samples)
        self._held = [made, *current][:_MOST_KEPT]
        return made.runner


def _is_same(held: Array, given: Array) -> bool:
    """A small array arrives as a new copy in each call."""
    return held.__array_interface__ == given.__array_interface__ or np.array_equal(held, given, equal_nan=True)

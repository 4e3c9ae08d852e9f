"""Timing in rounds, in each of which every peer has one turn.

A shared machine's speed drifts by more than the peers differ. So two peers are compared within each round, where they
have met the same machine, and the figure is the median of those ratios.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Runner = Callable[[], Any]

# A call that is shorter than this is timed after an untimed one, and several times in a row.
SHORT_SECONDS = 0.15
FEWEST_ROUNDS = 5
# SOL is tuned for this long before its speed is measured, as the daemon would tune it on an idle machine.
TUNING_SECONDS = 10


@dataclass(frozen=True)
class Rounds:
    seconds: Mapping[str, list[float]]  # For each peer, one time for each round.

    @classmethod
    def of(cls, rounds: Iterable[Mapping[str, float]]) -> "Rounds":
        rounds = list(rounds)
        return cls({peer: [each[peer] for each in rounds] for peer in rounds[0]})

    def medians(self, scale: float = 1) -> dict[str, float]:
        return {peer: scale * statistics.median(times) for peer, times in self.seconds.items()}

    def ratio(self, over: str, under: str) -> float:
        """The time of one peer over another's."""
        return statistics.median(a / b for a, b in zip(self.seconds[over], self.seconds[under], strict=True))

    def speed(self, peer: str, rivals: Iterable[str]) -> float:
        """Against the rival that leaves it the least lead. Each round's fastest would be the luckiest, not the best."""
        return min(self.ratio(rival, peer) for rival in rivals)


def has_bfloat() -> bool:
    """Whether the processor multiplies bfloat16, without which that precision is not timed."""
    return not {"avx512_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def timed(runner: Runner) -> float:
    start = time.perf_counter()
    runner()
    return time.perf_counter() - start


def _turn(runner: Runner) -> float:
    first = timed(runner)  # It takes the caches and the cores over from the peer before.
    return first if first > SHORT_SECONDS else statistics.median(timed(runner) for _ in range(3))


def in_turns(runners: Mapping[str, Runner], seconds: float) -> Rounds:
    times: dict[str, list[float]] = {peer: [] for peer in runners}
    order = random.Random(0)  # Following another thread pool costs a little, so nobody always does.
    rounds, until = 0, time.monotonic() + seconds
    while rounds < FEWEST_ROUNDS or time.monotonic() < until:
        for peer in order.sample(list(runners), len(runners)):
            times[peer].append(_turn(runners[peer]))
        rounds += 1
    return Rounds(times)


def time_over(runner: Runner, base: Runner, seconds: float) -> float:
    """Of two that take turns alone, which shows smaller differences than a long round does."""
    return in_turns({"own": runner, "base": base}, seconds).ratio("own", "base")

"""sol.explain: what SOL has made of a model."""

import dataclasses
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _log, _native
from ._request import Plan

_TIMED_RUNS = 3


@dataclass(frozen=True)
class KernelReport:
    symbol: str
    operators: str  # Those fused into it.
    output: str
    launches: int
    schedule: str
    seconds: float  # Of all its launches in one call.


@dataclass(frozen=True)
class NetworkReport:
    name: str
    hash: str
    hit: bool  # Whether this process found it in the cache.
    miss: str  # Why it had to be compiled, when it was.
    kernels: list[KernelReport]
    inference_bytes: int = 0  # The estimated peak memory, as in the log.
    training_bytes: int | None = None


@dataclass(frozen=True)
class Fallback:
    operator: str
    reason: str
    count: int  # In one call.


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    networks: list[NetworkReport]
    fallbacks: list[Fallback]
    refusals: dict[str, int]  # Why whole calls were not compiled directly, and how many.

    def source(self) -> str:
        """The generated code of each kernel."""
        symbols = dict.fromkeys(kernel.symbol for network in self.networks for kernel in network.kernels)
        return "".join(f"; {symbol}\n{_native.kernel_source(symbol)}\n" for symbol in symbols)

    def __repr__(self) -> str:
        parts = [] if self.networks else [_log.printable(f"{self.name}: nothing has been compiled")]
        for network in self.networks:
            origin = "from the cache, and compiled at first" if network.hit else "compiled"
            total = sum(kernel.seconds for kernel in network.kernels)
            heading = f"{network.name} ({network.hash[:8]}): {total * 1e3:.3f} ms; {origin} because {network.miss}"
            rows = [_row_of(kernel, total) for kernel in sorted(network.kernels, key=lambda k: -k.seconds)]
            parts.append(_log.printable(heading) + "\n" + _table(rows))
        if self.fallbacks:
            parts.append("Operators that PyTorch runs:\n" + _table(list(map(dataclasses.asdict, self.fallbacks))))
        if self.refusals:
            rows = [{"calls": calls, "reason": reason} for reason, calls in self.refusals.items()]
            parts.append("Calls that were not compiled directly:\n" + _table(rows))
        return "\n\n".join(parts)


def _table(rows: list[dict[str, Any]]) -> str:
    return _native.render_report(json.dumps(rows)).rstrip()


def _row_of(kernel: KernelReport, total: float) -> dict[str, Any]:
    return {
        "kernel": kernel.symbol[:9],
        "ms": f"{kernel.seconds * 1e3:.3f}",
        "share": f"{kernel.seconds / total:.0%}" if total else "",
        "launches": kernel.launches,
        "schedule": kernel.schedule,
        "output": kernel.output,
        "operators": kernel.operators,
    }


def report_on(name: str, plan: Plan, profile: Callable[[], list[float]]) -> NetworkReport:
    notes = json.loads(plan.executable.notes)
    runs = [profile() for _ in range(_TIMED_RUNS)]
    seconds = map(statistics.median, zip(*runs, strict=True))
    kernels = [KernelReport(**kernel, seconds=time) for kernel, time in zip(notes["kernels"], seconds, strict=True)]
    return NetworkReport(name, plan.hash, plan.hit, plan.miss or notes["miss"], kernels, *plan.footprint)


def explain(model: Any) -> Explanation:
    """The kernels, schedules, times and fallbacks of a model from ``sol.optimize``. Print the result, or read it."""
    if "torch" in sys.modules:
        from .pytorch import explanation, wrappers

        if (dispatcher := wrappers.dispatcher_in(model)) is not None:
            return explanation.explain(dispatcher)
    raise TypeError(f"sol.explain takes what sol.optimize has returned, not this {type(model).__name__}")

"""sol.explain: what SOL has made of a model."""

import dataclasses
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _log, _native
from ._explain_files import page_of, trace_of
from ._request import Plan
from ._roofline import ceilings, least_seconds

_FEWEST_RUNS = 3
_MOST_RUNS = 25
_TIMED_SECONDS = 1


@dataclass(frozen=True)
class KernelReport:
    symbol: str
    operators: str  # Those fused into it.
    output: str
    launches: int
    schedule: str
    seconds: float  # Of all its launches in one call. 0 if it only prepares frozen weights.
    roofline_seconds: float = 0.0  # The least that this machine's arithmetic and memory allow. 0 on a GPU.


@dataclass(frozen=True)
class LaunchReport:
    kernel: int  # Its position among the network's.
    seconds: float
    roofline_seconds: float
    sources: list[int]  # The positions of the launches whose results it reads.


@dataclass(frozen=True)
class Transfers:
    """What one call spends beside its kernels."""

    checksum_bytes: int  # Of weights, which are uploaded again if their checksums have changed. 0 with ``freeze``.
    checksum_seconds: float
    copied_bytes: int  # Of inputs and results.

    def summary(self) -> str:
        checks = f"{self.checksum_seconds * 1e3:.3f} ms to checksum {_log.megabytes(self.checksum_bytes)} of weights"
        return f"{checks if self.checksum_bytes else 'no checksums'}, {_log.megabytes(self.copied_bytes)} copied"


@dataclass(frozen=True)
class NetworkReport:
    name: str
    hash: str
    hit: bool  # Whether this process found it in the cache.
    miss: str  # Why it had to be compiled, when it was.
    kernels: list[KernelReport]
    inference_bytes: int = 0  # The estimated peak memory, as in the log.
    training_bytes: int | None = None
    launches: list[LaunchReport] = field(default_factory=list)  # Of one call, in order.
    transfers: Transfers | None = None  # For a device with memory of its own.

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def roofline_seconds(self) -> float:
        return sum(kernel.roofline_seconds for kernel in self.kernels)

    def summary(self) -> str:
        origin = "from the cache, and compiled at first" if self.hit else "compiled"
        share = f", {_percent(self.roofline_seconds, self.seconds)} of its roofline" if self.roofline_seconds else ""
        beside = share if self.transfers is None else f" in kernels, {self.transfers.summary()}"
        return f"{self.seconds * 1e3:.3f} ms{beside}; {origin} because {self.miss}"

    def rows(self) -> list[dict[str, Any]]:
        """One for each kernel, the slowest first."""
        total = self.seconds
        return [
            {
                "kernel": kernel.symbol[:9],
                "ms": f"{kernel.seconds * 1e3:.3f}" if kernel.seconds else "once",
                "share": _percent(kernel.seconds, total),
                "roofline": _percent(kernel.roofline_seconds, kernel.seconds) if self.roofline_seconds else "",
                "launches": kernel.launches,
                "schedule": kernel.schedule,
                "output": kernel.output,
                "operators": kernel.operators,
            }
            for kernel in sorted(self.kernels, key=lambda kernel: -kernel.seconds)
        ]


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
    framework: str = "PyTorch"  # What runs the fallbacks.

    def source(self) -> str:
        """The generated code of each kernel."""
        symbols = dict.fromkeys(kernel.symbol for network in self.networks for kernel in network.kernels)
        return "".join(f"; {symbol}\n{_native.kernel_source(symbol)}\n" for symbol in symbols)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes each launch as JSON that ui.perfetto.dev opens."""
        Path(path).write_text(trace_of(self), encoding="utf-8")

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a page with the tables and the fused graph."""
        Path(path).write_text(page_of(self), encoding="utf-8")

    def shortfalls(self) -> dict[str, list[dict[str, Any]]]:
        """The tables of what was not compiled, by their headings."""
        tables = {
            f"Operators that {self.framework} runs": list(map(dataclasses.asdict, self.fallbacks)),
            "Calls that were not compiled directly": [{"calls": n, "reason": why} for why, n in self.refusals.items()],
        }
        return {heading: rows for heading, rows in tables.items() if rows}

    def __repr__(self) -> str:
        parts = [] if self.networks else [_log.printable(f"{self.name}: nothing has been compiled")]
        for network in self.networks:
            heading = f"{network.name} ({network.hash[:8]}): {network.summary()}"
            parts.append(_log.printable(heading) + "\n" + _table(network.rows()))
        parts += [f"{heading}:\n{_table(rows)}" for heading, rows in self.shortfalls().items()]
        return "\n\n".join(parts)


def _table(rows: list[dict[str, Any]]) -> str:
    return _native.render_report(json.dumps(rows)).rstrip()


def _percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else ""


def _launches_of(runs: list[list[_native.Timing]], executable: _native.Executable) -> list[LaunchReport]:
    on_gpu = isinstance(executable, (_native.Offload, _native.InPlace))
    bounds = [0.0] * len(runs[0]) if on_gpu else least_seconds(runs[0], ceilings(executable.threads))
    writers: dict[int, int] = {}
    launches = []
    for position, (timing, least) in enumerate(zip(runs[0], bounds, strict=True)):
        *inputs, output = timing.buffers
        seconds = statistics.median(run[position].seconds for run in runs)
        launches.append(LaunchReport(timing.kernel, seconds, least, [writers[b] for b in inputs if b in writers]))
        writers[output] = position
    return launches


def report_on(name: str, plan: Plan, profile: Callable[[], list[_native.Timing]]) -> NetworkReport:
    notes = json.loads(plan.executable.notes)
    runs: list[list[_native.Timing]] = []
    device = plan.executable if isinstance(plan.executable, _native.Offload) else None
    before = device.costs() if device else (0, 0.0, 0)
    until = time.monotonic() + _TIMED_SECONDS
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.monotonic() < until):
        runs.append(profile())
    transfers = None
    if device:
        checked, taken, copied = ((now - then) / len(runs) for now, then in zip(device.costs(), before, strict=True))
        transfers = Transfers(int(checked), taken, int(copied))
    launches = _launches_of(runs, plan.executable)
    totals = [[0.0, 0.0] for _ in notes["kernels"]]
    for launch in launches:
        totals[launch.kernel][0] += launch.seconds
        totals[launch.kernel][1] += launch.roofline_seconds
    kernels = [
        KernelReport(**kernel, seconds=seconds, roofline_seconds=least)
        for kernel, (seconds, least) in zip(notes["kernels"], totals, strict=True)
    ]
    return NetworkReport(
        name, plan.hash, plan.hit, plan.miss or notes["miss"], kernels, *plan.footprint, launches, transfers
    )


def explain(model: Any) -> Explanation:
    """The kernels, schedules, times and fallbacks of a model from ``sol.optimize``. Print the result, or read it."""
    if isinstance(found := getattr(model, "_sol_explain", lambda: None)(), Explanation):
        return found
    if "sol.pytorch.wrappers" in sys.modules:
        from .pytorch import explanation, wrappers

        if (dispatcher := wrappers.dispatcher_in(model)) is not None:
            return explanation.explain(dispatcher)
    raise TypeError(f"sol.explain takes what sol.optimize has returned, not this {type(model).__name__}")

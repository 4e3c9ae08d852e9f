"""The times and schedules of a plan's kernels, as sol.explain shows them."""

import json
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sol import _native

from . import log
from .buffer_uses import bytes_in_use, layers_of_steps
from .request import Plan
from .roofline import ceilings, least_seconds

_FEWEST_RUNS = 3
_MOST_RUNS = 25
_TIMED_SECONDS = 1
_MOST_LAYERS = 3
_PLOT_WIDTH = 60
_BARS = "▁▂▃▄▅▆▇█"
# By the numbers of SolFunction.
_FUNCTIONS = ("matmul", "convolution", "convolution's gradient", "attention", "attention's gradient")


@dataclass(frozen=True)
class KernelReport:
    symbol: str
    operators: str  # The operators that are fused into it.
    output: str
    launches: int
    schedule: str
    seconds: float  # Of all its launches in one call. 0 if it only prepacks frozen weights.
    roofline_seconds: float = 0.0  # The lower bound from this machine's peak arithmetic and bandwidth. 0 on a GPU.
    ends: str = ""  # Why its fusion group ends where it does.
    layers: tuple[str, ...] = ()  # Those whose weights it uses. Without weights, "after" and the layer before it.
    is_library_call: bool = False  # If so, it stands for all calls of one of the framework's functions.


@dataclass(frozen=True)
class LaunchReport:
    kernel: int  # An index into the network's `kernels`.
    seconds: float
    roofline_seconds: float
    sources: list[int]  # The positions of the launches whose results it reads.
    bytes_in_use: int = 0  # Of the tensors that are needed then or later, without the weights.


@dataclass(frozen=True)
class Transfers:
    """What one call spends beside its kernels."""

    checksum_bytes: int  # Of weights, which are uploaded again if their checksums have changed. 0 with ``freeze``.
    checksum_seconds: float
    copied_bytes: int  # Of inputs and results.

    def summary(self) -> str:
        checks = f"{self.checksum_seconds * 1e3:.3f} ms to checksum {log.megabytes(self.checksum_bytes)} of weights"
        return f"{checks if self.checksum_bytes else 'no checksums'}, {log.megabytes(self.copied_bytes)} copied"


@dataclass(frozen=True)
class NetworkReport:
    name: str
    hash: str
    hit: bool  # Whether this process found it in the cache.
    miss: str  # Why it had to be compiled, when it was.
    kernels: list[KernelReport]
    inference_bytes: int = 0  # The estimated peak memory, as in the log.
    training_bytes: int | None = None
    prepacked_bytes: int = 0  # Of the weights that were made from frozen ones, such as by quantizing them.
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
        total, is_named = self.seconds, any(kernel.layers for kernel in self.kernels)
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
                **({"layers": log.listed(kernel.layers, _MOST_LAYERS)} if is_named else {}),
            }
            for kernel in sorted(self.kernels, key=lambda kernel: -kernel.seconds)
        ]

    def memory_plot(self) -> str:
        """The memory in use from the first launch to the last, as one line of bars."""
        used = [launch.bytes_in_use for launch in self.launches]
        if not any(used):
            return ""
        width = -(-len(used) // _PLOT_WIDTH)
        peaks = [max(used[start : start + width]) for start in range(0, len(used), width)]
        bars = "".join(_BARS[(len(_BARS) - 1) * peak // max(used)] for peak in peaks)
        return f"memory over the call, without the weights: {bars} up to {log.megabytes(max(used))}"

    def endings(self) -> list[dict[str, Any]]:
        """One row for each reason why fusion groups end, with their kernels."""
        kernels: dict[str, list[str]] = {}
        for kernel in filter(lambda kernel: not kernel.is_library_call, self.kernels):
            kernels.setdefault(kernel.ends, []).append(kernel.symbol[:9])
        return [{"a group ends because": reason, "kernels": " ".join(names)} for reason, names in kernels.items()]


def _percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else ""


def _launches_of(runs: list[list[_native.Timing]], plan: Plan, places: dict[int, int]) -> list[LaunchReport]:
    """`places` has the position among the kernels' reports for each library function."""
    executable = plan.executable
    used = bytes_in_use(executable, runs[0], plan.network.dimensions)
    bounds = least_seconds(runs[0], ceilings(executable.threads)) if executable.is_on_host else [0.0] * len(runs[0])
    writers: dict[int, int] = {}
    launches = []
    for position, (timing, least) in enumerate(zip(runs[0], bounds, strict=True)):
        inputs, outputs = timing.buffers[: -timing.outputs], timing.buffers[-timing.outputs :]
        seconds = statistics.median(run[position].seconds for run in runs)
        kernel = places[timing.function] if timing.kernel < 0 else timing.kernel
        sources = [writers[buffer] for buffer in inputs if buffer in writers]
        launches.append(LaunchReport(kernel, seconds, least, sources, used[position]))
        writers |= dict.fromkeys(outputs, position)
    return launches


def report_on(
    name: str, plan: Plan, profile: Callable[[], list[_native.Timing]], owners: Mapping[int, str] | None = None
) -> NetworkReport:
    """`owners` has the layer of each input that is a weight."""
    notes = json.loads(plan.executable.notes)
    runs: list[list[_native.Timing]] = []
    before = plan.executable.copy_costs()
    until = time.monotonic() + _TIMED_SECONDS
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.monotonic() < until):
        runs.append(profile())
    transfers = None
    if plan.executable.copies:
        after = plan.executable.copy_costs()
        checked, taken, copied = ((now - then) / len(runs) for now, then in zip(after, before, strict=True))
        transfers = Transfers(int(checked), taken, int(copied))
    calls = Counter(timing.function for timing in runs[0] if timing.kernel < 0)
    places = {function: place for place, function in enumerate(calls, len(notes["kernels"]))}
    launches = _launches_of(runs, plan, places)
    layers: dict[int, dict[str, None]] = defaultdict(dict)
    steps = plan.executable.steps_at(plan.network.dimensions)
    for step, names in zip(steps, layers_of_steps(plan.executable, steps, owners or {}), strict=True):
        layers[places.get(step.function, -1) if step.kernel < 0 else step.kernel] |= dict.fromkeys(names)
    common = {"symbol": "library", "output": "", "schedule": "the framework's kernel", "is_library_call": True}
    notes["kernels"] += [common | {"operators": _FUNCTIONS[f], "launches": count} for f, count in calls.items()]
    totals = [[0.0, 0.0] for _ in notes["kernels"]]
    for launch in launches:
        totals[launch.kernel][0] += launch.seconds
        totals[launch.kernel][1] += launch.roofline_seconds
    kernels = [
        KernelReport(**kernel, seconds=seconds, roofline_seconds=least, layers=tuple(layers[number]))
        for number, (kernel, (seconds, least)) in enumerate(zip(notes["kernels"], totals, strict=True))
    ]
    return NetworkReport(name, plan.hash, plan.hit, plan.miss, kernels, *plan.footprint, launches, transfers)

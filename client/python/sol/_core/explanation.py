"""What sol.explain returns."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sol import _native

from . import log
from .explanation_files import page_of, trace_of
from .quantization.state import QuantizationReport
from .reports import NetworkReport


@dataclass(frozen=True)
class Fallback:
    operator: str
    reason: str
    count: int  # In one call.
    line: str = ""  # Of the user's code, where it is first called.


@dataclass(frozen=True)
class CallTime:
    """A whole call, with its guards, its fallbacks and any backward pass, beside the same call in the framework."""

    name: str
    seconds: float
    framework_seconds: float

    def summary(self, framework: str) -> str:
        times = f"{self.seconds * 1e3:.3g} ms a call, and {self.framework_seconds * 1e3:.3g} ms in {framework}"
        return f"{self.name}: {times}, so {self.framework_seconds / self.seconds:.2f} times as fast"


@dataclass(frozen=True)
class FixedSize:
    size: str
    fixed_by: str  # The operator or the Python, with its line.


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    networks: list[NetworkReport]
    fallbacks: list[Fallback]
    refusals: dict[str, int]  # Each reason why whole calls were not compiled directly, with its count.
    framework: str = "PyTorch"  # What runs the fallbacks.
    times: list[CallTime] = field(default_factory=list)  # One for each kind of call.
    fixed_sizes: list[FixedSize] = field(default_factory=list)  # Those that would otherwise be variable.
    library_calls: list[Fallback] = field(default_factory=list)  # Those between plans, such as custom operators.
    quantization: list[QuantizationReport] = field(default_factory=list)  # Under the precisions "int8" and "int4".

    def source(self) -> str:
        """The generated code of each kernel."""
        kernels = [kernel for network in self.networks for kernel in network.kernels]
        symbols = dict.fromkeys(kernel.symbol for kernel in kernels if not kernel.is_library_call)
        return "".join(f"; {symbol}\n{_native.kernel_source(symbol)}\n" for symbol in symbols)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes each launch as JSON that ui.perfetto.dev opens."""
        Path(path).write_text(trace_of(self.networks), encoding="utf-8")

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a page with the tables and the fused graph."""
        times = [time.summary(self.framework) for time in self.times]
        Path(path).write_text(page_of(self.name, times, self.networks, self.shortfalls()), encoding="utf-8")

    def shortfalls(self) -> dict[str, list[dict[str, Any]]]:
        """The tables of what was not compiled, or not exactly, by their headings."""
        tables = {
            **{log.printable(report.summary()): report.rows() for report in self.quantization},
            f"Operators that {self.framework} runs": list(map(dataclasses.asdict, self.fallbacks)),
            "Library calls between plans": list(map(dataclasses.asdict, self.library_calls)),
            "Sizes that are fixed": [{"size": each.size, "fixed by": each.fixed_by} for each in self.fixed_sizes],
            "Calls that were not compiled directly": [{"calls": n, "reason": why} for why, n in self.refusals.items()],
        }
        return {heading: rows for heading, rows in tables.items() if rows}

    def __repr__(self) -> str:
        parts = ["\n".join(log.printable(time.summary(self.framework)) for time in self.times)] if self.times else []
        parts += [] if self.networks else [log.printable(f"{self.name}: nothing has been compiled")]
        for network in self.networks:
            heading = f"{network.name} ({network.hash[:8]}): {network.summary()}"
            parts.append(log.printable(heading) + "\n" + _table(network.rows()))
            parts += [plot] if (plot := network.memory_plot()) else []
            parts += [_table(network.endings())] if network.endings() else []
        parts += [f"{heading}:\n{_table(rows)}" for heading, rows in self.shortfalls().items()]
        return "\n\n".join(parts)


def _table(rows: list[dict[str, Any]]) -> str:
    return _native.render_report(json.dumps(rows)).rstrip()

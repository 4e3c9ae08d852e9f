"""An explanation as a Perfetto trace, and as a web page that needs no other file."""

import html
import json
from typing import Any

from . import log
from .reports import KernelReport, NetworkReport

_ROW = 26
_GUTTER = 150  # For the edges, left of the launches.
_BOX = 640
_BAR = 200
_PLOT = 120
_MOST_DRAWN = 2000

_STYLE = """
:root { color-scheme: light dark; font: 14px system-ui, sans-serif }
body { margin: 2em }
table { border-collapse: collapse; margin-bottom: 2em }
th, td { padding: .2em .7em; text-align: left; border-bottom: 1px solid #8884 }
svg text { font: 12px ui-monospace, monospace; fill: currentColor }
.launch { fill: #8882; stroke: #8888 } .time { fill: #d9822b } .least { fill: #2b7bd9 }
path { fill: none; stroke: #888 } g:hover path { stroke: #d9822b; stroke-width: 2 }
.memory { fill: #2b7bd966 }
"""


def trace_of(networks: list[NetworkReport]) -> str:
    """In the Trace Event format, with a track for each network."""
    events: list[dict[str, Any]] = []
    for track, network in enumerate(networks, 1):
        title = f"{network.name} ({network.hash[:8]})"
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": title}})
        clock = 0.0
        for launch in network.launches:
            kernel = network.kernels[launch.kernel]
            details = {"kernel": kernel.symbol, "output": kernel.output, "schedule": kernel.schedule}
            details |= {"ends": kernel.ends, "layers": ", ".join(kernel.layers)}
            details["roofline_us"] = f"{launch.roofline_seconds * 1e6:.1f}"
            span = {"ts": clock, "dur": launch.seconds * 1e6}
            events.append({"ph": "X", "name": kernel.operators, "pid": 1, "tid": track, **span, "args": details})
            clock += span["dur"]
    return json.dumps({"traceEvents": events})


def _text(value: object) -> str:
    return html.escape(log.printable(str(value)))


def _table(rows: list[dict[str, Any]]) -> str:
    head = "".join(f"<th>{_text(name)}</th>" for name in rows[0])
    body = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row.values()) + "</tr>\n" for row in rows)
    return f"<table><tr>{head}</tr>\n{body}</table>"


def _label(kernel: KernelReport) -> str:
    label = f"{kernel.output}  {kernel.operators}"
    return label if len(label) <= 84 else label[:83] + "…"


def _graph(network: NetworkReport) -> str:
    """Draws the launches as SVG, from top to bottom, with an arc to each from those whose results it reads."""
    launches = network.launches[:_MOST_DRAWN]
    longest = max((max(launch.seconds, launch.roofline_seconds) for launch in launches), default=0) or 1
    parts = []
    for row, launch in enumerate(launches):
        kernel, top, middle = network.kernels[launch.kernel], row * _ROW, row * _ROW + 11
        arcs = ""
        for source in launch.sources:
            bend, start = _GUTTER - min(14 * (row - source), _GUTTER), source * _ROW + 11
            arcs += f'<path d="M{_GUTTER} {start}C{bend} {start} {bend} {middle} {_GUTTER} {middle}"/>'
        bars = "".join(
            f'<rect class="{kind}" x="{_GUTTER + _BOX + 8}" y="{top + y}" height="{height}" '
            f'width="{_BAR * seconds / longest:.1f}"/>'
            for kind, y, height, seconds in (("time", 3, 10, launch.seconds), ("least", 14, 5, launch.roofline_seconds))
        )
        tip = f"{kernel.operators}: {launch.seconds * 1e6:.1f} µs, {kernel.schedule}"
        parts.append(
            f'<g><title>{_text(tip)}</title>{arcs}<rect class="launch" x="{_GUTTER}" y="{top}" width="{_BOX}" '
            f'height="22" rx="4"/><text x="{_GUTTER + 8}" y="{top + 15}">{_text(_label(kernel))}</text>{bars}</g>\n'
        )
    more = f"<p>{len(network.launches) - _MOST_DRAWN} more launches are not drawn.</p>"
    size = f'width="{_GUTTER + _BOX + _BAR + 16}" height="{len(launches) * _ROW}"'
    return f"<svg {size}>\n{''.join(parts)}</svg>{more if len(launches) < len(network.launches) else ''}"


def _memory(network: NetworkReport) -> str:
    """Draws the memory in use as an SVG area, with the launches from left to right."""
    used = [launch.bytes_in_use for launch in network.launches]
    if not any(used):
        return ""
    step, peak = _BOX / len(used), max(used)
    tops = "".join(f"V{_PLOT * (1 - each / peak):.1f}h{step:.3f}" for each in used)
    caption = f"<p>Memory over the call, without the weights: up to {log.megabytes(peak)}.</p>"
    return f'{caption}<svg width="{_BOX}" height="{_PLOT}"><path class="memory" d="M0 {_PLOT}{tops}V{_PLOT}z"/></svg>'


def page_of(
    name: str, times: list[str], networks: list[NetworkReport], shortfalls: dict[str, list[dict[str, Any]]]
) -> str:
    parts = [f"<h1>{_text(name)}</h1>", *(f"<p>{_text(time)}</p>" for time in times)]
    for network in networks:
        parts.append(f"<h2>{_text(network.name)} ({network.hash[:8]})</h2><p>{_text(network.summary())}</p>")
        if rows := network.rows():
            parts += [_table(rows), _memory(network), _table(network.endings())]
            parts.append("<p>Each box is a launch. Orange is its time, and blue its roofline.</p>")
            parts.append(_graph(network))
    for heading, rows in shortfalls.items():
        parts += [f"<h2>{heading}</h2>", _table(rows)]
    head = f'<meta charset="utf-8"><title>{_text(name)}</title><style>{_STYLE}</style>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(parts) + "\n</body></html>\n"

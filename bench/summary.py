"""What the inference figures of several models add up to, and their chart."""

import html
from collections.abc import Mapping, Sequence
from statistics import geometric_mean

PEERS = ("eager", "torch.compile", "compile-frozen", "onnxruntime", "openvino")

# The milliseconds of each peer, for one model at one batch size.
Times = Mapping[str, float]
Targets = dict[str, tuple[float, bool]]

FROZEN = "frozen / fastest peer"
DEFAULT = "default / faster of eager, torch.compile"
ONNX = "default / onnxruntime"
BFLOAT = "bfloat16 / float32"
TUNED = "tuned / heuristic"


def fastest_peer(times: Times) -> float:
    return min(times[peer] for peer in PEERS)


def geometric_means(cases: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: geometric_mean(case[name] for case in cases) for name in cases[0]}


def means(
    cases: Sequence[Times], each: Sequence[Mapping[str, float]], leeway: float
) -> tuple[dict[str, float], Targets]:
    """Geometric means of `each` case's speeds, and their targets. `leeway` scales those against the peers."""
    found = geometric_means(each)
    found |= {f"lowest {name}": min(case[name] for case in each) for name in (FROZEN, TUNED)}
    found[f"highest {TUNED}"] = max(case[TUNED] for case in each)
    # A peer that is near the roofline leaves less room than 1.2.
    goal = geometric_mean(min(1.2, 0.85 * fastest_peer(times) / times["roofline"]) for times in cases)
    floors = {FROZEN: goal * leeway, DEFAULT: 1.5 * leeway, ONNX: 0.9 * leeway, f"lowest {FROZEN}": leeway}
    floors |= {BFLOAT: 1.5, TUNED: 1.0}
    return found, {name: (round(floor, 2), True) for name, floor in floors.items()} | {
        f"highest {TUNED}": (1.15, False)
    }


_BARS = {
    "SOL with freeze": ("#1f6fd6", ("sol-frozen",)),
    "SOL": ("#7fb2f0", ("sol",)),
    "OpenVINO": ("#c2762b", ("openvino",)),
    "ONNX Runtime": ("#e0b07c", ("onnxruntime",)),
    "torch.compile, at its best": ("#8a8a8a", ("torch.compile", "compile-frozen")),
}


def chart(cases: Mapping[str, Times], caption: str) -> str:
    """An SVG picture with a group of bars for each model: its speed over eager's."""
    left, floor, height, bar, group = 40, 270, 210, 15, 95
    heights = {
        model: [times["eager"] / min(times[peer] for peer in names) for _, names in _BARS.values()]
        for model, times in cases.items()
    }
    top = int(max(map(max, heights.values()))) + 1
    width = max(left + group * len(cases), 760)
    parts = [f'<rect width="{width}" height="320" fill="#fff"/><text x="8" y="312">{html.escape(caption)}</text>']
    for tick in range(0, top + 1, -(-top // 6)):
        y = floor - height * tick / top
        parts.append(f'<path d="M{left - 6} {y:.1f}H{width}" stroke="#ddd"/><text x="8" y="{y + 4:.1f}">{tick}x</text>')
    for position, (label, (colour, _)) in enumerate(_BARS.items()):
        x = left + 135 * position
        parts.append(
            f'<rect x="{x}" y="14" width="12" height="12" fill="{colour}"/><text x="{x + 17}" y="24">{label}</text>'
        )
    for position, (model, values) in enumerate(heights.items()):
        x = left + group * position
        for i, (speed, (colour, _)) in enumerate(zip(values, _BARS.values(), strict=True)):
            size = height * speed / top
            place = f'x="{x + bar * i}" y="{floor - size:.1f}"'
            parts.append(f'<rect {place} width="{bar - 1}" height="{size:.1f}" fill="{colour}"/>')
        parts.append(f'<text x="{x + 37}" y="{floor + 16}" text-anchor="middle">{html.escape(model)}</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 320" font-family="sans-serif" font-size="12"'
    return f"<svg {frame}>\n" + "\n".join(parts) + "\n</svg>\n"

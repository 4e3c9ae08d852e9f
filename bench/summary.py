"""What the figures of several models add up to, the targets for that, and the chart of inference."""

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
UNFROZEN = "default's time / frozen"
ROOFLINE = "frozen / roofline"
DEPTHWISE = f"depthwise networks: {FROZEN}"
TRANSFORMERS = f"transformers at batch 16: {ROOFLINE}"
SPEED = "speed / faster of eager, torch.compile"

# The models that those two figures are the means of, with their like among the held-out ones.
_DEPTHWISE_MODELS = ("mobilenet-v2", "efficientnet-b0", "convnext-t", "mobilenet-v3")
_TRANSFORMER_MODELS = ("vit-b16", "bert", "gpt2-prompt", "minilm", "smollm2-prompt")


def geometric_means(cases: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: geometric_mean(case[name] for case in cases) for name in cases[0]}


def _targets(floors: Mapping[str, float], ceilings: Mapping[str, float], leeway: float = 1) -> Targets:
    """`leeway` is the share of the speed that is asked for."""
    lower = {name: (round(floor * leeway, 3), True) for name, floor in floors.items()}
    return lower | {name: (round(ceiling / leeway, 3), False) for name, ceiling in ceilings.items()}


def of_inference(
    cases: Mapping[tuple[str, int], Mapping[str, float]], leeway: float
) -> tuple[dict[str, float], Targets]:
    """Geometric means and extremes of the ratios of each model at each batch size, and their targets."""
    each = list(cases.values())
    found = geometric_means(each)
    found |= {f"lowest {name}": min(case[name] for case in each) for name in (FROZEN, TUNED)}
    found |= {f"highest {name}": max(case[name] for case in each) for name in (UNFROZEN, TUNED)}
    found[DEPTHWISE] = geometric_mean(case[FROZEN] for (model, _), case in cases.items() if model in _DEPTHWISE_MODELS)
    found[TRANSFORMERS] = geometric_mean(
        case[ROOFLINE] for (model, batch), case in cases.items() if model in _TRANSFORMER_MODELS and batch == 16
    )
    floors = {FROZEN: 1.3, f"lowest {FROZEN}": 1.05, DEPTHWISE: 1.5, TRANSFORMERS: 0.88, DEFAULT: 1.5, ONNX: 0.9}
    fixed = _targets({BFLOAT: 1.5, TUNED: 1.0}, {f"highest {TUNED}": 1.15})
    return found, _targets(floors, {UNFROZEN: 1.08}, leeway) | fixed


def of_training(each: Sequence[Mapping[str, float]], leeway: float) -> tuple[dict[str, float], Targets]:
    """The same for the ratios of each training task."""
    found = geometric_means([{name: case[name] for name in (SPEED, BFLOAT) if name in case} for case in each])
    found[f"lowest {SPEED}"] = min(case[SPEED] for case in each)
    return found, _targets({SPEED: 1.5, f"lowest {SPEED}": 1.15, BFLOAT: 1.5}, {}, leeway)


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

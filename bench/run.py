"""SOL beside its peers. Each part stands alone, and docs/performance.md has a section for each, and the method."""

import argparse
import compileall
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import calls
import deployed
import efficiency
import frameworks
import gpu
import gpu_plans
import real_files
import sequences
import sol
import summary
from everyday import compare as everyday
from everyday.job import JOBS as EVERYDAY_JOBS
from llm import figures as llm
from measure import BATCHES, BUILD, CLUSTERS, STARTS, benchmark, is_disturbed, kind_of, ratios_at
from models import HELD_OUT, MODELS
from quantised import figures as quantised
from summary import Targets
from training import HELD_OUT_TASKS, MEMORY_TASKS, TASKS

PARTS = {
    "inference": list(MODELS),
    "held-out": list(HELD_OUT),
    "quantised": quantised.JOBS,
    "llm": llm.JOBS,
    "kernels": list(efficiency.JOBS),
    "operators": ["operators"],
    "calls": list(calls.JOBS),
    "starts": list(STARTS),
    "everyday": list(EVERYDAY_JOBS),
    "training": list(TASKS),
    "training-held-out": list(HELD_OUT_TASKS),
    "training-memory": list(MEMORY_TASKS),
    "sequences": list(sequences.JOBS),
    "onnx": list(frameworks.ONNX),
    "onnx-files": list(real_files.JOBS),
    "keras": list(frameworks.KERAS),
    "software-gpus": list(gpu.JOBS),
    "gpu-plans": list(gpu_plans.JOBS),
    "deployed": list(deployed.JOBS),
    "daemon": ["daemon"],
    "cluster": list(CLUSTERS),
}
HELD_OUT_LEEWAY = 0.9


def show_ratios(ratios: dict[str, float], targets: Targets) -> int:
    """Returns how many have missed their targets."""
    misses = 0
    for name, ratio in ratios.items():
        verdict = ""
        if name in targets:
            bound, floor = targets[name]
            met = ratio >= bound if floor else ratio <= bound
            misses += not met
            verdict = f"  target {'>=' if floor else '<='} {bound}: {'met' if met else 'MISSED'}"
        print(f"  {name:50}{ratio:11.3f}{verdict}")
    return misses


def show(name: str, result: dict[str, Any]) -> int:
    """Returns how many of its targets it has missed."""
    figures = {figure: row for figure, row in result.items() if isinstance(row, dict) and figure != "ratios"}
    peers = list(dict.fromkeys(peer for row in figures.values() for peer in row))
    print(f"\n{name} on {result['machine']}, {result['date']}")
    print((" " * 20 + "".join(f"{peer:>16}" for peer in peers)).rstrip())
    for figure, row in figures.items():
        cells = (f"{row[peer]:.2f}" if peer in row else "" for peer in peers)
        print(f"{figure:20}" + "".join(f"{cell:>16}" for cell in cells))
    misses = show_ratios(result["ratios"], kind_of(name)[1])
    if is_disturbed(result):
        print(f"  DISTURBED: the host took {result['stolen']:.0%} of the processors' time; --resume measures it again")
    return misses


def means_of(part: str, results: list[dict[str, Any]]) -> tuple[dict[str, float], Targets]:
    """Empty for a part whose benchmarks have nothing in common."""
    leeway = HELD_OUT_LEEWAY if part.endswith("held-out") else 1
    if part in ("training", "training-held-out"):
        return summary.of_training([result["ratios"] for result in results], leeway)
    if part == "everyday":
        speeds = [{everyday.SPEED: result["ratios"][everyday.SPEED]} for result in results]
        return summary.geometric_means(speeds), {everyday.SPEED: (everyday.MEAN_TARGET, True)}
    if part == "onnx-files":
        means = summary.geometric_means([result["ratios"] for result in results])
        return means, {real_files.SPEED: (real_files.MEAN_TARGET, True)}
    speeds = [ratios_at(batch, result) for result in results for batch in BATCHES]
    if part == "quantised":
        return summary.geometric_means(speeds), quantised.mean_targets()
    if part in ("onnx", "keras"):
        return summary.geometric_means(speeds), frameworks.TARGETS
    if part in ("inference", "held-out"):
        return summary.of_inference(dict(zip(itertools.product(PARTS[part], BATCHES), speeds, strict=True)), leeway)
    return {}, {}


def summarize(part: str, results: dict[str, Any], chart: Path) -> int:
    """Shows the means of a part, if all of it has run on one kind of machine. Returns how many miss their targets."""
    own = [results[name] for name in PARTS[part] if name in results]
    if len(own) < len(PARTS[part]) or len({result["machine"] for result in own}) > 1:
        return 0
    machine = own[0]["machine"]
    means, targets = means_of(part, own)
    if not means:
        return 0
    results[part] = {"machine": machine, "ratios": means}
    print(f"\n{part} on {machine}: geometric means")
    misses = show_ratios(means, targets)
    if part == "inference":
        caption = f"Speed over eager PyTorch, in float32 at batch 1, on {machine}"
        chart.write_text(summary.chart({model: results[model]["batch_1_ms"] for model in MODELS}, caption))
        print(f"The chart: {chart}")
    return misses


def parse_options() -> argparse.Namespace:
    listing = "\n".join(f"  {part:19}{' '.join(names)}" for part, names in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog=f"parts, and their benchmarks:\n{listing}\n\nThe exit status is 1 if a target is missed.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a part, or one of its benchmarks; all by default")
    parser.add_argument("--json", type=Path, default=BUILD / "bench.json", metavar="FILE", help="is added to")
    parser.add_argument("--chart", type=Path, default=BUILD / "speed.svg", metavar="FILE")
    parser.add_argument("--resume", action="store_true", help="keep the undisturbed figures that the JSON file has")
    options = parser.parse_args()
    known = {name for names in PARTS.values() for name in names}
    options.names = list(dict.fromkeys(name for word in options.names or PARTS for name in PARTS.get(word, [word])))
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"unknown benchmark {unknown[0]!r}; there are\n{listing}")
    return options


def main() -> int:
    options = parse_options()
    # As pip does for an installed copy, and has done for the peers.
    compileall.compile_dir(Path(sol.__file__).parent, quiet=1)
    stored = json.loads(options.json.read_text()) if options.json.exists() else {}
    results = dict(stored) if options.resume else {}
    misses = 0

    def save() -> None:
        options.json.write_text(json.dumps(stored | results, indent=2) + "\n")

    for name in options.names:
        if name not in results or is_disturbed(results[name]):
            results[name] = benchmark(name)
        misses += show(name, results[name])
        save()  # A whole run takes hours.
    for part, names in PARTS.items():
        if not set(names).isdisjoint(options.names):
            misses += summarize(part, results, options.chart)
    save()
    print(f"\nTargets missed: {misses}. The same as JSON: {options.json}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())

"""SOL beside its peers, in one run. docs/performance.md describes the method."""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cluster
import daemon
import deployed
import efficiency
import frameworks
import gpu
import sol
import summary
from calls import JOBS
from models import HELD_OUT, MODELS
from training import TASKS

Speeds = Callable[[dict[str, float]], dict[str, float]]

STARTS = {"start-resnet50": "resnet50", "start-bert": "bert"}
CLUSTERS = {"cluster-resnet50": "resnet50", "cluster-bert": "bert"}
NAMES = [
    *MODELS,
    *HELD_OUT,
    *efficiency.JOBS,
    *STARTS,
    *CLUSTERS,
    *JOBS,
    *TASKS,
    *gpu.JOBS,
    *frameworks.ONNX,
    *frameworks.KERAS,
    *deployed.JOBS,
    "daemon",
]
BATCHES = (1, 16)
BUILD = Path(__file__).parents[1] / "build"
WARM_STARTS = 5
SPEED = "speed / faster of eager, torch.compile"
# Each figure is a ratio, with its target and whether that is a floor.
START_TARGETS = {
    "cold start / torch.compile's": (0.15, False),
    "warm start / torch.compile's": (0.10, False),
    "peak memory / eager's": (1.1, False),
}
TRAINING_TARGETS = {
    SPEED: (1.0, True),
    "peak memory / eager's": (1.0, False),
    "error of the memory estimate": (0.15, False),
}
TRAINING_MEAN_TARGET = 1.5
# Threads that meet at barriers lose many times the share that the host takes from one of them.
MOST_STOLEN = 0.02


def output_of(command: list[str], env: dict[str, str]) -> str:
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def environment(folder: str) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("SOL_")}
    # Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
    return env | {"SOL_CWD": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TMPDIR": folder}


def run_script(script: str, words: list[str], env: dict[str, str]) -> Any:
    print(" ".join(words), file=sys.stderr)
    return json.loads(output_of([sys.executable, str(Path(__file__).with_name(script)), *words], env).splitlines()[-1])


def machine(env: dict[str, str]) -> str:
    device, *_ = json.loads(output_of(["solctl", "devices", "--json"], env))
    return f"{device['model']}, {device['architecture']}, {len(os.sched_getaffinity(0))} cores"


def benchmark_calls(job: str, env: dict[str, str]) -> dict[str, Any]:
    seconds = run_script("calls.py", [job], env)
    return {
        "machine": machine(env),
        "latency_us": {peer: 1e6 * time for peer, time in seconds.items()},
        "ratios": {"time / eager's": seconds["sol"] / seconds["eager"]},
    }


def benchmark_training(task: str, env: dict[str, str]) -> dict[str, Any]:
    memory = {peer: run_script("training.py", [task, "memory", peer], env) for peer in ("eager", "sol")}
    seconds = run_script("training.py", [task, "speed"], env)
    ratios = [
        min(seconds["eager"], seconds["torch.compile"]) / seconds["sol"],
        memory["sol"]["peak"] / memory["eager"]["peak"],
        abs(memory["sol"]["estimate"] / memory["sol"]["training"] - 1),
    ]
    return {
        "machine": machine(env),
        "step_ms": {peer: 1e3 * time for peer, time in seconds.items()},
        "peak_memory_mb": {peer: figures["peak"] / 1e6 for peer, figures in memory.items()},
        "training_mb": {peer: figures["training"] / 1e6 for peer, figures in memory.items()},
        "estimate_mb": {"sol": memory["sol"]["estimate"] / 1e6},
        "ratios": dict(zip(TRAINING_TARGETS, ratios, strict=True)),
    }


def benchmark_daemon(name: str, env: dict[str, str]) -> dict[str, Any]:
    return {"ratios": run_script("daemon.py", [name], env), "machine": machine(env)}


def benchmark_efficiency(job: str, env: dict[str, str]) -> dict[str, Any]:
    return {"ratios": run_script("efficiency.py", [job], env), "machine": machine(env)}


def vulkan_drivers(env: dict[str, str]) -> dict[str, str]:
    """The system's, with the lavapipe that ./dev has installed in place of its own."""
    if "RECENT_VULKAN" not in env:
        return {}
    installed = [file for root in ("/etc", "/usr/share") for file in Path(root).glob("vulkan/icd.d/*.json")]
    cards = [file for file in installed if not file.name.startswith("lvp_")]
    recent = Path(env["RECENT_VULKAN"]).glob("share/vulkan/icd.d/*.json")
    # It fails to load after the others, which bring older libraries. SOL still numbers a card first.
    return {"VK_ICD_FILENAMES": ":".join(map(str, [*recent, *cards]))}


def benchmark_gpu(job: str, env: dict[str, str]) -> dict[str, Any]:
    return dict(run_script("gpu.py", [job], vulkan_drivers(env) | env))


def at_each_batch(script: str, job: str, speeds: Speeds, env: dict[str, str]) -> dict[str, Any]:
    """Each batch size has SOL's tuning to itself."""
    result: dict[str, Any] = {"machine": machine(env), "ratios": {}}
    for batch in BATCHES:
        output_of(["solctl", "cache", "clear"], env)
        times = {peer: 1e3 * seconds for peer, seconds in run_script(script, [job, str(batch)], env).items()}
        result[f"batch_{batch}_ms"] = times
        result["ratios"] |= {f"{batch}: {name}": speed for name, speed in speeds(times).items()}
    return result


def benchmark_inference(model: str, env: dict[str, str]) -> dict[str, Any]:
    # Inductor's compiles are not timed, and so are kept for later runs.
    kept = env | {"TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"), "TMPDIR": tempfile.gettempdir()}
    return at_each_batch("inference.py", model, summary.speeds, kept)


def benchmark_framework(job: str, env: dict[str, str]) -> dict[str, Any]:
    return at_each_batch("frameworks.py", job, frameworks.speeds, env)


def benchmark_deployed(job: str, env: dict[str, str]) -> dict[str, Any]:
    result: dict[str, Any] = {"machine": machine(env), "ratios": {}}
    for batch in BATCHES:
        seconds = run_script("deployed.py", [job, str(batch)], env)
        result["ratios"][f"{batch}: {deployed.LATENCY}"] = seconds.pop(deployed.LATENCY)
        result[f"batch_{batch}_ms"] = {peer: 1e3 * time for peer, time in seconds.items()}
    return result


def benchmark_starts(name: str, env: dict[str, str]) -> dict[str, Any]:
    def measure(peer: str) -> Any:
        return run_script("starts.py", [STARTS[name], peer], env)

    eager = measure("eager")
    cold = {peer: measure(peer) for peer in ("torch.compile", "sol-untuned")}
    output_of(["solctl", "cache", "clear"], env)
    cold["sol"] = measure("sol")
    warm = [{peer: measure(peer) for peer in ("torch.compile", "sol")} for _ in range(WARM_STARTS)]

    warm_seconds = {peer: statistics.median(run[peer]["seconds"] for run in warm) for peer in warm[0]}
    peaks = {peer: max(run[peer]["peak_bytes"] for run in [cold, *warm]) for peer in warm[0]}
    ratios = [
        cold["sol-untuned"]["seconds"] / cold["torch.compile"]["seconds"],
        warm_seconds["sol"] / warm_seconds["torch.compile"],
        peaks["sol"] / eager["peak_bytes"],
    ]
    return {
        "machine": machine(env),
        "cold_start_s": {peer: run["seconds"] for peer, run in {"eager": eager, **cold}.items()},
        "warm_start_s": warm_seconds,
        "peak_memory_mb": {peer: peak / 1e6 for peer, peak in {"eager": eager["peak_bytes"], **peaks}.items()},
        "ratios": dict(zip(START_TARGETS, ratios, strict=True)),
    }


def benchmark_cluster(name: str, env: dict[str, str]) -> dict[str, Any]:
    result = cluster.measure(env, lambda own: run_script("starts.py", [CLUSTERS[name], "sol"], own)["seconds"])
    return result | {"machine": machine(env)}


def show_ratio(name: str, ratio: float, target: tuple[float, bool] | None) -> None:
    verdict = ""
    if target is not None:
        bound, floor = target
        met = ratio >= bound if floor else ratio <= bound
        verdict = f"  target {'>=' if floor else '<='} {bound}: {'met' if met else 'MISSED'}"
    print(f"  {name:46}{ratio:11.3f}{verdict}")


def kind_of(name: str) -> tuple[Callable[[str, dict[str, str]], dict[str, Any]], dict[str, tuple[float, bool]]]:
    """What measures it, and its targets."""
    if name in JOBS:
        return benchmark_calls, {"time / eager's": (JOBS[name][1], False)}
    if name == "daemon":
        return benchmark_daemon, {figure: (most, False) for figure, most in daemon.TARGETS.items()}
    if name in efficiency.JOBS:
        return benchmark_efficiency, efficiency.TARGETS
    if name in gpu.JOBS:
        return benchmark_gpu, gpu.TARGETS
    if name in (*frameworks.ONNX, *frameworks.KERAS):
        return benchmark_framework, {}
    if name in deployed.JOBS:
        return benchmark_deployed, {f"{batch}: {deployed.LATENCY}": (deployed.MOST_LATENCY, False) for batch in BATCHES}
    if name in CLUSTERS:
        return benchmark_cluster, cluster.TARGETS
    if name in STARTS:
        return benchmark_starts, START_TARGETS
    return (benchmark_training, TRAINING_TARGETS) if name in TASKS else (benchmark_inference, {})


def processor_ticks() -> tuple[int, int]:
    """Those that the host of a virtual machine has taken, and all."""
    *others, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return stolen, sum(others) + stolen


def benchmark(name: str) -> dict[str, Any]:
    """With a daemon and a store of its own."""
    before = processor_ticks()
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = kind_of(name)[0](name, environment(folder))
        finally:
            output_of(["solctl", "stop"], environment(folder))
    stolen, ticks = (now - then for now, then in zip(processor_ticks(), before, strict=True))
    return result | {"stolen": stolen / ticks}


def is_disturbed(result: dict[str, Any]) -> bool:
    return bool(result.get("stolen", 0) > MOST_STOLEN)


def show(model: str, result: dict[str, Any]) -> None:
    figures = [name for name in result if name not in ("machine", "ratios", "stolen")]
    peers = list(result[figures[0]]) if figures else []
    targets = kind_of(model)[1]
    print(f"\n{model} on {result['machine']}")
    print((" " * 16 + "".join(f"{peer:>16}" for peer in peers)).rstrip())
    for figure in figures:
        cells = (f"{result[figure][peer]:.2f}" if peer in result[figure] else "" for peer in peers)
        print(f"{figure:16}" + "".join(f"{cell:>16}" for cell in cells))
    for name, ratio in result["ratios"].items():
        show_ratio(name, ratio, targets.get(name))
    if is_disturbed(result):
        print(f"  DISTURBED: the host took {result['stolen']:.0%} of the processors' time; --resume measures it again")


def summarize(results: dict[str, Any], chart: Path) -> None:
    """Adds the means of the groups that have been run whole."""
    for group, models, leeway in (("inference", MODELS, 1), ("held-out", HELD_OUT, 0.9)):
        if results.keys() >= models.keys():
            cases = [results[model][f"batch_{batch}_ms"] for model in models for batch in BATCHES]
            ratios, targets = summary.means(cases, leeway)
            results[group] = {"ratios": ratios}
            print(f"\n{group}, geometric means of the speeds")
            for name, ratio in ratios.items():
                show_ratio(name, ratio, targets.get(name))
    for group, jobs in (("onnx", frameworks.ONNX), ("keras", frameworks.KERAS)):
        if results.keys() >= set(jobs):
            speeds = [frameworks.speeds(results[job][f"batch_{batch}_ms"]) for job in jobs for batch in BATCHES]
            means = {name: statistics.geometric_mean(each[name] for each in speeds) for name in speeds[0]}
            results[group] = {"ratios": means}
            print(f"\n{group}, geometric means")
            for name, mean in means.items():
                show_ratio(name, mean, frameworks.TARGETS.get(name))
    if "inference" in results:
        caption = f"Speed over eager PyTorch, in float32 at batch 1, on {results['resnet50']['machine']}"
        chart.write_text(summary.chart({model: results[model]["batch_1_ms"] for model in MODELS}, caption))
        print(f"The chart: {chart}")
    if results.keys() >= TASKS.keys():
        mean = statistics.geometric_mean(results[task]["ratios"][SPEED] for task in TASKS)
        results["training"] = {"ratios": {SPEED: mean}}
        print("\ntraining, geometric mean")
        show_ratio(SPEED, mean, (TRAINING_MEAN_TARGET, True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; all by default")
    parser.add_argument("--json", type=Path, default=BUILD / "bench.json", metavar="FILE")
    parser.add_argument("--chart", type=Path, default=BUILD / "speed.svg", metavar="FILE")
    parser.add_argument("--resume", action="store_true", help="keep the undisturbed figures that the JSON file has")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"unknown benchmark {unknown[0]!r}; there are {', '.join(NAMES)}")
    # As pip does for an installed copy, and has done for the peers.
    compileall.compile_dir(Path(sol.__file__).parent, quiet=1)
    results = json.loads(options.json.read_text()) if options.resume and options.json.exists() else {}
    for model in options.names or NAMES:
        if model not in results or is_disturbed(results[model]):
            results[model] = benchmark(model)
        show(model, results[model])
        options.json.write_text(json.dumps(results, indent=2) + "\n")  # A whole run takes hours.
    summarize(results, options.chart)
    options.json.write_text(json.dumps(results, indent=2) + "\n")
    print(f"\nThe same as JSON: {options.json}")


if __name__ == "__main__":
    main()

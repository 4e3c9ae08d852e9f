"""How each benchmark is measured, in processes of its own, and what its targets are."""

import datetime
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import calls
import cluster
import daemon
import deployed
import efficiency
import frameworks
import gpu
import gpu_plans
import operators
import real_files
import sequences
from everyday import compare as everyday
from everyday.job import JOBS as EVERYDAY_JOBS
from llm import figures as llm
from quantised import figures as quantised
from rounds import Rounds
from summary import BFLOAT, SPEED, Targets
from training import HELD_OUT_TASKS, MEMORY_TASKS, TASKS

STARTS = {"start-resnet50": "resnet50", "start-bert": "bert"}
CLUSTERS = {"cluster-resnet50": "resnet50", "cluster-bert": "bert"}
BATCHES = (1, 16)
BUILD = Path(__file__).parents[1] / "build"
WARM_STARTS = 5
PEAK = "peak memory / eager's"
STEP_MEMORY = "a step's memory / eager's"
ESTIMATE = "error of the memory estimate"
# Each figure is a ratio, with its target and whether that is a floor.
START_TARGETS = {
    "cold start / torch.compile's": (0.10, False),
    "warm start / torch.compile's": (0.10, False),
    PEAK: (1.1, False),
}
# The targets for the speed of training are on all tasks together, in summary.py.
TRAINING_TARGETS = {PEAK: (1.0, False), ESTIMATE: (0.15, False)}
MEMORY_TARGETS = TRAINING_TARGETS | {STEP_MEMORY: (0.6, False)}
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
    """`script` is a file's name, or that of a package's module."""
    print(" ".join(words), file=sys.stderr)
    program = [str(Path(__file__).with_name(script))] if script.endswith(".py") else ["-m", script]
    path = os.pathsep.join([str(Path(__file__).parent), env.get("PYTHONPATH", "")])
    return json.loads(output_of([sys.executable, *program, *words], env | {"PYTHONPATH": path}).splitlines()[-1])


def machine(env: dict[str, str]) -> str:
    device, *_ = json.loads(output_of(["solctl", "devices", "--json"], env))
    return f"{device['model']}, {device['architecture']}, {len(os.sched_getaffinity(0))} cores"


def benchmark_calls(job: str, env: dict[str, str]) -> dict[str, Any]:
    return dict(run_script("calls.py", [job], env))


def benchmark_sequences(job: str, env: dict[str, str]) -> dict[str, Any]:
    return dict(run_script("sequences.py", [job], env))


def benchmark_real_file(job: str, env: dict[str, str]) -> dict[str, Any]:
    return dict(run_script("real_files.py", [job], env))


def benchmark_operators(_name: str, env: dict[str, str]) -> dict[str, Any]:
    return dict(run_script("operators.py", [], env))


def keeping_inductors_cache(env: dict[str, str]) -> dict[str, str]:
    """For where Inductor's compiles are not timed, and so can be kept for later runs."""
    return env | {"TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"), "TMPDIR": tempfile.gettempdir()}


def benchmark_training_memory(task: str, env: dict[str, str]) -> dict[str, Any]:
    memory = {peer: run_script("training.py", [task, "memory", peer], env) for peer in ("eager", "sol")}
    eager, own = memory.values()
    return {
        "peak_memory_mb": {peer: figures["peak"] / 1e6 for peer, figures in memory.items()},
        "step_memory_mb": {peer: figures["step"] / 1e6 for peer, figures in memory.items()},
        "training_mb": {peer: figures["training"] / 1e6 for peer, figures in memory.items()},
        "estimate_mb": {"sol": own["estimate"] / 1e6},
        "ratios": {
            PEAK: own["peak"] / eager["peak"],
            STEP_MEMORY: own["step"] / eager["step"],
            ESTIMATE: abs(own["estimate"] / own["training"] - 1),
        },
    }


def benchmark_training(task: str, env: dict[str, str]) -> dict[str, Any]:
    memory = benchmark_training_memory(task, env)
    steps = run_script("training.py", [task, "speed"], keeping_inductors_cache(env))
    speeds = {SPEED: steps["speed"]} | ({BFLOAT: steps["bfloat16"]} if "bfloat16" in steps else {})
    return {"step_ms": steps["ms"]} | memory | {"ratios": speeds | memory["ratios"]}


def benchmark_everyday(job: str, env: dict[str, str]) -> dict[str, Any]:
    return everyday.measure(lambda peer: run_script("everyday.job", [job, peer], env))


def benchmark_daemon(name: str, env: dict[str, str]) -> dict[str, Any]:
    return {"ratios": run_script("daemon.py", [name], env)}


def benchmark_efficiency(job: str, env: dict[str, str]) -> dict[str, Any]:
    return {"ratios": run_script("efficiency.py", [job], env)}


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


def benchmark_gpu_plan(job: str, env: dict[str, str]) -> dict[str, Any]:
    return dict(run_script("gpu_plans.py", [job], env))


def at_each_batch(script: str, job: str, env: dict[str, str]) -> dict[str, Any]:
    """Each batch size has SOL's tuning to itself."""
    result: dict[str, Any] = {"ratios": {}}
    for batch in BATCHES:
        output_of(["solctl", "cache", "clear"], env)
        found = run_script(script, [job, str(batch)], env)
        result[f"batch_{batch}_ms"] = found["ms"]
        result["ratios"] |= {f"{batch}: {name}": ratio for name, ratio in found["ratios"].items()}
    return result


def ratios_at(batch: int, result: dict[str, Any]) -> dict[str, float]:
    prefix = f"{batch}: "
    return {name.removeprefix(prefix): ratio for name, ratio in result["ratios"].items() if name.startswith(prefix)}


def benchmark_inference(model: str, env: dict[str, str]) -> dict[str, Any]:
    return at_each_batch("inference.py", model, keeping_inductors_cache(env))


def benchmark_quantised(job: str, env: dict[str, str]) -> dict[str, Any]:
    errors, result = run_script("quantised.job", [job, "errors"], env), at_each_batch("quantised.job", job, env)
    return result | {"error_percent": errors["percent"], "ratios": result["ratios"] | errors["ratios"]}


def benchmark_llm(job: str, env: dict[str, str]) -> dict[str, Any]:
    result: dict[str, Any] = {"ratios": {}}
    for mode in llm.modes_of(job):
        found = run_script("llm.job", [job, mode], env)
        result |= found | {"ratios": result["ratios"] | found["ratios"]}
    return result


def benchmark_starts(name: str, env: dict[str, str]) -> dict[str, Any]:
    def measure(peer: str) -> Any:
        return run_script("starts.py", [STARTS[name], peer], env)

    eager = measure("eager")
    cold = {peer: measure(peer) for peer in ("torch.compile", "sol")}
    warm = [{peer: measure(peer) for peer in ("torch.compile", "sol")} for _ in range(WARM_STARTS)]

    rounds = Rounds.of({peer: run["seconds"] for peer, run in each.items()} for each in warm)
    peaks = {peer: max(run[peer]["peak_bytes"] for run in [cold, *warm]) for peer in warm[0]}
    ratios = [
        cold["sol"]["seconds"] / cold["torch.compile"]["seconds"],
        rounds.ratio("sol", "torch.compile"),
        peaks["sol"] / eager["peak_bytes"],
    ]
    return {
        "cold_start_s": {peer: run["seconds"] for peer, run in {"eager": eager, **cold}.items()},
        "warm_start_s": rounds.medians(),
        "peak_memory_mb": {peer: peak / 1e6 for peer, peak in {"eager": eager["peak_bytes"], **peaks}.items()},
        "ratios": dict(zip(START_TARGETS, ratios, strict=True)),
    }


def benchmark_cluster(name: str, env: dict[str, str]) -> dict[str, Any]:
    return cluster.measure(env, lambda own: run_script("starts.py", [CLUSTERS[name], "sol"], own)["seconds"])


def kind_of(name: str) -> tuple[Callable[[str, dict[str, str]], dict[str, Any]], Targets]:
    """What measures it, and its targets."""
    if name in calls.JOBS:
        return benchmark_calls, {calls.TIME: (calls.JOBS[name][1], False)}
    if name in EVERYDAY_JOBS:
        return benchmark_everyday, everyday.TARGETS
    if name in quantised.JOBS:
        return benchmark_quantised, quantised.targets(BATCHES)
    if name in llm.JOBS:
        return benchmark_llm, llm.TARGETS
    if name in sequences.JOBS:
        return benchmark_sequences, sequences.TARGETS
    if name in real_files.JOBS:
        return benchmark_real_file, real_files.TARGETS
    if name == "operators":
        return benchmark_operators, operators.TARGETS
    if name == "daemon":
        return benchmark_daemon, {figure: (most, False) for figure, most in daemon.TARGETS.items()}
    if name in efficiency.JOBS:
        return benchmark_efficiency, efficiency.TARGETS
    if name in gpu_plans.JOBS:
        return benchmark_gpu_plan, gpu_plans.TARGETS
    if name in gpu.JOBS:
        return benchmark_gpu, gpu.TARGETS
    if name in (*frameworks.ONNX, *frameworks.KERAS):
        return functools.partial(at_each_batch, "frameworks.py"), {}
    if name in deployed.JOBS:
        targets = {f"{batch}: {deployed.LATENCY}": (deployed.MOST_LATENCY, False) for batch in BATCHES}
        return functools.partial(at_each_batch, "deployed.py"), targets
    if name in CLUSTERS:
        return benchmark_cluster, cluster.TARGETS
    if name in STARTS:
        return benchmark_starts, START_TARGETS
    if name in MEMORY_TASKS:
        return benchmark_training_memory, MEMORY_TARGETS
    return (benchmark_training, TRAINING_TARGETS) if name in TASKS | HELD_OUT_TASKS else (benchmark_inference, {})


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
            result.setdefault("machine", machine(environment(folder)))
        finally:
            output_of(["solctl", "stop"], environment(folder))
    stolen, ticks = (now - then for now, then in zip(processor_ticks(), before, strict=True))
    return result | {"stolen": stolen / ticks, "date": datetime.date.today().isoformat()}


def is_disturbed(result: dict[str, Any]) -> bool:
    return bool(result.get("stolen", 0) > MOST_STOLEN)

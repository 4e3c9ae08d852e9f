"""The trial's parts, as jobs. In each, those come first whose results would be missed most."""

import itertools
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from .jobs import Batch, Job
from .target import ROOT, Target

CORES = len(os.sched_getaffinity(0))
MODELS = ("resnet50", "bert", "gpt2", "llama", "resnet18", "minigpt")
# A model and its batch size.
CPU_CASES = (("resnet50", 1), ("bert", 8), ("resnet50", 16))
THREADS = (2, 8, 16)
# The groups of cases whose kernels share memory within a workgroup.
SHARING = ["products", "convolutions", "chains", "attention", "rows", "scans"]
# Where some container engines mount NVIDIA's driver, out of the loaders' sight.
MOUNTED_DRIVER = Path("/usr/local/nvidia/share")


def _script(target: Target, name: str, module: str, *words: object, **env: str) -> Job:
    command = [sys.executable, "-m", f"gpu_trial.{module}", *map(str, words)]
    return Job(name, command, target.environment(with_pytorch=True) | env)


def _groups_of_cases() -> list[str]:
    cases = subprocess.check_output(["sol-conformance", "cpu", "--list"], text=True).splitlines()
    return list(dict.fromkeys(case.partition("/")[0] for case in cases))


def conformance(target: Target) -> list[Batch]:
    suite = ["sol-conformance", *target.plugin]
    groups = _groups_of_cases()
    jobs = [Job("doctor", ["solctl", "doctor", *([] if target.kind == "emulated" else ["--device", target.plugin[0]])])]
    if target.kind != "cpu":
        # SOL asks the driver for things that it may refuse, which is no error.
        watch = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
        sample = [*suite, "--exact", "--schedules", "0", "--every", "100" if target.small else "12"]
        jobs += [
            Job("compute-sanitizer: memory", [*watch, "memcheck", *sample]),
            Job("compute-sanitizer: races", [*watch, "racecheck", *sample, *SHARING]),
        ]
    jobs += [Job(group, [*suite, group, "--every", "100" if target.small else "1"]) for group in groups]
    return [Batch(jobs, max(CORES // 2, 2))]


def drop_in_tests(target: Target) -> list[Batch]:
    """A job for each file, because the others import frameworks that the machine need not have."""
    marked = re.compile(r"^pytestmark = (?!.*\.cpu_only).*\.drop_in", re.M)
    files = [file for file in sorted(ROOT.glob("tests/*/test_*.py")) if marked.search(file.read_text())]
    markers = "drop_in and not full" + (" and not slow" if target.small else "")
    flags = ["-v", "--tb=short", "-o", "faulthandler_timeout=120", "-p", "no:cacheprovider", "-m", markers]
    pytest = [sys.executable, "-m", "pytest", *flags]
    env = target.environment(with_pytorch=True) | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    jobs = [Job(file.name, [*pytest, "--device", target.kind, str(file)], env, most_seconds=480) for file in files]
    return [Batch(jobs, max(CORES * 3 // 4, 2))]


def models(target: Target) -> list[Batch]:
    at_once = min(max(CORES // 2, 1), len(MODELS))
    env = {"TORCHINDUCTOR_COMPILE_THREADS": str(min(CORES, 4)), "OMP_NUM_THREADS": str(CORES // at_once)}
    batches = []
    for precision, mode in itertools.product(("bfloat16", "float32"), ("training", "inference")):
        jobs = [
            _script(target, f"{name} {mode} {precision}", "model_case", name, mode, precision, **env) for name in MODELS
        ]
        # A job's time includes its wait for the card.
        batches.append(Batch([replace(job, most_seconds=480) for job in jobs], at_once))
    return batches


def _vulkan_environment() -> dict[str, str]:
    """The pack's loaders and a mounted driver, for a machine that has none of its own."""
    env = {}
    if "libvulkan.so.1" not in subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout:
        loaders = str(ROOT.parent / "libraries/loaders")
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), loaders]))
    if (driver := MOUNTED_DRIVER / "vulkan/icd.d/nvidia_icd.json").exists():
        env["VK_DRIVER_FILES"] = str(driver)
        env["__EGL_VENDOR_LIBRARY_FILENAMES"] = str(MOUNTED_DRIVER / "glvnd/egl_vendor.d/10_nvidia.json")
    return env


def matmul_users_and_vulkan(target: Target) -> list[Batch]:
    vulkan = target.environment(with_pytorch=False) | _vulkan_environment()
    jobs = [] if target.kind == "cpu" else [_script(target, "matmul beside cuBLASLt", "matmul")]
    jobs += [
        _script(target, "two users of one daemon", "two_users"),
        Job("Vulkan: a model", [sys.executable, "-m", "gpu_trial.vulkan_model"], vulkan),
    ]
    sample = ["sol-conformance", "vulkan", "--every", "100" if target.small else "3"]
    groups = [Job(f"Vulkan: {group}", [*sample, group], vulkan) for group in _groups_of_cases()]
    return [Batch(jobs), Batch(groups, max(CORES // 2, 2))]


def cpu_benchmark(target: Target) -> list[Batch]:
    if left_out := [count for count in THREADS if count > CORES]:
        print(f"This machine has {CORES} cores, so {' and '.join(map(str, left_out))} threads are left out.")
    on_cpu = replace(target, kind="cpu")
    jobs = [
        _script(on_cpu, f"{name}, batch {batch}, {threads} threads", "cpu_case", name, batch, threads)
        for (name, batch), threads in itertools.product(CPU_CASES, THREADS)
        if threads not in left_out
    ]
    return [Batch(jobs)]


PARTS: dict[str, tuple[str, Callable[[Target], list[Batch]]]] = {
    "1": ("solctl doctor and the conformance suite, with a sample under compute-sanitizer", conformance),
    "2": ("The drop-in and training tests, with the model on the GPU", drop_in_tests),
    "3": ("Six models beside eager PyTorch and torch.compile", models),
    "4": ("SOL's matmul beside cuBLASLt; two users of one daemon; Vulkan", matmul_users_and_vulkan),
    "5": ("The CPU benchmark at 2, 8 and 16 threads", cpu_benchmark),
}

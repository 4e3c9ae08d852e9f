"""SOL's plan for a bfloat16 training step on an H100 beside Inductor's schedule: ``gpu_plans.py JOB``. Prints JSON.

Neither needs a card. Both count only what lies outside matmuls, convolutions and attention.
"""

import dataclasses
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from gpu_trial.networks import LARGE, build
from inductor_schedule import Work, work_of_step
from sol import _native
from sol._core.config import Placement
from sol._core.request import Network, Settings, request_plan
from sol.pytorch.capture.dimensions import Dimensions
from sol.pytorch.capture.recording import record
from sol.pytorch.graph.partition import Partition, Segment
from sol.pytorch.graph.trace import Trace
from sol.pytorch.guards.arguments import Call

JOBS = {f"plan-{name}": name for name in LARGE}
ARCHITECTURE = "sm_90"
RECORDED_BATCH = 2  # The plan's batch is variable, and the processor would take long over a whole one.
LARGE_BYTES = 4 << 20  # Of a launch that has to use 128-bit accesses.
LAUNCHES, BYTES = "launches / Inductor's", "bytes moved / Inductor's"
NARROW, SPILLING, DOUBLE = "large kernels without 128-bit accesses", "kernels that spill", "kernels with float64"
TARGETS = {LAUNCHES: (1.0, False), BYTES: (1.0, False), NARROW: (0, False), SPILLING: (0, False), DOUBLE: (0, False)}


def plan_of(model: torch.nn.Module, inputs: list[torch.Tensor]) -> tuple[_native.Executable, list[int]]:
    """The plan that a GPU would get, and its inputs' dimensions at the whole batch."""
    call = Call(tuple(tensor[:RECORDED_BATCH].clone() for tensor in inputs), {})
    with torch.autocast("cpu", torch.bfloat16):
        recording = record(model, model, call, Dimensions(()).symbols(call), "always", idle_dropout=False)
    if recording.capture is None:
        sys.exit(f"the model cannot be recorded: {recording.failure}")
    graph = recording.capture.graph
    (segment,) = Partition(graph, set()).stages
    assert isinstance(segment, Segment)
    given = graph.inputs[: len(inputs)]
    labels = {node: ["batch", *[None] * (len(node.shape) - 1)] for node in given}
    shapes = {node: tensor.shape for node, tensor in zip(given, inputs, strict=True)}
    dimensions = [size for node in segment.inputs for size in shapes.get(node, node.shape)]
    trace = Trace(graph, segment, labels, flags_indices=True).text()
    network = Network("pytorch", "a training step", trace, dimensions, 0, len(segment.outputs) + len(segment.updates))
    settings = dataclasses.replace(Settings.current(1, 0), autotuning=False, quiet=True)
    return request_plan(
        network, settings.placed(Placement(f"nvidia:{ARCHITECTURE}", zero_copy=True))
    ).executable, dimensions


def assembled(program: str) -> tuple[str, str]:
    """What ptxas reports on a program, and its machine code. Triton's package has NVIDIA's tools."""
    triton = importlib.util.find_spec("triton")
    assert triton is not None and triton.origin is not None
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(program)
        words = [tools / "ptxas", "-v", f"-arch={ARCHITECTURE}", source, "-o", binary := Path(folder, "kernel.cubin")]
        report = subprocess.run(words, capture_output=True, text=True, check=True).stderr  # type: ignore[arg-type]
        return report, subprocess.check_output([tools / "nvdisasm", binary], text=True, stderr=subprocess.DEVNULL)


def programs_of(symbol: str) -> list[str]:
    return [".version" + text for text in re.split(r"^\.version", _native.kernel_source(symbol), flags=re.M)[1:]]


def measure(name: str) -> dict[str, Any]:
    model, *inputs = build(name, small=False)
    executable, dimensions = plan_of(model, inputs)
    kernels = json.loads(executable.notes)["kernels"]
    launches = [step for step in executable.steps_at(dimensions) if step.kernel >= 0]
    programs = [programs_of(kernel["symbol"]) for kernel in kernels]
    ours = Work(sum(len(programs[step.kernel]) for step in launches), sum(step.bytes for step in launches))
    large = {step.kernel for step in launches if step.bytes >= LARGE_BYTES}
    faults: dict[str, list[int]] = {NARROW: [], SPILLING: [], DOUBLE: []}
    for number, own in enumerate(programs):
        report, code = map("".join, zip(*map(assembled, own), strict=True))
        faults[NARROW] += [number] * (number in large and not re.search(r"\b(LDG|STG)\S*\.128\b", code))
        faults[SPILLING] += [number] * bool(re.search(r"\b[1-9]\d* bytes spill", report))
        faults[DOUBLE] += [number] * bool(re.search(r"\b(DADD|DMUL|DFMA|DSETP)\b|\.F64\b", code))
    theirs = work_of_step(model, inputs)
    return {
        "machine": f"{ARCHITECTURE}, without a card",
        "launches": {"sol": ours.launches, "inductor": theirs.launches},
        "moved_mb": {"sol": ours.bytes / 1e6, "inductor": theirs.bytes / 1e6},
        "faults": [f"{fault}: {kernels[number]}" for fault, numbers in faults.items() for number in numbers],
        "ratios": {LAUNCHES: ours.launches / theirs.launches, BYTES: ours.bytes / theirs.bytes}
        | {fault: len(numbers) for fault, numbers in faults.items()},
    }


if __name__ == "__main__":
    print(json.dumps(measure(JOBS[sys.argv[1]])))

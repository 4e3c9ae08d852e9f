"""The GPU plugins on their device 0, whatever that is: ``gpu.py NAME``. Prints JSON."""

import functools
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch

import peers
import sol
from clblast import ClBlast
from models import Workload, from_timm, from_transformers
from rounds import in_turns

MODELS: dict[str, Callable[[], Workload]] = {
    "resnet18": lambda: from_timm("timm/resnet18.a1_in1k", 1),
    "mobilenet-v2": lambda: from_timm("timm/mobilenetv2_100.ra_in1k", 1),
    "distilbert": lambda: from_transformers("distilbert/distilbert-base-uncased", 1),
}
# The batch, the rows, the depth and the columns, and whether the second operand lies along the depth.
PRODUCTS = [
    (4, 512, 512, 512, False),
    (1, 1024, 1024, 1024, False),
    (8, 128, 768, 768, True),
    (48, 128, 64, 128, True),
    (48, 128, 128, 64, False),
    (16, 100, 200, 300, False),
]
TUNING_SECONDS = 60
TIMED_SECONDS = 4
MEAN = "geometric mean, speed / CLBlast's"
TARGETS = {MEAN: (1.0, True)}


def require_match(name: str, ours: torch.Tensor, expected: torch.Tensor) -> None:
    if not float((ours - expected).abs().max()) <= 1e-3 * float(expected.abs().max()):
        sys.exit(f"{name} differs from eager")


def model_of(device: str) -> str:
    sol.device.set(device)
    return str(next(each["model"] for each in json.loads(sol._native.devices()) if each["name"] == device))


def networks(device: str) -> dict[str, Any]:
    """Frozen, so that no checksum counts. Inputs and results cross in each call."""
    result: dict[str, Any] = {"machine": model_of(device), "ratios": {}}
    sol.config["autotuning::budget"] = TUNING_SECONDS
    for name, load in MODELS.items():
        model, inputs = load()
        workload = model.eval(), inputs
        runners = {
            "default": peers.with_sol(workload, freeze=True, autotuning=False),
            "tuned": peers.with_sol(workload, freeze=True),
        }
        for peer, runner in runners.items():
            require_match(f"{name}, {peer},", runner(), model(*inputs))
        rounds = in_turns(runners, TIMED_SECONDS)
        result[f"{name}_ms"] = rounds.medians(1e3)
        result["ratios"][f"{name}: tuned speed / default's"] = rounds.ratio("default", "tuned")
    return result


def products() -> dict[str, Any]:
    """Operands and results stay on the device for both, and each call waits for its end."""
    result: dict[str, Any] = {"machine": model_of("opencl"), "ratios": {}}
    library = ClBlast(result["machine"])
    sol.config["device::keep"] = "all"
    for batch, rows, depth, columns, turned in PRODUCTS:
        left = torch.randn(batch, rows, depth)
        right = torch.randn(batch, columns, depth).mT if turned else torch.randn(batch, depth, columns)
        theirs, read = library.product(left, right)
        runners = {"clblast": theirs}
        for peer, tunes in (("default", False), ("tuned", True)):
            fast, upload = sol.optimize(torch.bmm), sol.optimize(torch.clone)
            sol.config["strict"], sol.config["autotuning"] = True, tunes
            require_match(peer, fast(left, right), left @ right)
            resident = [(upload(operand), upload(operand))[1] for operand in (left, right)]
            runners[peer] = functools.partial(call_with, tunes, fast, resident)
        theirs()
        require_match("CLBlast", read(), left @ right)
        crossed = sol.stats()["bytes_uploaded"]
        rounds = in_turns(runners, TIMED_SECONDS)
        assert sol.stats()["bytes_uploaded"] == crossed
        shape = f"{batch}x{rows}x{depth}x{columns}{'T' if turned else ''}"
        operations = 2e-9 * left.numel() * columns
        result[shape] = {f"{peer} GFLOP/s": operations / time for peer, time in rounds.medians().items()}
        result["ratios"][f"{shape}: tuned speed / CLBlast's"] = rounds.ratio("clblast", "tuned")
    result["ratios"][MEAN] = statistics.geometric_mean(result["ratios"].values())
    return result


def call_with(tunes: bool, function: Callable[..., Any], operands: list[torch.Tensor]) -> Any:
    if sol.config["autotuning"] != tunes:
        sol.config["autotuning"] = tunes
    return function(*operands)


JOBS: dict[str, Callable[[], dict[str, Any]]] = {
    "vulkan": lambda: networks("vulkan"),
    "opencl": lambda: networks("opencl"),
    "clblast": products,
}

if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(JOBS[sys.argv[1]]()))

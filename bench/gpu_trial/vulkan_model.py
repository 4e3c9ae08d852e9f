"""ResNet-50, with its tensors on the CPU, offloaded through Vulkan."""

import sys

import torch

import peers
import sol
from rounds import in_turns

from .networks import build, relative_error
from .target import Target, report

BATCH = 16
MOST_ERROR = 1e-4
TIMED_SECONDS = 2


def main() -> None:
    target = Target.of_this_job()
    sol.device.set("vulkan")
    device = next(each["model"] for each in sol.devices() if each["name"] == "vulkan")
    if target.kind == "cuda" and "NVIDIA" not in device:
        sys.exit(f"Vulkan's first device is {device}, and not the GPU")
    if target.small:
        sol.config["autotuning::budget"] = 0.5
    model, images, _ = build("resnet50", target.small, BATCH)
    runner = peers.with_sol((model.eval(), (images,)), freeze=True)
    error = relative_error([runner()], [model(images)])
    times = in_turns({"ms": runner}, TIMED_SECONDS).medians(1e3)
    report({"Vulkan": device, "model": f"resnet50, batch {BATCH}", "error": error} | times)
    print(sol.explain(vars(runner)["model"]))
    if not error <= MOST_ERROR:
        sys.exit(f"it is off by {error:.2g}")


if __name__ == "__main__":
    with torch.no_grad():
        main()

"""One model at one batch size, beside every peer: ``inference.py MODEL BATCH``. Prints JSON."""

import json
import sys
from typing import Any

import torch

import peers
import sol
import summary
from models import Workload, load
from rounds import Runner, has_bfloat, in_turns, time_over
from sol._core.roofline import ceilings

TIMED_SECONDS = 8
PAIRED_SECONDS = 4
# Of the largest output, as in SOL's own verification for bfloat16.
TOLERANCE = 1e-4
BFLOAT_TOLERANCE = 1e-1


def roofline(runner: Runner) -> float:
    """With the machine's ceilings measured afresh."""
    ceilings.cache_clear()
    return sum(network.roofline_seconds for network in sol.explain(vars(runner)["model"]).networks)


def compare(workload: Workload) -> dict[str, Any]:
    """The milliseconds of each peer, with the least that the frozen plan could take, and SOL's speeds."""
    file = peers.OnnxFile(workload)
    runners = {
        "eager": peers.eager(workload),
        "torch.compile": peers.with_torch_compile(workload),
        "compile-frozen": peers.with_torch_compile(workload, freezing=True),
        "onnxruntime": peers.with_onnx_runtime(file),
        "openvino": peers.with_openvino(file),
        "sol": peers.with_sol(workload),
        "sol-frozen": peers.with_sol(workload, freeze=True),
    }
    variants = {"sol-untuned": peers.with_sol(workload, freeze=True, autotuning=False)}
    if has_bfloat():
        variants["sol-bfloat16"] = peers.with_sol(workload, freeze=True, precision="bfloat16", autotuning=False)
    expected = runners["eager"]()
    for name, runner in list((runners | variants).items())[1:]:
        limit = (BFLOAT_TOLERANCE if name == "sol-bfloat16" else TOLERANCE) * float(expected.abs().max())
        error = float((runner() - expected).abs().max())
        if not error <= limit:
            sys.exit(f"{name} differs from eager by {error:.3g}, and the limit is {limit:.3g}")
    before = roofline(runners["sol-frozen"])
    rounds = in_turns(runners, TIMED_SECONDS)
    times = rounds.medians(1e3) | {"roofline": 1e3 * min(before, roofline(runners["sol-frozen"]))}
    ratios = {
        summary.FROZEN: rounds.speed("sol-frozen", summary.PEERS),
        summary.DEFAULT: rounds.speed("sol", ("eager", "torch.compile")),
        summary.ONNX: rounds.speed("sol", ("onnxruntime",)),
        summary.TUNED: time_over(variants["sol-untuned"], runners["sol-frozen"], PAIRED_SECONDS),
        summary.UNFROZEN: rounds.ratio("sol", "sol-frozen"),
        summary.ROOFLINE: times["roofline"] / times["sol-frozen"],
    }
    times["sol-untuned"] = times["sol-frozen"] * ratios[summary.TUNED]
    if "sol-bfloat16" in variants:
        ratios[summary.BFLOAT] = time_over(variants["sol-untuned"], variants["sol-bfloat16"], PAIRED_SECONDS)
        times["sol-bfloat16"] = times["sol-untuned"] / ratios[summary.BFLOAT]
    return {"ms": times, "ratios": ratios}


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(compare(load(sys.argv[1], int(sys.argv[2])))))

"""Inference on the CPU, as ./dev bench times it: ``cpu_case MODEL BATCH THREADS``."""

import sys

import torch

import peers
import sol
from rounds import in_turns

from .networks import build, relative_error
from .target import Target, report

MOST_ERROR = 1e-4
TIMED_SECONDS = 5


def main(name: str, batch: int, threads: int) -> None:
    target = Target.of_this_job()
    target.enter()
    torch.set_num_threads(threads)
    model, inputs, _ = build(name, target.small, batch)
    workload = model.eval(), (inputs,)
    file = peers.OnnxFile(workload)
    rivals = {"eager": peers.eager(workload), "compile": peers.with_torch_compile(workload)}
    rivals["onnxruntime"] = peers.with_onnx_runtime(file)
    runners = rivals | {"SOL": peers.with_sol(workload), "frozen": peers.with_sol(workload, freeze=True)}
    expected = [rivals["eager"]()]
    for peer, runner in runners.items():
        if not (error := relative_error([runner()], expected)) <= MOST_ERROR:
            sys.exit(f"{peer} differs from eager by {error:.2g}")
    rounds = in_turns(runners, 0 if target.small else TIMED_SECONDS)
    report(
        {"case": f"{name}, batch {batch}", "threads": threads}
        | {f"ms {peer}": time for peer, time in rounds.medians(1e3).items()}
        | {"SOL x PyTorch": rounds.speed("SOL", ["eager", "compile"]), "frozen x best": rounds.speed("frozen", rivals)}
    )
    print(sol.explain(vars(runners["frozen"])["model"]))


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))

"""One model beside eager PyTorch and torch.compile: ``model_case MODEL (training | inference) (float32 | bfloat16)``.

Several of these processes run at once, because torch.compile takes long and hardly uses the GPU. Each waits until it
has the GPU to itself before SOL starts and anything is timed. With a peer's name as a fourth argument, it only prints
that peer's seconds to its first result.
"""

import copy
import fcntl
import functools
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import sol
from rounds import in_turns

from .networks import build, relative_error
from .target import Target, report

TIMED_SECONDS = 3
# SOL may be this many times as far from float64's answer as eager PyTorch is, or this far in any case.
MOST_ERROR_RATIO = 4
HARMLESS_ERROR = 1e-5
LISTED_KERNELS = 25


@dataclass(frozen=True)
class Case:
    target: Target
    model: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]  # With labels, for training.
    autocast: bool

    @property
    def trains(self) -> bool:
        return len(self.inputs) > 1

    def step(self, version: Any) -> list[torch.Tensor]:
        """The logits, or in training the gradients. No weight changes, so every step of every peer gives the same."""
        with torch.set_grad_enabled(self.trains), torch.autocast(self.target.device, torch.bfloat16, self.autocast):
            result = version(*self.inputs)
        results = list(torch.autograd.grad(result, list(self.model.parameters()))) if self.trains else [result]
        self.target.synchronize()
        return results

    def in_float64(self) -> list[torch.Tensor]:
        inputs = tuple(tensor.double() if tensor.is_floating_point() else tensor for tensor in self.inputs)
        wide = Case(self.target, copy.deepcopy(self.model).double(), inputs, autocast=False)
        return wide.step(wide.model)


class Peer:
    """One way to run the model, of which the first step is made at once."""

    def __init__(self, case: Case, make: Callable[[Any], Any], strict: bool = False) -> None:
        self._case, self._strict = case, strict
        start = time.perf_counter()
        self.version = make(case.model)
        self()
        self.first_seconds = time.perf_counter() - start

    def __call__(self) -> list[torch.Tensor]:
        if sol.config["strict"] != self._strict:
            sol.config["strict"] = self._strict
        return self._case.step(self.version)

    def peak_megabytes(self) -> float | None:
        """The weights, and the most that a step adds to what PyTorch has allocated."""
        if self._case.target.device == "cpu":
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self()
        weights = sum(parameter.nbytes for parameter in self._case.model.parameters())
        return (torch.cuda.max_memory_allocated() - before + weights) / 1e6

    def runs_compiled(self) -> bool:
        before = sol.stats()["compiled_calls"]
        self()
        return sol.stats()["compiled_calls"] > before


def add_peer(peers: dict[str, Peer], name: str, case: Case, make: Callable[[Any], Any]) -> None:
    """One that fails leaves its cells empty, and the others are still measured."""
    try:
        peers[name] = Peer(case, make, strict=name == "strict")
    except Exception:
        print(f"{name} has failed:\n{traceback.format_exc()}")


def print_kernels(case: Case, peers: dict[str, Peer]) -> None:
    for name in [name for name in ("strict", "default") if name in peers]:
        print(f"\n-- SOL's kernels, {name}\n{sol.explain(peers[name].version)}")
    kinds = torch.profiler.ProfilerActivity
    activity, key = (kinds.CUDA, "device") if case.target.kind == "cuda" else (kinds.CPU, "cpu")
    for rival in [name for name in ("eager", "compile") if name in peers]:
        with torch.profiler.profile(activities=[activity]) as profile:
            peers[rival]()
        listing = profile.key_averages().table(sort_by=f"self_{key}_time_total", row_limit=LISTED_KERNELS)
        print(f"\n-- PyTorch's kernels, {rival}\n{listing}")


def measure(title: str, case: Case, peers: dict[str, Peer]) -> tuple[dict[str, Any], list[str]]:
    """The case's row, and what is wrong."""
    exact = case.in_float64()
    errors = {name: relative_error(peer(), exact) for name, peer in peers.items()}
    del exact
    memory = {name: peer.peak_megabytes() for name, peer in peers.items()}
    rounds = in_turns(peers, 0 if case.target.small else TIMED_SECONDS)
    times = rounds.medians(1e3)
    first = {name: peer.first_seconds for name, peer in peers.items()}

    def speed(rival: str) -> float | None:
        return rounds.speed("strict", [rival]) if {"strict", rival} <= peers.keys() else None

    row = (
        {"case": title}
        | {f"error {name}": errors.get(name) for name in ("eager", "strict", "default")}
        | {f"ms {name}": times.get(name) for name in ("eager", "compile", "strict", "default")}
        | {"x eager": speed("eager"), "x compile": speed("compile")}
        | {f"MB {name}": memory.get(name) for name in ("eager", "compile", "strict")}
        | {f"first s {name}": first.get(name) for name in ("compile", "default")}
        | {"default runs in": "SOL" if "default" in peers and peers["default"].runs_compiled() else "PyTorch"}
    )
    limit = max(MOST_ERROR_RATIO * errors["eager"], HARMLESS_ERROR)
    wrong = [f"{name} has failed" for name in ("compile", "default", "strict") if name not in peers]
    own = [name for name in ("default", "strict") if name in peers]
    return row, wrong + [f"{name} is off by {errors[name]:.2g}" for name in own if not errors[name] <= limit]


def warm_seconds(words: list[str]) -> dict[str, float]:
    """Each peer's time to its first result in a new process, which finds the caches that this one has filled."""
    command = [sys.executable, "-m", "gpu_trial.model_case", *words]
    running = {peer: subprocess.Popen([*command, peer], stdout=subprocess.PIPE) for peer in ("compile", "default")}
    return {f"warm s {peer}": float(each.communicate()[0].splitlines()[-1]) for peer, each in running.items()}


def main(name: str, mode: str, precision: str, only: str = "") -> None:
    target = Target.of_this_job()
    lock = Path(target.state, "gpu.lock").open("w")  # noqa: SIM115  It is held until the process ends.
    fcntl.flock(lock, fcntl.LOCK_SH)
    target.enter()
    model, inputs, labels = build(name, target.small)
    tensors = tuple(tensor.to(target.device) for tensor in ([inputs, labels] if mode == "training" else [inputs]))
    case = Case(target, model.train(mode == "training").to(target.device), tensors, precision == "bfloat16")
    peers = {"eager": Peer(case, lambda model: model)}
    # The test driver cannot run Triton's kernels.
    backend = "eager" if target.kind == "emulated" else "inductor"
    compile_model = functools.partial(torch.compile, backend=backend)
    if only:
        print(Peer(case, compile_model if only == "compile" else sol.optimize).first_seconds)
        return
    add_peer(peers, "compile", case, compile_model)
    if target.device == "cuda":
        torch.cuda.empty_cache()

    fcntl.flock(lock, fcntl.LOCK_EX)
    add_peer(peers, "default", case, sol.optimize)
    add_peer(peers, "strict", case, sol.optimize)
    row, wrong = measure(f"{name} {mode} {precision}", case, peers)
    print_kernels(case, peers)
    if (mode, precision) == ("training", "bfloat16") and not wrong:
        if target.device == "cuda":
            torch.cuda.empty_cache()
        fcntl.flock(lock, fcntl.LOCK_SH)
        row |= warm_seconds([name, mode, precision])
    report(row)
    if wrong:
        sys.exit("; ".join(wrong))


if __name__ == "__main__":
    main(*sys.argv[1:])

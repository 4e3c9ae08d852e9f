"""Figures of SOL against the machine and against itself: ``efficiency.py NAME``. Prints JSON."""

import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

import peers
import sol
from models import from_torchvision, load
from rounds import Runner, in_turns, time_over
from sol._core import roofline

# The tokens, and the widths that a stack of layers goes round.
STACKS = {
    "1024 x 1024 x 1024 / FMA peak": (1024, [1024]),
    "128 x 768 x 768 / FMA peak": (128, [768]),
    "128 x 768 x 3072 and back / FMA peak": (128, [768, 3072]),
}
LAYERS = 24
SHARING_SECONDS = 5


def matmul() -> dict[str, float]:
    """Each shape is a stack of layers, as in a model, so that neither a call nor its output's new pages count."""
    products, operations = {}, {}
    for name, (tokens, widths) in STACKS.items():
        pairs = list(itertools.islice(itertools.pairwise(itertools.cycle(widths)), LAYERS))
        stack = nn.Sequential(*(nn.Linear(inputs, outputs) for inputs, outputs in pairs))
        products[name] = peers.with_sol((stack, (torch.randn(tokens, widths[0]),)), freeze=True)
        products[name]()
        operations[name] = 2 * tokens * sum(inputs * outputs for inputs, outputs in pairs)
    rounds = []
    for _ in range(7):  # The clock's rate changes, so each round has a peak of its own.
        machine = roofline.ceilings.__wrapped__(torch.get_num_threads())
        seconds = in_turns(products, 0.5).medians()
        shares = {name: operations[name] / seconds[name] / machine.operations for name in products}
        rounds.append(
            {"FMA peak, GFLOP/s": machine.operations / 1e9, "memory, GB/s": machine.memory_bytes / 1e9} | shares
        )
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def reuse() -> dict[str, float]:
    """ResNet-101 has only layers that ResNet-50 has too. Then `solctl tune`'s plan beside the heuristic one."""
    workload = load("resnet50")
    first = peers.with_sol(workload)
    first()
    (network,) = sol.explain(vars(first)["model"]).networks
    subprocess.run(["solctl", "tune", network.hash, "--time", "60s"], stdout=subprocess.DEVNULL, check=True)
    before = sol.stats()["tuning_trials"]
    deeper, inputs = from_torchvision("resnet101", 1)
    peers.with_sol((deeper.eval(), inputs))()
    trials = sol.stats()["tuning_trials"] - before
    runners = {"tuned": peers.with_sol(workload), "heuristic": peers.with_sol(workload, autotuning=False)}
    for runner in runners.values():
        runner()
    return {
        "ResNet-101's new trials": trials,
        "solctl tune's time / heuristic": time_over(runners["tuned"], runners["heuristic"], 10),
    }


def _calls_in(runner: Runner) -> float:
    calls, until = 0, time.monotonic() + SHARING_SECONDS
    while time.monotonic() < until:
        runner()
        calls += 1
    return calls


def _short_calls() -> Runner:
    runner = peers.with_sol(load("mobilenet-v2"), autotuning=False)
    runner()
    return runner


def sharing() -> dict[str, float]:
    """Two jobs on the same cores, each with a thread for every core. A short model's threads meet most often."""
    runner = _short_calls()
    alone = _calls_in(runner)
    with subprocess.Popen([sys.executable, __file__, "rival"], stdout=subprocess.PIPE, text=True) as rival:
        assert rival.stdout is not None
        rival.stdout.readline()
        together = _calls_in(runner) + float(rival.stdout.readline())
    return {"calls of two jobs / one alone": together / alone}


JOBS: dict[str, Callable[[], dict[str, float]]] = {"matmul": matmul, "reuse": reuse, "sharing": sharing}
# Each target, and whether that is a floor.
TARGETS = dict.fromkeys(STACKS, (0.85, True)) | {
    "ResNet-101's new trials": (0, False),
    "solctl tune's time / heuristic": (1, False),
    "calls of two jobs / one alone": (0.8, True),
}

if __name__ == "__main__":
    with torch.no_grad():
        if sys.argv[1] == "rival":
            own = _short_calls()
            print("ready", flush=True)
            print(_calls_in(own))
        else:
            print(json.dumps(JOBS[sys.argv[1]]()))

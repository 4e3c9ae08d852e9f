"""One measurement of training, in a process of its own: ``training.py MODEL (speed | memory PEER)``. Prints JSON."""

import copy
import gc
import json
import random
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rounds import TUNING_SECONDS, Rounds

ROUNDS = 5
STEPS_A_ROUND = 2
PEERS = ("eager", "torch.compile", "sol")


class Task(NamedTuple):
    model: torch.nn.Module
    loss: Callable[[Any], torch.Tensor]  # Of the model, or of a peer's version of it.


def _classifier(name: str) -> Task:
    import torchvision

    images, labels = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    return Task(torchvision.models.get_model(name), lambda m: torch.nn.functional.cross_entropy(m(images), labels))


def _pretrained(kind: str, name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name).train()


def distilbert() -> Task:
    model = _pretrained("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased")
    tokens, labels = torch.randint(1000, 30000, (8, 128)), torch.randint(2, (8,))
    mask = (torch.arange(128) < torch.linspace(64, 128, 8)[:, None]).long()
    return Task(model, lambda m: m(input_ids=tokens, attention_mask=mask, labels=labels).loss)


def gpt2() -> Task:
    model, tokens = _pretrained("AutoModelForCausalLM", "openai-community/gpt2"), torch.randint(50000, (2, 256))
    return Task(model, lambda m: m(input_ids=tokens, labels=tokens, use_cache=False).loss)


TASKS: dict[str, Callable[[], Task]] = {
    "train-resnet18": lambda: _classifier("resnet18"),
    "train-mobilenetv2": lambda: _classifier("mobilenet_v2"),
    "train-distilbert": distilbert,
    "train-gpt2": gpt2,
}


def version_for(peer: str, model: torch.nn.Module) -> Any:
    if peer == "sol":
        import sol

        sol.config["strict"], sol.config["autotuning::budget"] = True, TUNING_SECONDS
        return sol.optimize(model)
    return torch.compile(model) if peer == "torch.compile" else model


def stepper(task: Task, model: Any) -> Callable[[], float]:
    """Plain SGD has no state and takes little time, so the figures are the network's. A step returns its seconds."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> float:
        start = time.perf_counter()
        task.loss(model).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    return step


def speed(task: Task) -> dict[str, Any]:
    steps = {peer: stepper(task, version_for(peer, copy.deepcopy(task.model))) for peer in PEERS}
    times: dict[str, list[float]] = {peer: [] for peer in PEERS}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for peer in order.sample(PEERS, len(PEERS)):
            steps[peer]()  # Compiles at first, and later takes the caches and the heap over from the peer before.
            times[peer].append(statistics.fmean(steps[peer]() for _ in range(STEPS_A_ROUND)))
    rounds = Rounds(times)
    return {"ms": rounds.medians(1e3), "speed": rounds.speed("sol", ("eager", "torch.compile"))}


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def memory(task: Task, peer: str) -> dict[str, float]:
    """The process's peak from the first step on, and what the weights and a later step take."""
    from sol.pytorch.base.pages import release_freed_memory

    weights = 0
    for parameter in task.model.parameters():  # They may be mapped from a file, and not yet read.
        parameter.data = parameter.data.clone()
        weights += parameter.nbytes
    step = stepper(task, model := version_for(peer, task.model))

    def rise_over(steps: int) -> tuple[int, int]:
        gc.collect()
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes("VmRSS")
        for _ in range(steps):
            step()
        return before, resident_bytes("VmHWM")

    first, (before, later) = rise_over(1)[1], rise_over(5)
    figures = {"peak": max(first, later), "training": later - before + weights}
    if peer == "sol":
        import sol

        figures["estimate"] = sum(network.training_bytes or 0 for network in sol.explain(model).networks)
    return dict(figures)


if __name__ == "__main__":
    torch.manual_seed(0)
    loaded = TASKS[sys.argv[1]]()
    print(json.dumps(speed(loaded) if sys.argv[2] == "speed" else memory(loaded, sys.argv[3])))

"""One measurement of training, in a process of its own: ``training.py TASK (speed | memory PEER)``. Prints JSON."""

import contextlib
import copy
import functools
import gc
import importlib
import json
import math
import random
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rounds import TUNING_SECONDS, Rounds, has_bfloat, timed

ROUNDS = 5
STEPS_A_ROUND = 2
# The loss of the second step depends on the gradients of the first.
CHECKED_STEPS = 2
TOLERANCE = 1e-3
BFLOAT_TOLERANCE = 5e-2
MEASURED_STEPS = 3
LEARNING_RATE = 1e-5

Step = Callable[[], float]  # Returns the loss.


class Task(NamedTuple):
    model: torch.nn.Module
    loss: Callable[[Any], torch.Tensor]  # Of the model, or of a peer's version of it.


def _classifier(model: torch.nn.Module, batch: int) -> Task:
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return Task(model, lambda m: torch.nn.functional.cross_entropy(m(images), labels))


def from_torchvision(name: str, batch: int) -> Task:
    import torchvision

    return _classifier(torchvision.models.get_model(name), batch)


def from_timm(name: str, batch: int) -> Task:
    import timm

    return _classifier(timm.create_model(name), batch)


def _pretrained(kind: str, name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).train()


def distilbert() -> Task:
    model = _pretrained("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased")
    tokens, labels = torch.randint(1000, 30000, (8, 128)), torch.randint(2, (8,))
    mask = (torch.arange(128) < torch.linspace(64, 128, 8)[:, None]).long()
    return Task(model, lambda m: m(input_ids=tokens, attention_mask=mask, labels=labels).loss)


def language_model(name: str, batch: int, length: int) -> Task:
    model, tokens = _pretrained("AutoModelForCausalLM", name), torch.randint(49000, (batch, length))
    return Task(model, lambda m: m(input_ids=tokens, labels=tokens, use_cache=False).loss)


def t5() -> Task:
    """The configuration's defaults are those of T5-small."""
    import transformers

    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0))
    source, target = torch.randint(2, 32000, (4, 128)), torch.randint(2, 32000, (4, 64))
    return Task(model.train(), lambda m: m(input_ids=source, labels=target, use_cache=False).loss)


# The kernels were profiled on these,
TASKS: dict[str, Callable[[], Task]] = {
    "train-resnet18": functools.partial(from_torchvision, "resnet18", 16),
    "train-mobilenetv2": functools.partial(from_torchvision, "mobilenet_v2", 16),
    "train-distilbert": distilbert,
    "train-gpt2": functools.partial(language_model, "openai-community/gpt2", 2, 256),
}
# and not on these, which show whether the gains carry over. One that gets profiled must give way to a new one.
HELD_OUT_TASKS: dict[str, Callable[[], Task]] = {
    "train-mixer": functools.partial(from_timm, "mixer_s16_224", 8),
    "train-densenet121": functools.partial(from_torchvision, "densenet121", 8),
    "train-regnet-y": functools.partial(from_torchvision, "regnet_y_800mf", 16),
    "train-t5": t5,
}
# Fine-tuning on batches of 2,048 tokens. GPT-2 has dropout in its attention, for which eager PyTorch saves all the
# attention weights on a CPU. SmolLM2 has none, like most recent models.
MEMORY_TASKS: dict[str, Callable[[], Task]] = {
    "memory-gpt2": functools.partial(language_model, "openai-community/gpt2", 4, 512),
    "memory-smollm2": functools.partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 512),
}


def load(name: str) -> Task:
    torch.manual_seed(0)
    return (TASKS | HELD_OUT_TASKS | MEMORY_TASKS)[name]()


def version_for(peer: str, model: torch.nn.Module) -> Any:
    if peer.startswith("sol"):
        import sol

        sol.config["strict"], sol.config["autotuning::budget"] = True, TUNING_SECONDS
        return sol.optimize(model)
    return torch.compile(model) if peer == "torch.compile" else model


def stepper(task: Task, model: Any, autocast: bool = False) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step() -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = task.loss(model)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


@contextlib.contextmanager
def without_dropout(model: torch.nn.Module) -> Iterator[None]:
    """SOL draws other masks than PyTorch. The rates are inputs of its plan, so the plan is the same without them."""
    rates = [
        (module, name, rate)
        for module in model.modules()
        for name, rate in vars(module).items()
        if isinstance(rate, float) and ("dropout" in name or (name == "p" and isinstance(module, torch.nn.Dropout)))
    ]
    for module, name, _ in rates:
        setattr(module, name, 0.0)
    yield
    for module, name, rate in rates:
        setattr(module, name, rate)


def first_losses(model: torch.nn.Module, step: Step) -> list[float]:
    with without_dropout(model):
        return [step() for _ in range(CHECKED_STEPS)]


def require_eagers_losses(losses: Mapping[str, list[float]]) -> None:
    for peer, own in losses.items():
        tolerance = BFLOAT_TOLERANCE if peer == "sol-bfloat16" else TOLERANCE
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(own, losses["eager"], strict=True)):
            sys.exit(f"the first losses of {peer} are {own}, and eager's are {losses['eager']}")


def speed(task: Task) -> dict[str, Any]:
    peers = ["eager", "torch.compile", "sol", *(["sol-bfloat16"] if has_bfloat() else [])]
    models = {peer: copy.deepcopy(task.model) for peer in peers}
    steps = {peer: stepper(task, version_for(peer, models[peer]), peer == "sol-bfloat16") for peer in peers}
    # torch.compile would compile once more for the other rates, so its losses would not be those of the timed code.
    require_eagers_losses({peer: first_losses(models[peer], steps[peer]) for peer in peers if peer != "torch.compile"})
    times: dict[str, list[float]] = {peer: [] for peer in peers}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for peer in order.sample(peers, len(peers)):
            steps[peer]()  # Compiles at first, and later takes the caches and the heap over from the peer before.
            times[peer].append(statistics.fmean(timed(steps[peer]) for _ in range(STEPS_A_ROUND)))
    rounds = Rounds(times)
    figures = {"ms": rounds.medians(1e3), "speed": rounds.speed("sol", ("eager", "torch.compile"))}
    return figures | ({"bfloat16": rounds.ratio("sol", "sol-bfloat16")} if has_bfloat() else {})


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def memory(name: str, peer: str) -> dict[str, float]:
    """Three figures, all from the resident size.

    "peak" is the process's highest, from the first step on. "training" is the weights plus the most that later steps
    add, which is what SOL estimates. "step" is all that those steps hold at their peak: the weights, the optimizer's
    state, gradients, activations and SOL itself, and only the interpreter and the imported libraries are left out.
    """
    from sol.pytorch.base.pages import release_freed_memory

    def settled() -> int:
        gc.collect()
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")
        return resident_bytes("VmRSS")

    def peak_of(steps: int) -> int:
        for _ in range(steps):
            step()
        return resident_bytes("VmHWM")

    task = load(name)
    for parameter in task.model.parameters():  # They may be mapped from a file, and not yet read.
        parameter.data = parameter.data.clone()
    weights = sum(parameter.nbytes for parameter in task.model.parameters())
    importlib.import_module("torch._dynamo")  # Optimizers import it when they are first used.
    libraries = settled() - weights
    step = stepper(task, model := version_for(peer, task.model))
    first, before, later = peak_of(1), settled(), peak_of(MEASURED_STEPS)
    figures = {"peak": max(first, later), "training": later - before + weights, "step": later - libraries}
    if peer == "sol":
        import sol

        figures["estimate"] = sum(network.training_bytes or 0 for network in sol.explain(model).networks)
    return dict(figures)


if __name__ == "__main__":
    print(json.dumps(speed(load(sys.argv[1])) if sys.argv[2] == "speed" else memory(sys.argv[1], sys.argv[3])))

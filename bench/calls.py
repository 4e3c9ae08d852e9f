"""Workloads in which the cost of a call counts, beside eager PyTorch: ``calls.py NAME``. Prints JSON."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import torch

import sol
from rounds import TUNING_SECONDS, Rounds, timed

TIME = "time / eager's"
TOKENS = 32
PROMPT = "The quickest way to run a neural network on a shared workstation is"

# A model, what to time with it, how many calls or tokens that is, and how often to time it.
Job = tuple[torch.nn.Module, Callable[[Any], torch.Tensor], int, int]


def tiny_mlp() -> Job:
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    x, calls = torch.randn(1, 16), 1000

    def run(peer: Any) -> Any:
        for _ in range(calls - 1):
            peer(x)
        return peer(x)

    return model, run, calls, 50


def generation(name: str) -> Job:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    options = {"do_sample": False, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return model, lambda peer: peer.generate(**prompt, **options), TOKENS, 7


# With the most of eager's time that SOL may take.
JOBS: dict[str, tuple[Callable[[], Job], float]] = {
    "tiny-mlp": (tiny_mlp, 0.5),
    "gpt2": (functools.partial(generation, "openai-community/gpt2"), 0.667),
    "smollm2": (functools.partial(generation, "HuggingFaceTB/SmolLM2-135M-Instruct"), 0.667),
}


def compare(job: Job) -> dict[str, Any]:
    """For one call or token. The two take turns."""
    model, run, units, count = job
    sol.config["strict"], sol.config["autotuning::budget"] = True, TUNING_SECONDS
    peers = {"eager": model.eval(), "sol": sol.optimize(model)}
    torch.testing.assert_close(run(peers["sol"]), run(model))
    rounds = Rounds.of(
        {name: timed(functools.partial(run, peer)) for name, peer in peers.items()} for _ in range(count)
    )
    return {"latency_us": rounds.medians(1e6 / units), "ratios": {TIME: rounds.ratio("sol", "eager")}}


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        print(json.dumps(compare(JOBS[sys.argv[1]][0]())))

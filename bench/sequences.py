"""Recurrent layers, masked attention and unrolled loops: ``sequences.py NAME``. Prints JSON."""

import ctypes
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sol
from rounds import TUNING_SECONDS, Runner, in_turns
from summary import Targets
from training import resident_bytes

TIMED_SECONDS = 4
TOLERANCE = 1e-3  # Of the largest element.
BATCHES = (1, 16)
STEPS, FEATURES, UNITS = 128, 128, 256
TOKENS, HEADS, WIDTH = 2048, 8, 64
FEW, MANY = 100, 1000
MODES = ("inference", "training")
FRONTS = ("pytorch", "keras")

GROWTH = f"time per step, {MANY} / {FEW}"
MEMORY_GROWTH = f"memory per step, {MANY} / {FEW}"
MEMORY = f"peak memory / eager's, {MANY} steps"
KERNELS = f"new kernels for {FEW + 1} steps"


def speed_name(batch: int, mode: str, front: str) -> str:
    return f"{batch}: {mode}, {front} / faster of eager, XLA"


def causal_name(mode: str) -> str:
    return f"{mode}: causal / unmasked time"


TARGETS: Targets = {
    **{speed_name(batch, mode, front): (1.3, True) for batch in BATCHES for mode in MODES for front in FRONTS},
    **{causal_name(mode): (0.6, False) for mode in MODES},
    GROWTH: (1.5, False),
    MEMORY_GROWTH: (1.1, False),
    MEMORY: (1.0, False),
}


def require_agreement(ours: Runner, theirs: Runner) -> None:
    for own, expected in zip(ours(), theirs(), strict=True):
        own, expected = np.asarray(own), np.asarray(expected)
        if not (error := np.abs(own - expected).max() / np.abs(expected).max()) <= TOLERANCE:
            sys.exit(f"SOL differs by {error:.3g} of the largest element")


def pytorch_step(function: Callable[..., Any], inputs: list[Any], trained: list[torch.Tensor]) -> list[torch.Tensor]:
    """The result, or the gradients of its sum of squares if any tensors are trained."""
    with torch.set_grad_enabled(bool(trained)):
        result = function(*inputs)
        result = result[0] if isinstance(result, tuple) else result
        return list(torch.autograd.grad(result.square().sum(), trained)) if trained else [result]


def pytorch_layers(kind: str, batch: int, trains: bool) -> dict[str, Runner]:
    model = getattr(torch.nn, kind)(FEATURES, UNITS, 2, batch_first=True).train(trains)
    inputs, trained = [torch.randn(batch, STEPS, FEATURES)], list(model.parameters()) if trains else []
    peers = {"eager": model, "sol-pytorch": sol.optimize(model)}
    return {name: functools.partial(pytorch_step, peer, inputs, trained) for name, peer in peers.items()}


def keras_layers(kind: str, batch: int, trains: bool) -> dict[str, Runner]:
    import keras
    import tensorflow as tf

    layers = [getattr(keras.layers, kind)(UNITS, return_sequences=True) for _ in range(2)]
    model, x = keras.Sequential([keras.Input((STEPS, FEATURES)), *layers]), tf.random.normal((batch, STEPS, FEATURES))

    def step(peer: Any, x: Any) -> list[Any]:
        if not trains:
            return [peer(x)]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(peer(x)))
        return list(tape.gradient(loss, model.trainable_variables))

    return {
        "xla": functools.partial(tf.function(functools.partial(step, model), jit_compile=True), x),
        "sol-keras": functools.partial(step, sol.optimize(model), x),
    }


def recurrent(kind: str) -> dict[str, Any]:
    result: dict[str, Any] = {"ratios": {}}
    for batch in BATCHES:
        for mode in MODES:
            runners = pytorch_layers(kind, batch, mode == "training") | keras_layers(kind, batch, mode == "training")
            require_agreement(runners["sol-pytorch"], runners["eager"])
            require_agreement(runners["sol-keras"], runners["xla"])
            rounds = in_turns(runners, TIMED_SECONDS)
            result[f"{mode}_{batch}_ms"] = rounds.medians(1e3)
            for front in FRONTS:
                result["ratios"][speed_name(batch, mode, front)] = rounds.speed(f"sol-{front}", ("eager", "xla"))
    return result


def attention() -> dict[str, Any]:
    result: dict[str, Any] = {"ratios": {}}
    position = torch.arange(TOKENS)
    masks: dict[str, dict[str, Any]] = {
        "unmasked": {},
        "causal": {"is_causal": True},
        "as-a-mask": {"attn_mask": position[:, None] >= position},
    }
    for mode in MODES:
        inputs = [torch.randn(1, HEADS, TOKENS, WIDTH, requires_grad=mode == "training") for _ in range(3)]
        runners: dict[str, Runner] = {}
        for name, options in masks.items():
            function = functools.partial(torch.nn.functional.scaled_dot_product_attention, **options)
            for peer, each in ((f"eager-{name}", function), (name, sol.optimize(function))):
                runners[peer] = functools.partial(pytorch_step, each, inputs, inputs if mode == "training" else [])
            require_agreement(runners[name], runners[f"eager-{name}"])
        rounds = in_turns(runners, TIMED_SECONDS)
        result[f"{mode}_ms"] = rounds.medians(1e3)
        result["ratios"][causal_name(mode)] = rounds.ratio("causal", "unmasked")
        result["ratios"][f"{mode}: as a mask / unmasked time"] = rounds.ratio("as-a-mask", "unmasked")
        result["ratios"][f"{mode}: causal speed / eager's"] = rounds.ratio("eager-causal", "causal")
    return result


# Each of these gives a function with a Python loop, and its input.
def fill(steps: int) -> tuple[Callable[..., Any], torch.Tensor]:
    def function(state: torch.Tensor) -> torch.Tensor:
        history = state.new_zeros(len(state), steps, state.shape[1])
        for step in range(steps):
            state = state.tanh()
            history[:, step] = state
        return history

    return function, torch.randn(32, 512)


def unbind(steps: int) -> tuple[Callable[..., Any], torch.Tensor]:
    def function(sequence: torch.Tensor) -> torch.Tensor:
        return functools.reduce(lambda state, row: torch.tanh(state + row), sequence.unbind(1))

    return function, torch.randn(32, steps, 512, requires_grad=True)


def unrolled(steps: int) -> tuple[Callable[..., Any], torch.Tensor]:
    cell = torch.nn.RNNCell(256, 256)

    def function(sequence: torch.Tensor) -> torch.Tensor:
        states = [sequence.new_zeros(len(sequence), 256)]
        for step in range(steps):
            states.append(cell(sequence[:, step], states[-1]))
        return torch.stack(states[1:], 1)

    return function, torch.randn(32, steps, 256)


def peak_bytes(runner: Runner) -> int:
    """The most that a call adds to the resident size, once freed memory has gone back to the system."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    runner()
    return resident_bytes("VmHWM") - before


def keep_freed_memory() -> None:
    """By default only blocks of up to 32 MB are reused, so that a larger result would alone pay for new pages."""
    trim_threshold, most_mappings = -1, -4  # As in malloc.h.
    ctypes.CDLL(None).mallopt(most_mappings, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def loop(make: Callable[[int], tuple[Callable[..., Any], torch.Tensor]]) -> dict[str, Any]:
    runners: dict[str, Runner] = {}
    kernels: dict[int, int] = {}
    memory: dict[str, int] = {}
    for steps in (FEW, FEW + 1, MANY):
        function, x = make(steps)
        fast, before = sol.optimize(function), sol.stats()["kernels_compiled"]
        eager, ours = (functools.partial(pytorch_step, f, [x], [x] * x.requires_grad) for f in (function, fast))
        require_agreement(ours, eager)
        kernels[steps] = sol.stats()["kernels_compiled"] - before
        if steps != FEW + 1:
            runners |= {f"eager-{steps}": eager, f"sol-{steps}": ours}
            [network] = sol.explain(fast).networks
            memory |= {f"eager-{steps}": x.nbytes + peak_bytes(eager)}
            memory |= {f"sol-{steps}": network.training_bytes or network.inference_bytes}
    keep_freed_memory()
    rounds = in_turns(runners, TIMED_SECONDS)
    ratios = {
        GROWTH: rounds.ratio(f"sol-{MANY}", f"sol-{FEW}") * FEW / MANY,
        f"eager's {GROWTH}": rounds.ratio(f"eager-{MANY}", f"eager-{FEW}") * FEW / MANY,
        f"speed / eager's, {MANY} steps": rounds.ratio(f"eager-{MANY}", f"sol-{MANY}"),
        MEMORY_GROWTH: memory[f"sol-{MANY}"] / memory[f"sol-{FEW}"] * FEW / MANY,
        MEMORY: memory[f"sol-{MANY}"] / memory[f"eager-{MANY}"],
        f"kernels for {FEW} steps": kernels[FEW],
        KERNELS: kernels[FEW + 1],
    }
    return {
        "ms": rounds.medians(1e3),
        "memory_mb": {peer: size / 1e6 for peer, size in memory.items()},
        "ratios": ratios,
    }


JOBS: dict[str, Callable[[], dict[str, Any]]] = {
    "lstm": functools.partial(recurrent, "LSTM"),
    "gru": functools.partial(recurrent, "GRU"),
    "attention": attention,
    **{f"loop-{make.__name__}": functools.partial(loop, make) for make in (fill, unbind, unrolled)},
}

if __name__ == "__main__":
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    sol.config["strict"], sol.config["autotuning::budget"] = True, TUNING_SECONDS
    torch.manual_seed(0)
    print(json.dumps(JOBS[sys.argv[1]]()))

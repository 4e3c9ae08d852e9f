"""One model in one mode: ``python -m llm.job NAME MODE``. Prints JSON."""

import functools
import gc
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
import transformers

import sol
from rounds import Rounds, timed
from sol import _native
from sol._core.roofline import Ceilings
from training import resident_bytes

from . import figures
from .llama import FORMATS, Llama, file_of
from .subjects import KEPT, calibration_text, judged_text, load, tokens_of

SHORT, PROMPT, LONG = 32, 512, 4096
NEW_TOKENS = 24
ROUNDS = 7
JUDGED_ROWS, JUDGED_LENGTH, CALIBRATION_ROWS = 8, 256, 16
CHUNK = 32  # Judged text goes in so many tokens at a time, so that the cache's rounding counts.
WARM_TOKENS = 30


class Clock:
    """A streamer. `generate` gives it the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def token_seconds(self) -> float:
        return statistics.median(after - before for before, after in itertools.pairwise(self.times[1:]))


def generate(model: Any, tokens: torch.Tensor, count: int = NEW_TOKENS, **options: Any) -> Clock:
    """Greedy. It tests each token for the end of the text, and never finds that."""
    clock, mask = Clock(), torch.ones_like(tokens)
    ends = {"eos_token_id": model.config.vocab_size, "pad_token_id": 0}
    model.generate(
        tokens, attention_mask=mask, max_new_tokens=count, do_sample=False, streamer=clock, **ends, **options
    )
    return clock


def decode(peer: Llama, length: int) -> float:
    """The seconds for a token, after as many of those that it has had."""
    peer.crop(length)
    clock, token = Clock(), 1
    for _ in range(NEW_TOKENS + 1):
        clock.put(token := int(peer.feed([token]).argmax()))
    return clock.token_seconds()


def in_rounds(turns: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> Rounds:
    """Each turn says how long it has taken."""
    order = random.Random(0)
    return Rounds.of({name: turns[name]() for name in order.sample(list(turns), len(turns))} for _ in range(rounds))


def weight_bytes(fast: Any) -> int:
    return max(network.prepacked_bytes for network in sol.explain(fast).networks)


def seconds_to_read(size: int) -> float:
    """At the best rate that the threads reach now, which on a shared machine changes from minute to minute."""
    return size / Ceilings(*_native.measure_ceilings("cpu", torch.get_num_threads())).memory_bytes


def host_share(fast: Any, tokens: torch.Tensor) -> float:
    """The part of a token's time that passes outside its plan."""
    run, spans = _native.Executable.run, []

    def timed_run(*args: Any) -> Any:
        start = time.perf_counter()
        outputs = run(*args)
        spans.append(time.perf_counter() - start)
        return outputs

    with mock.patch.object(_native.Executable, "run", timed_run):
        token = generate(fast, tokens, 4 * NEW_TOKENS).token_seconds()
    return 1 - statistics.median(spans) / token


def after_long_prompt(fast: Any, peers: Mapping[str, Llama], text: torch.Tensor) -> Rounds:
    cache = transformers.DynamicCache(config=fast.config)
    generate(fast, text[:, :LONG], 1, cache=cache)
    for peer in peers.values():
        peer.crop(0)
        peer.feed(text[0, :LONG].tolist())

    def ours() -> float:
        cache.crop(LONG - cache.get_seq_length())
        return generate(fast, text[:, : LONG + 1], cache=cache).token_seconds()

    return in_rounds({"sol": ours} | {name: functools.partial(decode, peer, LONG) for name, peer in peers.items()}, 5)


def quantised(name: str, precision: str) -> dict[str, Any]:
    """llama.cpp runs with and without its flash attention, since either may be faster."""
    text = tokens_of(judged_text(), 4, LONG + 1)
    sol.config["precision"] = precision
    load(name)  # For the modules that it imports.
    gc.collect()
    before = resident_bytes("VmRSS")
    fast = sol.optimize(model := load(name))
    generate(fast, text[:1, :SHORT], WARM_TOKENS)
    resident, size = resident_bytes("VmRSS") - before, weight_bytes(fast)
    file = file_of(model, precision, KEPT / name)
    peers = {label: Llama(file, LONG + 256, label == "flash") for label in ("flash", "llama.cpp")}

    def their_prompt(peer: Llama) -> float:
        peer.crop(0)
        return timed(lambda: peer.feed(text[0, :PROMPT].tolist()))

    turns: dict[str, Callable[[], float]] = {"sol": lambda: timed(lambda: generate(fast, text[:1, :PROMPT], 1))}
    prompts = in_rounds(turns | {label: functools.partial(their_prompt, peer) for label, peer in peers.items()}, 3)
    turns = {
        "sol": lambda: generate(fast, text[:1, :SHORT]).token_seconds(),
        "bandwidth": lambda: seconds_to_read(size),
        "batch": lambda: generate(fast, text[:, :SHORT]).token_seconds(),
    }
    short = in_rounds(turns | {label: functools.partial(decode, peer, SHORT) for label, peer in peers.items()})
    long = after_long_prompt(fast, peers, text[:1])
    speed, share = short.speed("sol", peers), short.ratio("bandwidth", "sol")
    ratios = {
        figures.DECODING: speed,
        figures.SHARE: share,
        figures.EITHER: max(speed / figures.LEAST_LEAD, share / figures.LEAST_SHARE),
        figures.LONG: long.speed("sol", peers),
        figures.PROMPT: prompts.speed("sol", peers),
        figures.BATCH: short.ratio("batch", "sol"),
        figures.HOST: host_share(fast, text[:1, :SHORT]),
        figures.BYTES: size / peers["flash"].weight_bytes,
        figures.RESIDENT: resident / size,
    }
    times = {"token": short, "long": long, "prompt": prompts}
    return {f"{precision} {label} ms": rounds.medians(1e3) for label, rounds in times.items()} | labelled(
        precision, ratios
    )


def labelled(mode: str, ratios: Mapping[str, float]) -> dict[str, Any]:
    return {"ratios": {f"{mode}: {figure}": ratio for figure, ratio in ratios.items()}}


def in_bfloat16(name: str) -> dict[str, Any]:
    model, text = load(name, torch.bfloat16), tokens_of(judged_text(), 1, SHORT)
    size = sum(weights.nbytes for weights in model.parameters())

    def turn(fast: Any, freezes: bool) -> float:
        sol.config["freeze"] = freezes
        return generate(fast, text).token_seconds()

    turns = {
        "sol": functools.partial(turn, sol.optimize(model), False),
        "frozen": functools.partial(turn, sol.optimize(model), True),
    }
    for each in [*turns.values()] * 2:
        each()
    rounds = in_rounds({**turns, "bandwidth": lambda: seconds_to_read(size)})
    ratios = {
        figures.SHARE: rounds.ratio("bandwidth", "sol"),
        figures.FROZEN_SHARE: rounds.ratio("bandwidth", "frozen"),
    }
    return {"bfloat16 token ms": rounds.medians(1e3)} | labelled("bfloat16", ratios)


@torch.no_grad()
def errors(name: str) -> dict[str, Any]:
    text, model = tokens_of(judged_text(), JUDGED_ROWS, JUDGED_LENGTH), load(name)
    expected = load(name, torch.float32)(text).logits.log_softmax(-1)

    def divergence(logits_of: Callable[[torch.Tensor], torch.Tensor]) -> float:
        found = (logits_of(row).float().log_softmax(-1) for row in text)
        return statistics.mean(float((a.exp() * (a - b)).sum(-1).mean()) for a, b in zip(expected, found, strict=True))

    def ours(fast: Any, row: torch.Tensor) -> torch.Tensor:
        cache = transformers.DynamicCache(config=model.config)
        return torch.cat([fast(chunk[None], cache=cache).logits[0] for chunk in torch.split(row, CHUNK)])

    def theirs(peer: Llama, row: torch.Tensor) -> torch.Tensor:
        peer.crop(0)
        return torch.from_numpy(peer.feed(row.tolist(), every=True))

    result: dict[str, Any] = {"ratios": {}}
    for precision in FORMATS:
        sol.config["precision"] = precision
        peer, fast = Llama(file_of(model, precision, KEPT / name), 512), sol.optimize(model)
        found = {
            "llama.cpp": divergence(functools.partial(theirs, peer)),
            "sol": divergence(functools.partial(ours, fast)),
        }
        ratios = {figures.DIVERGENCE: found["sol"] / found["llama.cpp"]}
        if precision == "int4":
            sol.calibrate(fast, torch.split(tokens_of(calibration_text(), CALIBRATION_ROWS, JUDGED_LENGTH), 4))
            found["calibrated"] = divergence(functools.partial(ours, fast))
            ratios[figures.CALIBRATED] = found["calibrated"] / found["llama.cpp"]
        result[f"{precision} KL x 1000"] = {label: 1e3 * value for label, value in found.items()}
        result["ratios"] |= labelled(precision, ratios)["ratios"]
    return result


def gains(name: str) -> dict[str, Any]:
    """A whole call of `generate`, with its prompt or its encoder."""
    model = load(name)
    torch.manual_seed(0)
    given = torch.randn(1, 80, 3000) if name == "whisper" else torch.randint(100, 30000, (1, SHORT))
    options = {"max_new_tokens": 2 * NEW_TOKENS, "min_new_tokens": 2 * NEW_TOKENS, "do_sample": False}

    def turn(peer: Any, precision: str) -> float:
        sol.config["precision"] = precision
        return timed(lambda: peer.generate(given, **options))

    modes = {"defaults": "float32", "int8": "int8", "int4": "int4"}
    turns = {mode: functools.partial(turn, sol.optimize(model), precision) for mode, precision in modes.items()}
    for each in [*turns.values()] * 2:
        each()
    rounds = in_rounds(turns | {"eager": functools.partial(turn, model, "float32")}, 3)
    ratios = {f"{mode}: {figures.GAIN}": rounds.speed(mode, ["eager"]) for mode in modes}
    return {"generate ms": rounds.medians(1e3), "ratios": ratios}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model_name, mode = sys.argv[1].removeprefix(figures.PREFIX), sys.argv[2]
    jobs = {"bfloat16": in_bfloat16, "errors": errors, "gains": gains}
    result = jobs[mode](model_name) if mode in jobs else quantised(model_name, mode)
    if counted := {key: n for key in ("eager_calls", "fallback_ops") if (n := sol.stats()[key])}:
        sys.exit(f"PyTorch has done some of SOL's work: {counted}")
    print(json.dumps(result))

"""One measurement, in a process of its own: ``measure.py MODEL (latency | start PEER)``. Prints JSON."""

import gc
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from models import Workload, load

ROUNDS = 20
CALLS_A_ROUND = 3

Runner = Callable[[], Any]


def with_sol(workload: Workload, autotuning: bool = True) -> Runner:
    import sol

    sol.config["strict"], sol.config["autotuning"] = True, autotuning
    fast = sol.optimize(workload[0])
    return lambda: fast(*workload[1])


def with_torch_compile(workload: Workload) -> Runner:
    compiled = torch.compile(workload[0])
    return lambda: compiled(*workload[1])


def with_onnx_runtime(workload: Workload) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a call as usual, but not on into the next peer's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(*workload, f"{folder}/model.onnx", verbose=False)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options, ["CPUExecutionProvider"])
    feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), workload[1], strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


PEERS: dict[str, Callable[[Workload], Runner]] = {
    "eager": lambda workload: lambda: workload[0](*workload[1]),
    "torch.compile": with_torch_compile,
    "onnxruntime": with_onnx_runtime,
    "sol": with_sol,
    "sol-untuned": lambda workload: with_sol(workload, autotuning=False),
}


def timed(runner: Runner) -> float:
    start = time.perf_counter()
    runner()
    return time.perf_counter() - start


def latency(workload: Workload) -> dict[str, float]:
    """Peers take turns, so that a change in the machine's speed hits all alike."""
    runners = {name: make(workload) for name, make in PEERS.items()}
    expected = runners["eager"]()
    for runner in runners.values():
        torch.testing.assert_close(runner(), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    times: dict[str, list[float]] = {name: [] for name in runners}
    order = random.Random(0)  # Following another thread pool costs a little, so nobody always does.
    for _ in range(ROUNDS):
        for name, runner in order.sample(list(runners.items()), len(runners)):
            runner()  # Takes the caches and the cores over from the peer before.
            times[name] += [timed(runner) for _ in range(CALLS_A_ROUND)]
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def start(workload: Workload, peer: str) -> dict[str, float]:
    """From just before the peer's import, with the model loaded, to its first result. Then a few more calls."""
    gc.collect()  # Or the peer may pay for the garbage of loading the model.
    begin = time.perf_counter()
    runner = PEERS[peer](workload)
    runner()
    seconds = time.perf_counter() - begin
    for _ in range(5):
        runner()
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {"seconds": seconds, "peak_bytes": 1024 * int(peak)}


if __name__ == "__main__":
    with torch.no_grad():
        loaded = load(sys.argv[1])
        print(json.dumps(latency(loaded) if sys.argv[2] == "latency" else start(loaded, sys.argv[3])))

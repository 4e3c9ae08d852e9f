"""The time to a first result, in a process of its own: ``starts.py MODEL PEER``. Prints JSON."""

import functools
import gc
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from models import Workload, load
from peers import eager
from rounds import Runner


def with_defaults(workload: Workload) -> Runner:
    import sol

    return functools.partial(sol.optimize(workload[0]), *workload[1])


PEERS: dict[str, Callable[[Workload], Runner]] = {
    "eager": eager,
    "torch.compile": lambda workload: functools.partial(torch.compile(workload[0]), *workload[1]),
    "sol": with_defaults,
}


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
        print(json.dumps(start(load(sys.argv[1]), sys.argv[2])))

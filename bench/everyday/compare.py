"""Runs a job with SOL and without, in turns, each time in a new process and with SOL's cache warm."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rounds import Rounds
from summary import Targets

SPEED = "speed / the plain library's"
TARGETS: Targets = {SPEED: (1.0, True), "plans": (6, False), "difference of the results": (1e-3, False)}
MEAN_TARGET = 1.4
_ROUNDS = 3


def measure(run: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """`run` takes "plain" or "sol", and returns what job.py prints."""
    cold = run("sol")
    runs = [{peer: run(peer) for peer in ("plain", "sol")[:: 1 - 2 * (number % 2)]} for number in range(_ROUNDS)]
    rounds = Rounds.of({peer: each["seconds"] for peer, each in one.items()} for one in runs)
    expected, results = (np.array(runs[0][peer]["results"]) for peer in ("plain", "sol"))
    difference = float(np.abs(results - expected).max() / np.abs(expected).max())
    figures = rounds.ratio("plain", "sol"), cold["counters"]["networks_compiled"], difference
    return {
        "seconds": rounds.medians() | {"sol, cold": cold["seconds"]},
        "ratios": dict(zip(TARGETS, figures, strict=True)),
    }

"""Times a new plan against PyTorch on the same GPU, whose libraries may well be faster."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from sol.pytorch.base.journal import Journal
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.capture.recording import Capture, Recording
from sol.pytorch.graph.tracking import FunctionCall, has_saving_hooks
from sol.pytorch.guards.arguments import Call

# The first rounds load kernels, and make the graph that later calls use.
_MOST_ROUNDS = 8
_FEWEST_ROUNDS = 4
_SECONDS = 1
# A plan loses if it takes longer than PyTorch's time times the margin, plus an allowance for noise.
_MARGIN = 1.1
_NOISE_SECONDS = 20e-6


def can_benchmark(recording: Recording, capture: Capture) -> bool:
    """False inside a checkpoint, which must see one run, and with an autograd.Function, which may do anything."""
    repeatable = recording.is_usable and not any(isinstance(step.func, FunctionCall) for step in capture.graph.steps)
    return capture.graph.gpu is not None and repeatable and not has_saving_hooks()


def require_no_loss(ours: Callable[[], Any], theirs: Callable[[], Any], call: Call, capture: Capture) -> None:
    """Raises Unsupported if `ours` is clearly slower. Each run is undone, and includes any backward pass."""
    targets = [tensor for tensor in capture.inputs if tensor.requires_grad and torch.is_grad_enabled()]
    if any(tensor._backward_hooks or tensor.retains_grad for tensor in targets):
        targets = []  # Those would see the extra passes.
    best, until = [math.inf, math.inf], time.monotonic() + _SECONDS
    for rounds in range(_MOST_ROUNDS):
        if (rounds >= _FEWEST_ROUNDS and time.monotonic() > until) or (rounds >= 2 and best[0] < best[1]):
            break
        try:
            times = [_timed(run, call, capture, targets) for run in (ours, theirs)]
        except torch.OutOfMemoryError:  # The plan may be the only one that fits.
            return
        best = list(map(min, best, times))
    if best[0] > best[1] * _MARGIN + _NOISE_SECONDS:
        raise Unsupported(
            f"its plan takes {best[0] * 1e3:.3f} ms on {capture.graph.gpu}, and PyTorch {best[1] * 1e3:.3f} ms"
        )


def _timed(run: Callable[[], Any], call: Call, capture: Capture, targets: Sequence[torch.Tensor]) -> float:
    journal, stream = Journal(), torch.get_device_module(capture.graph.gpu).current_stream(capture.graph.gpu)
    journal.before_drawing()
    for tensor in capture.written:
        journal.before_writing(tensor)
    try:
        stream.synchronize()
        start = time.perf_counter()
        results = [leaf for leaf in tree_leaves(run()) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        if targets and results:
            torch.autograd.grad(results, targets, list(map(torch.ones_like, results)), allow_unused=True)
        stream.synchronize()
        return time.perf_counter() - start
    finally:
        journal.undo()
        call.restore()

"""Times a new plan against PyTorch on the same GPU, whose libraries may well be faster."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .arguments import Call
from .journal import Journal
from .recording import Capture, Recording
from .refusals import Unsupported
from .tracking import FunctionCall, has_saving_hooks

# The first rounds load kernels, and make the graph that later calls use.
_MOST_ROUNDS = 8
_FEWEST_ROUNDS = 4
_SECONDS = 1
# It loses clearly if it takes this much longer: a share, and then some more for the clock's noise.
_MARGIN = 1.1
_NOISE_SECONDS = 20e-6


def can_race(recording: Recording, capture: Capture) -> bool:
    """A checkpoint must see just one run, and an autograd.Function may do anything, such as talk to other ranks."""
    repeatable = recording.is_usable and not any(isinstance(step.func, FunctionCall) for step in capture.graph.steps)
    return capture.graph.gpu is not None and repeatable and not has_saving_hooks()


def require_no_loss(ours: Callable[[], Any], theirs: Callable[[], Any], call: Call, capture: Capture) -> None:
    """Each makes the call, and all that they do is taken back. A training step includes its backward pass."""
    targets = [tensor for tensor in capture.inputs if tensor.requires_grad and torch.is_grad_enabled()]
    if any(tensor._backward_hooks or tensor.retains_grad for tensor in targets):
        targets = []  # Those would see the extra passes.
    best, until = [math.inf, math.inf], time.monotonic() + _SECONDS
    for rounds in range(_MOST_ROUNDS):
        if rounds >= _FEWEST_ROUNDS and time.monotonic() > until:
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

"""Times a model's calls against PyTorch's, and decides whether SOL clearly loses.

A *pair* is the time of one call in SOL and that of the same call in PyTorch, taken one right after the other so that
both meet the same load. Six lost pairs are a loss, unless three have been won first. So noise has to strike the same
side many times over to change the verdict. The pairs of a model that wins are few, and ever further apart.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from sol._core.config import config
from sol._core.stats import uncounted
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.modes import is_capturing, is_profiling
from sol.pytorch.graph.tracking import may_be_checkpointed
from sol.pytorch.guards.arguments import Call
from sol.pytorch.guards.results import with_tensors

FIRST_TIMED_CALL = 24
_WINS = 3
_LOSSES = 6
_SPACING = 4  # After a win, the next pair waits until there have been this many times as many calls.
_MARGIN = 1.1
# A model is not handed over before it has lost this much time in all.
_NOTICEABLE_SECONDS = 0.01
# A call that is shorter than this is timed several times, as its first run finds cold caches.
_SHORT_SECONDS = 2e-3
_SHORT_REPEATS = 3
# On a GPU, a plan reaches its speed only once it has made a CUDA graph for the addresses that it is given.
_GPU_WARM_UPS = 3


class Pair(NamedTuple):
    ours: float
    theirs: float

    @property
    def is_lost(self) -> bool:
        return self.ours > self.theirs * _MARGIN

    def text(self) -> str:
        return f"{self.ours * 1e3:.3g} ms in SOL, and {self.theirs * 1e3:.3g} ms in PyTorch"


def median_of(pairs: list[Pair]) -> Pair:
    return Pair(*map(statistics.median, zip(*pairs, strict=True)))


class Verdict:
    """Counts calls, and says at which the next pair is due."""

    def __init__(self) -> None:
        self.calls = 0
        self.due: float = FIRST_TIMED_CALL
        self.pairs: list[Pair] = []
        self.loss: Pair | None = None  # A typical pair, once SOL has lost.

    def is_due(self) -> bool:
        return self.calls >= self.due and may_be_timed()

    def add(self, pair: Pair | None) -> None:
        """None if the call could not be timed."""
        self.pairs += [pair] if pair else []
        lost = [each for each in self.pairs if each.is_lost]
        if len(self.pairs) - len(lost) >= _WINS:
            self.due = math.inf
        elif pair is None or not pair.is_lost:
            self.due = self.calls * _SPACING
        elif len(lost) < _LOSSES:
            self.due = max(self.calls + 1, _NOTICEABLE_SECONDS / (pair.ours - pair.theirs))
        else:
            self.due, self.loss = math.inf, median_of(lost)


def may_be_timed() -> bool:
    """A checkpoint has to see the same run twice, and a capture or a profile should show the user's calls alone."""
    return not (config["strict"] or may_be_checkpointed() or is_capturing() or is_profiling())


def _wait_for_gpus() -> None:
    kinds: tuple[Any, ...] = torch.cuda, torch.xpu
    for kind in kinds:
        if kind.is_initialized():
            kind.current_stream().synchronize()


def detached(call: Call) -> Call:
    """The call without its arguments' history, through which a timed backward pass must not run."""
    leaves: dict[int, Any] = {id(t): t.detach().requires_grad_() for t in call.tensors[: call.given[0]] if t.grad_fn}
    if not leaves:
        return call
    return call.with_arguments(*with_tensors((call.args, call.kwargs), leaves))


class Repetition:
    """Runs a call again and again, with any backward pass, and undoes each run."""

    def __init__(self, call: Call, inputs: list[torch.Tensor], written: list[torch.Tensor], draws: bool) -> None:
        """`inputs` are those of the call's graph, and it writes to `written`."""
        self._call = call
        self._written = written
        self._draws = draws
        tracked = list({id(t): t for t in inputs if t.requires_grad and torch.is_grad_enabled()}.values())
        # A hook would see the extra passes, and a tensor's history would lose what it has saved.
        self._targets = [] if any(t._backward_hooks or t.grad_fn for t in tracked) else tracked

    def pair(self, ours: Callable[[], Any], theirs: Callable[[], Any], on_gpu: bool) -> Pair:
        with uncounted():
            for _ in range(_GPU_WARM_UPS if on_gpu else 0):
                with self._undone():
                    self._run(ours)
            first = Pair(self._timed(ours), self._timed(theirs))
            repeats = range(_SHORT_REPEATS if max(first) < _SHORT_SECONDS else 0)
            pairs = [first, *(Pair(self._timed(ours), self._timed(theirs)) for _ in repeats)]
        return Pair(*map(min, zip(*pairs, strict=True)))

    def _timed(self, run: Callable[[], Any]) -> float:
        with self._undone():
            _wait_for_gpus()
            start = time.perf_counter()
            self._run(run)
            _wait_for_gpus()
            return time.perf_counter() - start

    def _run(self, run: Callable[[], Any]) -> None:
        result = run()
        if self._targets and (roots := _roots_in(result)):
            torch.autograd.grad(roots, self._targets, list(map(torch.ones_like, roots)), allow_unused=True)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        journal = Journal()
        if self._draws:
            journal.before_drawing()
        for tensor in self._written:
            journal.before_writing(tensor)
        try:
            yield
        finally:
            journal.undo()
            self._call.restore()


def _roots_in(result: Any) -> list[torch.Tensor]:
    """Where a backward pass would start: at the losses, if the model returns any."""
    tracked = [tensor for tensor in Call((result,), {}).tensors if tensor.requires_grad]
    return [tensor for tensor in tracked if tensor.dim() == 0] or tracked


class Turns:
    """For calls that cannot be run twice. A pair is two of the user's calls in a row, and PyTorch runs the second.

    With gradients, a call's time lasts until the next call, so that it includes the backward pass.
    """

    def __init__(self) -> None:
        self.verdict = Verdict()
        self._times: list[float] = []
        self._open: float | None = None  # The start of a timed call that lasts until the next.

    def run(self, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Any:
        self.verdict.calls += 1
        if self._open is not None and may_be_timed():
            self._close(self._open)
        if not self.verdict.is_due():
            return ours()
        _wait_for_gpus()
        start = time.perf_counter()
        result = theirs() if self._times else ours()
        if torch.is_grad_enabled():
            self._open = start
        else:
            self._close(start)
        return result

    def _close(self, start: float) -> None:
        _wait_for_gpus()
        self._open, self._times = None, [*self._times, time.perf_counter() - start]
        if len(self._times) > 1:
            times, self._times = self._times, []
            self.verdict.add(Pair(*times[:2]))

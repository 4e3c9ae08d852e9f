"""What SOL knows about one kind of call, and how long it goes on recording and compiling."""

import math
import time
from dataclasses import dataclass, field

import torch

from sol import _native
from sol._core.background import Background
from sol._core.config import config
from sol._core.guards.probes import has_weak_table
from sol._core.pytorch_releases import if_untried
from sol.pytorch.base.refusals import NeedsDynamo, NotYet, TooManyCompiles, Unsupported
from sol.pytorch.capture.dimensions import Dimensions
from sol.pytorch.capture.recording import Recording
from sol.pytorch.execute.compiled_graph import CompiledGraph
from sol.pytorch.guards.patterns import Pattern
from sol.pytorch.verify.benchmark import Verdict

from .specialization import Refusal, Specialization

MOST_SPECIALIZATIONS = 16
MOST_COMPILES = 6
# A specialization that none of this many calls of its kind has used is dropped.
IDLE_CALLS = 1024
RETRY_SECONDS = 60
# A first call often fills a cache. A model that changes its state this many times in a row always will.
_MOST_STATE_CHANGES = 3
_MOST_UNPAID = 32
_REUSES_FOR_A_RECORDING = 8  # It takes about as long as three calls in PyTorch, and a reuse saves part of one.


@dataclass
class Kind:
    """The calls whose arguments have one structure, in one mode. Its lists are replaced, never changed."""

    dimensions: Dimensions
    specializations: list[Specialization] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    state_changes: int = 0
    copies_to: torch.device | None = None  # The model's GPU, if the arguments have to go there.
    pending: tuple[Specialization, Background[CompiledGraph]] | None = None
    verdict: Verdict = field(default_factory=Verdict)
    compiles: int = 0
    exhausted: str | None = None  # Why it gets no further plans.
    handed_over: str | None = None  # The figures and the cause, if PyTorch is faster.
    # Once it has had two calls in a row: what recognizes the next, and the mode and the settings of its key.
    pattern: Pattern | None = None
    mode: object = None
    planning: object = None

    def add(self, specialization: Specialization) -> None:
        specialization.last_use = self.verdict.calls
        self.specializations = [specialization, *self.specializations][:MOST_SPECIALIZATIONS]

    def drop(self, specialization: Specialization) -> None:
        self.specializations = [other for other in self.specializations if other is not specialization]

    def drop_idle(self) -> None:
        self.specializations = [s for s in self.specializations if self.verdict.calls - s.last_use < IDLE_CALLS]

    def remember(self, recording: Recording, error: Exception) -> Unsupported:
        """Notes why a recording has given no plan, so that such calls are not recorded again. Returns what to raise."""
        expected = isinstance(error, (Unsupported, _native.Error))
        reason = str(error) if expected else if_untried(f"compiling it raised {error!r:.200}")
        if isinstance(error, TooManyCompiles):
            reason = self.exhausted or "it has been compiled too often"
        self.state_changes += recording.changed_state
        fills_a_cache = recording.changed_state and self.state_changes < _MOST_STATE_CHANGES and not config["strict"]
        if isinstance(error, NotYet) or fills_a_cache:
            return NotYet(reason)
        # An abandoned recording has not got as far as the changes that the plain run has made since.
        is_steady = not recording.changed_state and _native.snapshots_hold(recording.conditions)
        snapshots = recording.conditions if is_steady else []
        # Without snapshots, or with a daemon at fault, nothing would show that things have changed.
        retries = not snapshots or getattr(error, "transient", False)
        expires = time.monotonic() + RETRY_SECONDS if retries else math.inf
        refused = type(error) if isinstance(error, Unsupported) else Unsupported
        if refused is NeedsDynamo and has_weak_table(recording.conditions):  # Dynamo misses an entry that is added.
            refused = Unsupported
        refusal = Refusal(refused, reason, snapshots, expires, dict(config))
        self.refusals = [refusal, *self.refusals][:MOST_SPECIALIZATIONS]
        return refused(reason)


class RecordingBudget:
    """Recording costs more than running, so it pauses when too few calls have reused the recordings."""

    def __init__(self) -> None:
        self.reason = ""  # Of the first pause, so that there is one warning.
        self._unpaid = 0.0
        self._pause = RETRY_SECONDS
        self._paused_until = 0.0

    def spend(self) -> None:
        self._unpaid += 1

    def earn(self, reuses: int) -> None:
        if self._unpaid:
            self._unpaid = max(self._unpaid - reuses / _REUSES_FOR_A_RECORDING, 0)

    def is_spent(self) -> bool:
        if self._unpaid >= _MOST_UNPAID:
            self._unpaid, self._paused_until = 0, time.monotonic() + self._pause
            self._pause *= 2
        return time.monotonic() < self._paused_until

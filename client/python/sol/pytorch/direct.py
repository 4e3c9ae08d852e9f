"""The direct way: each call goes to a program whose guards hold, or is recorded to get one."""

import functools
import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _native
from .._background import Background
from .._config import config
from .._determinism import Determinism
from .._options import Options
from .._pytorch_releases import if_untried
from .._request import Settings
from .._stats import count
from ..guards.probes import has_weak_table
from ..guards.snapshots import restore
from .arguments import Call
from .dimensions import Dimensions, Symbols
from .graph import Graph
from .journal import Journal
from .linker import Linker, describe
from .modes import current_mode, determinism, obstacle
from .pages import release_freed_memory
from .program import Program
from .race import can_race, require_no_loss
from .recording import Capture, Recording, record
from .refusals import NO_RESULT, NeedsCopies, NeedsDynamo, NotYet, Unsupported
from .shortcut import Shortcut, shortcut_for
from .tracking import has_saving_hooks
from .tuning_range import TuningRange
from .variant import Refusal, Variant
from .verification import blame, difference, slack_for, tolerance_for

_MOST_KINDS = 64
_MOST_VARIANTS = 16
# A first call often fills a cache. A model that changes its state this many times in a row always will.
_MOST_STATE_CHANGES = 3
# Recording costs more than running, so it pauses after this many recordings or vain runs with nothing reused.
_MOST_MISSES = 32
_RETRY_SECONDS = 60


@dataclass
class Kind:
    """The calls whose arguments have one structure, in one mode. Its lists are replaced, never changed."""

    dimensions: Dimensions
    variants: list[Variant] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    state_changes: int = 0
    copies_to: torch.device | None = None  # The model's GPU, if the arguments have to go there.
    pending: tuple[Variant, Background[Program]] | None = None


class DirectWay:
    def __init__(self, model: Any, run: Callable[..., Any], name: str, options: Options) -> None:
        self.kinds: dict[Hashable, Kind] = {}
        self.shortcut: Shortcut | None = None
        self.misses = 0  # Since the last call that reused a program.
        self._model = model
        self._run = run
        self._options = options
        self._linker = Linker(name)
        self._range = TuningRange()
        self._paused_until = 0.0
        self._locks: dict[int, Any] = {}  # By process: a forked child cannot wait for its parent's threads.

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, Any]:
        """Raises Unsupported if it cannot vouch for the call."""
        self.shortcut = None
        self._range.count()
        call = Call(args, kwargs)
        if call.on_device and not config.planning.placement.offloads:
            call = call.on_host()
        kind = self._kind_of(call)
        if kind.copies_to is not None and kind.copies_to == self._gpu():
            raise NeedsCopies(kind.copies_to)
        tried = kind.variants
        if (served := self._reuse(kind, call, tried)) is None:
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                self._collect(kind)
                added = [variant for variant in kind.variants if variant not in tried or not variant.verified]
                call = call.on_host()
                served = self._reuse(kind, call, added) or self._first_call(kind, call)
        if self._range.is_ahead:
            self._range.tune(served[0].program.launches, self._wishes(served[0].program.graph))
        else:
            self.shortcut = shortcut_for(served[0], call)
        return served

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compiles for example arguments. Verification waits for real ones."""
        call = Call(args, kwargs).on_host()
        kind = self._kind_of(call)
        recordings = [self._record(kind, call)]
        recordings[0].undo(call)
        if recordings[0].changed_state:  # If it has only filled a cache, the real calls will find this plan.
            recordings.insert(0, self._record(kind, call))
            recordings[0].undo(call)
        for recording in recordings:
            restore(recording.snapshots)
        self._link(kind, call, recordings[0])

    def _gpu(self) -> torch.device | None:
        first = next(self._model.parameters(), None) if isinstance(self._model, torch.nn.Module) else None
        return first.device if first is not None and (first.is_cuda or first.is_xpu) else None

    def _kind_of(self, call: Call) -> Kind:
        if reason := obstacle():
            raise Unsupported(reason)
        key = call.key, current_mode(), config.planning
        if (kind := self.kinds.get(key)) is None:
            kind = self.kinds.setdefault(key, Kind(Dimensions(self._options.vdims)))
            for oldest in list(self.kinds)[:-_MOST_KINDS]:
                self.kinds.pop(oldest, None)
        return kind

    def _reuse(self, kind: Kind, call: Call, variants: list[Variant]) -> tuple[Variant, Any] | None:
        for variant in variants:
            if not variant.applies_to(call) or not (variant.verified or not config["verify"]):
                continue
            if variant.program.lacking and config["strict"]:
                raise Unsupported(f"it needs PyTorch for {describe(variant.program.lacking[0])}")
            try:
                outputs = variant.run(call)
            except _native.Error as error:
                raise Unsupported(str(error)) from None
            if outputs is not None:
                self.misses = 0
                return variant, _finish(variant, call, outputs)
            self.misses += variant.program.depends_on_values
        for refusal in kind.refusals:
            if refusal.stands():
                raise refusal.kind(refusal.reason)
        return None

    def _first_call(self, kind: Kind, call: Call) -> tuple[Variant, Any]:
        if kind.pending is not None:
            raise NotYet("its plan is being compiled")
        self._count_miss()
        recording = self._record(kind, call)
        if recording.changed_state and (config["strict"] or (recording.may_be_repeated and not kind.state_changes)):
            recording = self._record_again(kind, call, recording)
        if recording.result is NO_RESULT:
            gpu = self._gpu()
            if gpu is not None and gpu.type in str(recording.failure) and any(t.is_cpu for t in call.tensors):
                kind.copies_to = gpu
                raise NeedsCopies(gpu)
            # If the input is at fault, PyTorch's own error comes out here, and nothing is held against the model.
            recording.result, recording.is_usable = self._run(*call.args, **call.kwargs), True
        try:
            served = self._serve(kind, call, recording)
        except Exception as error:
            refused = self._remember(kind, recording, error)
        else:
            kind.state_changes = 0
            return served
        if not recording.is_usable:
            recording.undo(call)
            restore(recording.snapshots)
        refused.result = recording.result
        try:
            raise refused
        finally:
            del refused  # Or this frame and its traceback would keep each other alive.

    def _record(self, kind: Kind, call: Call) -> Recording:
        recording = record(self._model, self._run, call, kind.dimensions.symbols(call))
        if recording.capture is not None:  # Variants must not keep the weights that the model has let go of.
            kind.variants = [v for v in kind.variants if v.owned <= recording.reachable or v.applies_to(call)]
        return recording

    def _record_again(self, kind: Kind, call: Call, first: Recording) -> Recording:
        """If the first run has only filled a cache, the plan for later calls can answer this one too."""
        effects = [tensor.detach().clone() for tensor in _effects_of(first)]
        first.undo(call)
        release_freed_memory()
        second = record(self._model, self._run, call, first.symbols)
        if second.capture is not None and not difference(_effects_of(second), effects, 0):
            return second
        second.undo(call)
        restore(second.snapshots)
        restore(first.snapshots)
        return first

    def _serve(self, kind: Kind, call: Call, recording: Recording) -> tuple[Variant, Any]:
        if (capture := recording.capture) is not None and config["verify"]:
            for variant in [variant for variant in kind.variants if not variant.verified]:
                if served := self._check(kind, variant, call, recording, capture):
                    return served
        variant, capture = self._link(kind, call, recording)
        if not _waits():
            raise NotYet("its plan is being compiled")
        if served := self._check(kind, variant, call, recording, capture):
            return served
        kind.variants = kind.variants[1:]
        reads = any(isinstance(value, float) for step in capture.graph.steps for value in step.values)
        raise NeedsDynamo(
            "Python reads a float out of a tensor" if reads else "its plan does not hold for its own call"
        )

    def _link(self, kind: Kind, call: Call, recording: Recording) -> tuple[Variant, Capture]:
        if (capture := recording.capture) is None:
            raise (recording.failure or Unsupported()).detached()
        variant = Variant(recording, capture, call)
        link = functools.partial(
            self._linker.link, capture.graph, capture.inputs, recording.symbols, self._settings(capture.graph)
        )
        if _waits():
            variant.program = link()
            kind.variants = [variant, *kind.variants][:_MOST_VARIANTS]
        else:
            kind.pending = variant, Background(link)
        return variant, capture

    def _settings(self, graph: Graph) -> Settings:
        return self._range.limit(self._wishes(graph))

    def _wishes(self, graph: Graph) -> Settings:
        if (flags := self._options.determinism) is None:
            flags = determinism()
            # cuDNN's switch is on by default, and PyTorch does not heed it for tensors on the CPU.
            if graph.gpu is None and config.planning.placement.offloads:
                flags &= ~Determinism.Conv_TF32
        return Settings.current(torch.get_num_threads(), flags)

    def _collect(self, kind: Kind) -> None:
        if kind.pending is None or kind.pending[1].running():
            return
        (variant, work), kind.pending = kind.pending, None
        if work.result is not None:
            variant.program = work.result
            kind.variants = [variant, *kind.variants][:_MOST_VARIANTS]
        elif work.error is not None:
            self._remember(kind, Recording(Symbols(), conditions=variant.conditions), work.error)

    def _check(
        self, kind: Kind, variant: Variant, call: Call, recording: Recording, capture: Capture
    ) -> tuple[Variant, Any] | None:
        """Takes back the recorded run, and has the program do it again. None if that does not hold for the call."""
        recording.undo(call)
        if not variant.applies_to(call):
            return None
        if any(launch.backward for launch in variant.program.launches):
            release_freed_memory()
        settings, slack = self._settings(capture.graph), list[float]()
        tolerance = tolerance_for(capture.graph, settings)
        races = not config["strict"] and can_race(recording, capture)
        for launch in variant.program.launches:
            launch.gradient_tolerance = tolerance if config["verify"] else None
        while (outputs := variant.run(call, journal := Journal())) is not None:
            results = outputs[: len(variant.program.graph.outputs)]
            alike = [tensor.requires_grad for tensor in results] == capture.differentiable
            found = config["verify"] and difference(results + capture.written, capture.expected, tolerance, slack)
            if alike and not found and races:
                races = False
                journal.undo()
                del outputs, results
                self._race(kind, variant, call, capture)
                continue
            if alike and not found:
                variant.verified = True
                return variant, _finish(variant, call, outputs)
            journal.undo()
            del outputs, results
            if alike and not slack and (slack := slack_for(capture, tolerance)):
                continue
            kind.variants = [other for other in kind.variants if other is not variant]
            if not alike:
                raise Unsupported("the model makes a tensor of its own require gradients")
            probe = functools.partial(
                self._linker.link, inputs=capture.inputs, symbols=recording.symbols, settings=settings.for_probes()
            )
            raise Unsupported(f"verification failed: {found}{blame(capture.graph, capture.inputs, probe, tolerance)}")
        return None

    def _race(self, kind: Kind, variant: Variant, call: Call, capture: Capture) -> None:
        try:
            require_no_loss(lambda: variant.run(call), lambda: self._run(*call.args, **call.kwargs), call, capture)
        except Exception:
            kind.variants = [other for other in kind.variants if other is not variant]
            raise

    def _count_miss(self) -> None:
        if self.misses >= _MOST_MISSES:
            self.misses, self._paused_until = 0, time.monotonic() + _RETRY_SECONDS
        if time.monotonic() < self._paused_until and not config["strict"]:
            raise NeedsDynamo("call after call differs in an argument, an attribute, a global or a value that it reads")
        self.misses += 1

    def _remember(self, kind: Kind, recording: Recording, error: Exception) -> Unsupported:
        expected = isinstance(error, (Unsupported, _native.Error))
        reason = str(error) if expected else if_untried(f"compiling it raised {error!r}")
        kind.state_changes += recording.changed_state
        fills_a_cache = recording.changed_state and kind.state_changes < _MOST_STATE_CHANGES and not config["strict"]
        if isinstance(error, NotYet) or fills_a_cache:
            return NotYet(reason)
        # An abandoned recording has not got as far as the changes that the plain run has made since.
        is_steady = not recording.changed_state and _native.snapshots_hold(recording.conditions)
        snapshots = recording.conditions if is_steady else []
        # Without snapshots, or with a daemon at fault, nothing would show that things have changed.
        retries = not snapshots or getattr(error, "transient", False)
        expires = time.monotonic() + _RETRY_SECONDS if retries else math.inf
        refused = type(error) if isinstance(error, Unsupported) else Unsupported
        if refused is NeedsDynamo and has_weak_table(recording.conditions):  # Dynamo misses an entry that is added.
            refused = Unsupported
        kind.refusals = [Refusal(refused, reason, snapshots, expires, dict(config)), *kind.refusals][:_MOST_VARIANTS]
        return refused(reason)


def _effects_of(recording: Recording) -> list[torch.Tensor]:
    return [*Call((recording.result,), {}).tensors, *recording.journal.written()]


def _waits() -> bool:
    """A checkpoint around the model runs it twice, and both runs must save the same tensors."""
    return config["wait"] or has_saving_hooks()


def _finish(variant: Variant, call: Call, outputs: list[Any]) -> Any:
    if variant.program.fallbacks:
        count("fallback_ops", len(variant.program.fallbacks))
    return variant.template.build(call, outputs)

"""Tracing: each call goes to a compiled graph whose guards hold, or is recorded to get one."""

import functools
import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from sol import _native
from sol._core.background import Background
from sol._core.config import config
from sol._core.guards.probes import has_weak_table
from sol._core.guards.snapshots import restore
from sol._core.options import Options
from sol._core.pytorch_releases import if_untried
from sol._core.request import Settings
from sol._core.stats import count
from sol._determinism import Determinism
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.modes import current_mode, determinism, is_capturing, obstacle
from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.base.refusals import NO_RESULT, NeedsCopies, NeedsDynamo, NotYet, Unsupported
from sol.pytorch.capture.dimensions import Dimensions, Symbols
from sol.pytorch.capture.recording import Capture, Recording, record
from sol.pytorch.execute.compiled_graph import CompiledGraph
from sol.pytorch.execute.segment_compiler import SegmentCompiler, describe
from sol.pytorch.execute.tuning_range import TuningRange
from sol.pytorch.graph.graph import Graph
from sol.pytorch.graph.tracking import has_saving_hooks
from sol.pytorch.guards.arguments import Call
from sol.pytorch.verify.benchmark import can_benchmark, require_no_loss
from sol.pytorch.verify.verification import blame, difference, slack_for, tolerance_for

from .shortcut import Shortcut, shortcut_for
from .specialization import Refusal, Specialization

_MOST_KINDS = 64
_MOST_SPECIALIZATIONS = 16
# A first call often fills a cache. A model that changes its state this many times in a row always will.
_MOST_STATE_CHANGES = 3
# Recording costs more than running, so it pauses after this many recordings or failed runs with no reuse between.
_MOST_MISSES = 32
_RETRY_SECONDS = 60


@dataclass
class Kind:
    """The calls whose arguments have one structure, in one mode. Its lists are replaced, never changed."""

    dimensions: Dimensions
    specializations: list[Specialization] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    state_changes: int = 0
    copies_to: torch.device | None = None  # The model's GPU, if the arguments have to go there.
    pending: tuple[Specialization, Background[CompiledGraph]] | None = None


class Tracer:
    def __init__(self, model: Any, run: Callable[..., Any], name: str, options: Options) -> None:
        self.kinds: dict[Hashable, Kind] = {}
        self.shortcut: Shortcut | None = None
        self.misses = 0  # Since the last call that reused a compiled graph.
        self._model = model
        self._run = run
        self._options = options
        self._compiler = SegmentCompiler(name)
        self._range = TuningRange()
        self._paused_until = 0.0
        self._locks: dict[int, Any] = {}  # By process: a forked child cannot wait for its parent's threads.

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Specialization, Any]:
        """Runs the call compiled, or raises Unsupported."""
        self.shortcut = None
        self._range.count()
        call = Call(args, kwargs)
        if call.on_device and not config.planning.placement.offloads:
            call = call.on_host()
        kind = self._kind_of(call)
        if kind.copies_to is not None and kind.copies_to == self._gpu():
            raise NeedsCopies(kind.copies_to)
        tried = kind.specializations
        if (served := self._reuse(kind, call, tried)) is None:
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                self._collect(kind)
                added = [each for each in kind.specializations if each not in tried or not each.verified]
                call = call.on_host()
                served = self._reuse(kind, call, added) or self._first_call(kind, call)
        if self._range.is_ahead:
            self._range.tune(served[0].compiled.launches, self._wishes(served[0].compiled.graph))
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
        self._compile(kind, call, recordings[0])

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

    def _reuse(
        self, kind: Kind, call: Call, specializations: list[Specialization]
    ) -> tuple[Specialization, Any] | None:
        for specialization in specializations:
            if not specialization.applies_to(call) or not (specialization.verified or not config["verify"]):
                continue
            if specialization.compiled.lacking and config["strict"]:
                raise Unsupported(f"it needs PyTorch for {describe(specialization.compiled.lacking[0])}")
            try:
                outputs = specialization.run(call)
            except _native.Error as error:
                raise Unsupported(str(error)) from None
            except torch.OutOfMemoryError:  # Its message has sizes, and would be logged for each call.
                raise Unsupported(f"{specialization.compiled.graph.gpu} is out of memory") from None
            if outputs is not None:
                self.misses = 0
                return specialization, _finish(specialization, call, outputs)
            self.misses += specialization.compiled.depends_on_values
        for refusal in kind.refusals:
            if refusal.stands():
                raise refusal.kind(refusal.reason)
        return None

    def _first_call(self, kind: Kind, call: Call) -> tuple[Specialization, Any]:
        if kind.pending is not None:
            raise NotYet("its plan is being compiled")
        if is_capturing():
            raise Unsupported(
                "a CUDA graph is being captured, and no plan is ready that runs without waiting for the GPU"
            )
        self._count_miss()
        recording = self._record(kind, call)
        if recording.changed_state and (config["strict"] or (recording.may_be_repeated and not kind.state_changes)):
            recording = self._record_again(call, recording)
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

    def _libraries(self) -> str:
        """PyTorch's kernels follow its own switches, so a model with flags of its own does not call them unasked."""
        setting = config.planning.libraries
        return "never" if setting == "auto" and self._options.determinism is not None else setting

    def _record(self, kind: Kind, call: Call) -> Recording:
        recording = record(self._model, self._run, call, kind.dimensions.symbols(call), self._libraries())
        if recording.capture is not None:  # Drops specializations that hold weights the model has replaced.
            kind.specializations = [
                v for v in kind.specializations if v.owned <= recording.reachable or v.applies_to(call)
            ]
        return recording

    def _record_again(self, call: Call, first: Recording) -> Recording:
        """If the first run has only filled a cache, the plan for later calls can answer this one too."""
        effects = [tensor.detach().clone() for tensor in _effects_of(first)]
        first.undo(call)
        release_freed_memory()
        second = record(self._model, self._run, call, first.symbols, self._libraries())
        if second.capture is not None and not difference(_effects_of(second), effects, 0):
            return second
        second.undo(call)
        restore(second.snapshots)
        restore(first.snapshots)
        return first

    def _serve(self, kind: Kind, call: Call, recording: Recording) -> tuple[Specialization, Any]:
        if (capture := recording.capture) is not None and config["verify"]:
            for specialization in [each for each in kind.specializations if not each.verified]:
                if served := self._check(kind, specialization, call, recording, capture):
                    return served
        specialization, capture = self._compile(kind, call, recording)
        if not _waits():
            raise NotYet("its plan is being compiled")
        if served := self._check(kind, specialization, call, recording, capture):
            return served
        kind.specializations = kind.specializations[1:]
        reads = any(isinstance(value, float) for step in capture.graph.steps for value in step.values)
        raise NeedsDynamo(
            "Python reads a float out of a tensor" if reads else "its plan does not hold for its own call"
        )

    def _compile(self, kind: Kind, call: Call, recording: Recording) -> tuple[Specialization, Capture]:
        if (capture := recording.capture) is None:
            raise (recording.failure or Unsupported()).detached()
        specialization = Specialization(recording, capture, call)
        compile_graph = functools.partial(
            self._compiler.compile, capture.graph, capture.inputs, recording.symbols, self._settings(capture.graph)
        )
        if _waits():
            specialization.compiled = compile_graph()
            kind.specializations = [specialization, *kind.specializations][:_MOST_SPECIALIZATIONS]
        else:
            kind.pending = specialization, Background(compile_graph)
        return specialization, capture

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
        (specialization, work), kind.pending = kind.pending, None
        if work.result is not None:
            specialization.compiled = work.result
            kind.specializations = [specialization, *kind.specializations][:_MOST_SPECIALIZATIONS]
        elif work.error is not None:
            self._remember(kind, Recording(Symbols(), conditions=specialization.conditions), work.error)

    def _check(
        self, kind: Kind, specialization: Specialization, call: Call, recording: Recording, capture: Capture
    ) -> tuple[Specialization, Any] | None:
        """Undoes the recorded run, repeats it compiled and verifies that. None if the specialization does not fit."""
        recording.undo(call)
        if not specialization.applies_to(call):
            return None
        if any(launch.backward for launch in specialization.compiled.launches):
            release_freed_memory()
        settings, slack = self._settings(capture.graph), list[float]()
        tolerance = tolerance_for(capture.graph, settings)
        benchmarks = not config["strict"] and can_benchmark(recording, capture)
        for launch in specialization.compiled.launches:
            launch.gradient_tolerance = tolerance if config["verify"] else None
        while (outputs := specialization.run(call, journal := _journal_for(capture.graph))) is not None:
            results = outputs[: len(specialization.compiled.graph.outputs)]
            alike = [tensor.requires_grad for tensor in results] == capture.differentiable
            found = config["verify"] and difference(results + capture.written, capture.expected, tolerance, slack)
            if alike and not found and benchmarks:
                benchmarks = False
                journal.undo()
                del outputs, results
                self._benchmark(kind, specialization, call, capture)
                continue
            if alike and not found:
                specialization.verified = True
                return specialization, _finish(specialization, call, outputs)
            journal.undo()
            del outputs, results
            if alike and not slack and (slack := slack_for(capture, tolerance)):
                continue
            kind.specializations = [other for other in kind.specializations if other is not specialization]
            if not alike:
                raise Unsupported("the model makes a tensor of its own require gradients")
            probe = functools.partial(
                self._compiler.compile, inputs=capture.inputs, symbols=recording.symbols, settings=settings.for_probes()
            )
            raise Unsupported(f"verification failed: {found}{blame(capture.graph, capture.inputs, probe, tolerance)}")
        return None

    def _benchmark(self, kind: Kind, specialization: Specialization, call: Call, capture: Capture) -> None:
        try:
            require_no_loss(
                lambda: specialization.run(call), lambda: self._run(*call.args, **call.kwargs), call, capture
            )
        except Exception:
            kind.specializations = [other for other in kind.specializations if other is not specialization]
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
        refusal = Refusal(refused, reason, snapshots, expires, dict(config))
        kind.refusals = [refusal, *kind.refusals][:_MOST_SPECIALIZATIONS]
        return refused(reason)


def _effects_of(recording: Recording) -> list[torch.Tensor]:
    return [*Call((recording.result,), {}).tensors, *recording.journal.written()]


def _journal_for(graph: Graph) -> Journal:
    journal = Journal()
    if any(step.draws_in_library for step in graph.steps):
        journal.before_drawing()
    return journal


def _waits() -> bool:
    """A checkpoint around the model runs it twice, and both runs must save the same tensors."""
    return config["wait"] or has_saving_hooks()


def _finish(specialization: Specialization, call: Call, outputs: list[Any]) -> Any:
    if specialization.compiled.fallbacks:
        count("fallback_ops", len(specialization.compiled.fallbacks))
    return specialization.template.build(call, outputs)

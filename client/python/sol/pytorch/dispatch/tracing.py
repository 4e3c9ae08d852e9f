"""Tracing: each call goes to a compiled graph whose guards hold, or is recorded to get one."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import torch

from sol import _native
from sol._core import log
from sol._core.background import Background
from sol._core.config import config
from sol._core.guards.snapshots import restore
from sol._core.options import Options
from sol._core.request import Settings
from sol._determinism import Determinism
from sol.pytorch.base.modes import current_mode, determinism, is_capturing, obstacle
from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.base.refusals import (
    NO_RESULT,
    HandedOver,
    NeedsCopies,
    NeedsDynamo,
    NeedsTexts,
    NotYet,
    TooManyCompiles,
    Unsupported,
)
from sol.pytorch.capture.dimensions import Axis, Dimensions, Symbols
from sol.pytorch.capture.recording import Capture, Recording, record
from sol.pytorch.execute.calibration import Layers
from sol.pytorch.execute.segment_compiler import SegmentCompiler, describe
from sol.pytorch.execute.tuning_range import TuningRange
from sol.pytorch.graph.graph import Graph
from sol.pytorch.graph.tracking import has_saving_hooks, may_be_checkpointed, may_be_reentrant
from sol.pytorch.guards.arguments import Call, Leaves, named_leaves
from sol.pytorch.guards.carried import Carried, stores_in
from sol.pytorch.guards.patterns import Pattern
from sol.pytorch.verify.verification import difference

from .advice import ON_SIZES
from .causes import cause_of_miss, fixed_sizes, names_of_inputs, outline_of
from .example import Example
from .first_run import Wrong, run_verified
from .kind import IDLE_CALLS, MOST_COMPILES, Kind, RecordingBudget
from .part_search import may_run_in_parts
from .shortcut import Shortcut, shortcut_for
from .specialization import Specialization
from .timing import judge

Result = TypeVar("Result")

_MOST_KINDS = 64
_FEW_OBJECTS = 2  # The positional arguments, and the keywords.


class _Carries(Exception):
    """The model stores tensors in attributes, which are arguments from now on."""


class Tracer:
    def __init__(self, model: Any, run: Callable[..., Any], name: str, options: Options, is_timed: bool) -> None:
        """With `is_timed`, it hands the calls that SOL is slower at over to PyTorch."""
        self.kinds: dict[Hashable, Kind] = {}
        self.changing: set[Axis] = set()
        self.shortcut: Shortcut | None = None
        self.shortcuts_left = 0  # The dispatcher counts it down, and at 0 makes a full dispatch.
        self._draws = False  # Whether any plan has drawn SOL's own random numbers.
        self._shortcuts_given: tuple[Kind, Specialization, int] | None = None
        self._model = model
        self._run = run
        self._options = options
        self._is_timed = is_timed
        self._compiler = SegmentCompiler(
            name, takes_multiples=True, appends_in_place=True, layers=Layers(options.quantization, model)
        )
        self._range = TuningRange()
        self._budget = RecordingBudget()
        self._carried: Carried | None = None
        self._stored: set[tuple[int, str]] = set()  # The attributes in which a recorded run has stored a tensor.
        self._replaced: set[tuple[int, str]] = set()  # Those that had another tensor at the latest miss.
        self._reads_texts = False
        self._outline: dict[str, str] = {}  # Of the latest recorded call.
        self._latest: tuple[Example | None, list[str]] = None, []  # Its example, and the names of its inputs.
        self._last_kind: Callable[[], Kind | None] = lambda: None
        self._locks: dict[int, Any] = {}  # By process: a forked child cannot wait for its parent's threads.

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Specialization, Any]:
        """Runs the call compiled, or raises Unsupported."""
        self.shortcut, given, self._shortcuts_given = None, self._shortcuts_given, None
        if given is not None:
            self._note_reuses(given[0], given[1], given[2] - self.shortcuts_left)
        self._range.count()
        return self._serve_like_the_last(args, kwargs) or self._with_call(self._serve_call, args, kwargs)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compiles for example arguments. Verification waits for real ones."""
        stored = self._stored
        self._with_call(self._prepare, args, kwargs)
        self._stored = stored  # The first real call fills the same caches again.

    def _serve_like_the_last(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Specialization, Any] | None:
        """For the calls that follow each other in a loop, if nothing but running them is to be done."""
        if (kind := self._last_kind()) is None or kind.pattern is None or self._carried is not None:
            return None
        if self._range.is_ahead or kind.handed_over is not None or kind.copies_to is not None or self._is_due(kind):
            return None
        if kind.mode != current_mode() or kind.planning is not config.planning or obstacle():
            return None
        leaves = kind.pattern.leaves_of(args, kwargs)
        return None if leaves is None else self._reuse(kind, leaves, kind.specializations)

    def _with_call(self, action: Callable[[Call], Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        """Starts again when a recording has shown that more of the call's arguments or state matter."""
        while True:
            try:
                return action(Call(args, kwargs, self._carried, self._reads_texts))
            except NeedsTexts:
                self._reads_texts = True
            except _Carries:
                continue

    def _serve_call(self, call: Call) -> tuple[Specialization, Any]:
        if call.on_device and not config.planning.placement.offloads:
            call = call.on_host()
        kind = self._kind_of(call)
        if kind.copies_to is not None and kind.copies_to == self._gpu():
            raise NeedsCopies(kind.copies_to)
        if self._is_due(kind):
            judge(kind, call := call.on_host() if call.on_device else call, self._run, self._compiler)
        if kind.handed_over is not None and not must_stay_compiled():
            raise HandedOver(kind.handed_over)
        if kind is self._last_kind() and len(call.objects) > _FEW_OBJECTS and not call.on_device:
            kind.pattern, kind.mode, kind.planning = Pattern(call), current_mode(), config.planning
        self._last_kind = weakref.ref(kind)
        tried = kind.specializations
        if (served := self._reuse(kind, call, tried)) is None:
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                self._collect(kind)
                added = [each for each in kind.specializations if each not in tried or not each.verified]
                call = call.on_host()
                if (served := self._reuse(kind, call, added)) is None:
                    served = self._first_call(kind, call)
                    served[0].release_sources()
        if self._range.is_ahead:
            self._range.tune(served[0].compiled.launches, self._wishes(served[0].compiled.graph))
        elif not self._is_due(kind) and (shortcut := shortcut_for(served[0], call)):
            until_timed = kind.verdict.due - kind.verdict.calls
            # If timing is overdue, `strict` or another mode forbids it.
            self.shortcuts_left = int(until_timed) if 1 <= until_timed < IDLE_CALLS else IDLE_CALLS
            self.shortcut, self._shortcuts_given = shortcut, (kind, served[0], self.shortcuts_left)
        return served

    def _is_due(self, kind: Kind) -> bool:
        return self._is_timed and kind.verdict.is_due() and not config.planning.precision.measures

    def _prepare(self, call: Call) -> None:
        call = call.on_host()
        kind = self._kind_of(call)
        recordings = [self._record(kind, call)]
        recordings[0].undo(call)
        if recordings[0].changed_state:  # If it has only filled a cache, the real calls will find this plan.
            recordings.insert(0, self._record(kind, call))
            recordings[0].undo(call)
        for recording in recordings:
            restore(recording.snapshots)
        self._compile(kind, call, recordings[0])

    def _note_reuses(self, kind: Kind, specialization: Specialization, calls: int) -> None:
        self._budget.earn(calls)
        specialization.is_reused |= calls > 0
        before = kind.verdict.calls
        specialization.last_use = kind.verdict.calls = before + calls
        if before // IDLE_CALLS != kind.verdict.calls // IDLE_CALLS:
            kind.drop_idle()
            self._compiler.release()

    def _gpu(self) -> torch.device | None:
        first = next(self._model.parameters(), None) if isinstance(self._model, torch.nn.Module) else None
        return first.device if first is not None and (first.is_cuda or first.is_xpu) else None

    def _kind_of(self, call: Call) -> Kind:
        if reason := obstacle():
            raise Unsupported(reason)
        key = call.key, current_mode(), config.planning
        if (kind := self.kinds.get(key)) is None:
            kind = self.kinds.setdefault(key, Kind(Dimensions(self._options.vdims, self.changing)))
            for oldest in [*list(self.kinds)[:-_MOST_KINDS], *filter(_is_outdated, list(self.kinds))]:
                self.kinds.pop(oldest, None)
        return kind

    def _reuse(
        self, kind: Kind, call: Leaves, specializations: list[Specialization]
    ) -> tuple[Specialization, Any] | None:
        for specialization in specializations:
            if not specialization.applies_to(call) or (not specialization.verified and _checks_first_runs()):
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
                self._note_reuses(kind, specialization, 1)
                return specialization, specialization.finish(call, outputs)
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
        self._carry_replacements(kind)
        self._require_budget(kind, call)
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
            refused = kind.remember(recording, error)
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
        symbols, leaves = kind.dimensions.symbols(call), named_leaves(call)
        self._outline = outline_of(leaves)
        example, names = Example(call), names_of_inputs(call, leaves, symbols.integers)
        recording = record(self._model, self._run, call, symbols, self._libraries(), may_drop=_waits())
        self._latest = example, names
        self._carry_stores(call, recording)
        if recording.capture is not None:  # Drops specializations that hold weights the model has replaced.
            kind.specializations = [
                v for v in kind.specializations if v.owned <= recording.reachable or v.applies_to(call)
            ]
        return recording

    def _carry_stores(self, call: Call, recording: Recording) -> None:
        """A first store of another size may just fill a cache, which later calls can take for a constant."""
        if not recording.changed_state or (stores := stores_in(recording.snapshots)) is None:
            return
        is_repeated, self._stored = not stores.keys().isdisjoint(self._stored), self._stored | stores.keys()
        if (is_repeated or not stores.resizes) and not self._carries(stores):
            recording.undo(call)
            restore(recording.snapshots)
            self._carry(stores)

    def _carry_replacements(self, kind: Kind) -> None:
        """For tensors that a hook or the caller replaces before each call, so that no recording is reused."""
        latest = kind.specializations[0] if kind.specializations else None
        if latest is None or latest.is_reused or (stores := stores_in(latest.conditions)) is None:
            self._replaced = set()
            return
        is_repeated, self._replaced = stores.keys() == self._replaced, stores.keys()
        if is_repeated and not self._carries(stores):
            self._carry(stores)

    def _carries(self, stores: Carried) -> bool:
        return self._carried is not None and stores.keys() <= self._carried.keys()

    def _carry(self, stores: Carried) -> NoReturn:
        self._carried = (self._carried or Carried()).with_those_of(stores)
        self.kinds.clear()
        raise _Carries

    def _record_again(self, call: Call, first: Recording) -> Recording:
        """If the first run has only filled a cache, the plan for later calls can answer this one too."""
        effects = [tensor.detach().clone() for tensor in _effects_of(first)]
        first.undo(call)
        if first.saving.is_missed:  # The cache has a tensor with a history, for which it has to be filled again.
            restore(first.snapshots)
            return self._record_again(call, record(self._model, self._run, call, first.symbols, self._libraries()))
        release_freed_memory()
        second = record(self._model, self._run, call, first.symbols, self._libraries(), may_drop=_waits())
        try:
            self._carry_stores(call, second)
        except _Carries:
            restore(first.snapshots)
            raise
        if second.capture is not None and not difference(_effects_of(second), effects, 0):
            return second
        second.undo(call)
        restore(second.snapshots)
        restore(first.snapshots)
        return first

    def _serve(self, kind: Kind, call: Call, recording: Recording) -> tuple[Specialization, Any]:
        if (capture := recording.capture) is not None and _checks_first_runs():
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
        if not capture.graph.inputs and not capture.graph.steps:
            raise Unsupported("it computes nothing with PyTorch")
        lacking = next((step for step in capture.graph.steps if step.fallback and step.schema.sized_by_values), None)
        if recording.calls_itself and lacking and may_run_in_parts(self._model):
            raise NeedsDynamo(f"around a call of itself, it has sizes that depend on values (at {lacking.line})")
        if capture.graph.stored:  # Such as the length of a KV cache, which would otherwise take a plan to learn.
            self.changing.update((position,) for position in capture.template.changed_integers)
        specialization = Specialization(self._compiler.name, recording, capture, call)
        specialization.example, specialization.input_names = self._latest
        settings = replace(self._settings(capture.graph), may_ask=not self._has_compiled_enough(kind))
        compile_graph = functools.partial(
            self._compiler.compile, capture.graph, capture.inputs, recording.symbols, settings
        )
        if _waits():
            requests = self._compiler.requests
            specialization.compiled = compile_graph()
            self._add(kind, specialization, is_new=self._compiler.requests > requests)
        else:
            kind.pending = specialization, Background(compile_graph)
        return specialization, capture

    def _add(self, kind: Kind, specialization: Specialization, is_new: bool) -> None:
        """It `is_new` if it has needed another plan."""
        kind.compiles += is_new
        self._draws |= any(launch.keys for launch in specialization.compiled.launches)
        if is_new and kind.specializations:
            specialization.fixed = fixed_sizes(specialization, kind.specializations[0])
        for size, cause in specialization.fixed.items():
            log.warn_once(
                f"{specialization.name} compiles anew whenever {size} changes, since {cause} fixes it. {ON_SIZES}"
            )
        kind.add(specialization)

    def _has_compiled_enough(self, kind: Kind) -> bool:
        """A False in `vdims` asks for a plan for each size."""
        needs_same_draws = self._draws and may_be_reentrant()  # The checkpoint's other run is of another kind.
        is_exempt = config["strict"] or not all(self._options.vdims) or needs_same_draws
        return kind.compiles >= MOST_COMPILES and not is_exempt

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
            self._add(kind, specialization, is_new=any(not launch.plan.hit for launch in work.result.launches))
        elif work.error is not None:
            kind.remember(Recording(Symbols(), conditions=specialization.conditions), work.error)

    def _check(
        self, kind: Kind, specialization: Specialization, call: Call, recording: Recording, capture: Capture
    ) -> tuple[Specialization, Any] | None:
        try:
            outputs = run_verified(
                specialization, call, recording, capture, self._compiler, self._settings(capture.graph)
            )
        except Wrong:
            kind.drop(specialization)
            raise
        return None if outputs is None else (specialization, specialization.finish(call, outputs))

    def _require_budget(self, kind: Kind, call: Call) -> None:
        """Raises unless the call may be recorded."""
        latest = kind.specializations[0] if kind.specializations else None
        if self._has_compiled_enough(kind):
            if kind.exhausted is None:
                cause = cause_of_miss(call, latest, self._outline)
                kind.exhausted = (
                    f"it has been compiled {kind.compiles} times, and this call needs another plan: {cause}"
                )
            if any(each.applies_to(call) for each in kind.specializations):
                raise TooManyCompiles(kind.exhausted)
        if self._budget.is_spent() and not must_stay_compiled():
            if not self._budget.reason:
                cause = cause_of_miss(call, latest, self._outline)
                self._budget.reason = f"call after call differs, and tracing it takes longer than running it: {cause}"
            raise NeedsDynamo(self._budget.reason)
        self._budget.spend()


def _is_outdated(key: Any) -> bool:
    """Whether a calibration has been made since that kind's plans were."""
    precision = key[-1].precision
    return bool(precision.quantizes and precision.calibrations != config.calibrations)


def _effects_of(recording: Recording) -> list[torch.Tensor]:
    return [*Call((recording.result,), {}).tensors, *recording.journal.written()]


def _checks_first_runs() -> bool:
    """A quantized plan's is measured even if it is not verified."""
    return bool(config["verify"]) or config.planning.precision.quantizes


def _waits() -> bool:
    """A checkpoint around the model runs it twice, and both runs must save the same tensors."""
    return config["wait"] or has_saving_hooks()


def must_stay_compiled() -> bool:
    """A model may be handed over between a checkpoint's two runs, so neither heeds that."""
    return config["strict"] or may_be_checkpointed()

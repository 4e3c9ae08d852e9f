"""One run of a model under the recorder."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from sol._core import log
from sol._core.config import config
from sol._core.guards.snapshots import Snapshot, can_be_restored, first_change, restore
from sol._core.guards.watch import Abandoned
from sol._core.pytorch_releases import if_untried
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.lines import line_of
from sol.pytorch.base.modes import current_mode
from sol.pytorch.base.objects import VALUE_TYPES
from sol.pytorch.base.pages import release_pool
from sol.pytorch.base.refusals import (
    NO_RESULT,
    NeedsDynamo,
    NeedsPlainDropout,
    NeedsPlainSizes,
    NeedsTexts,
    Unsupported,
)
from sol.pytorch.base.tensors import size_carrier
from sol.pytorch.graph.graph import Graph, tensors_in
from sol.pytorch.graph.symbolic import expression_of
from sol.pytorch.guards.arguments import Call
from sol.pytorch.guards.facts import Facts
from sol.pytorch.guards.interception import intercepting
from sol.pytorch.guards.results import Hints, Template, without_symbols
from sol.pytorch.guards.watch import RecordingWatch, describe_use, settle

from .builder import GraphBuilder
from .dimensions import Symbols
from .recorder import Recorder
from .saving import Saving


@dataclass
class Capture:
    """All that is needed to repeat a recorded call with other arguments."""

    graph: Graph
    inputs: list[torch.Tensor]  # The call's tensors, carriers of its variable integers, parameters and constants.
    template: Template
    written: list[torch.Tensor]  # The inputs that it writes.
    expected: list[torch.Tensor]  # PyTorch's values of the graph's outputs, and then of `written`.
    differentiable: list[bool]  # Which outputs require gradients.
    facts: Facts
    detached: list[int] = field(default_factory=list)  # The positions of the inputs that lose their history.


@dataclass
class Recording:
    """The outcome of one recorded run: a capture, or the reason why there is none."""

    symbols: Symbols
    snapshots: list[Snapshot] = field(default_factory=list)  # Taken before the run, of all that it may change.
    conditions: list[Snapshot] = field(default_factory=list)  # Those, and all else that another call depends on.
    reachable: set[int] = field(default_factory=set)  # The ids of the model's tensors.
    capture: Capture | None = None
    failure: Unsupported | None = None
    changed_state: bool = False
    calls_itself: bool = False  # As a model does that computes its loss when it is given labels.
    may_be_repeated: bool = False  # It is a training step whose changes to Python state can all be taken back.
    result: Any = NO_RESULT  # If the model did not get to its end, its writes are undone and it must run again.
    is_usable: bool = True  # Whether the result can stand for PyTorch's own, in a backward pass too.
    saving: Saving = field(default_factory=lambda: Saving(may_drop=False))
    journal: Journal = field(default_factory=Journal)
    marks: list[tuple[bool, dict[str, Any]]] = field(default_factory=list)  # The arguments' flags and attributes.

    def undo(self, call: Call) -> None:
        self.journal.undo()
        call.restore()
        for tensor, (requires_grad, attributes) in zip(call.tensors, self.marks, strict=False):
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
            if vars(tensor) or attributes:
                tensor.__dict__ = dict(attributes)
        self.result = NO_RESULT


def record(
    model: object,
    run: Callable[..., Any],
    call: Call,
    symbols: Symbols,
    libraries: str,
    idle_dropout: bool = True,
    may_drop: bool = False,
) -> Recording:
    """Records ``run(*call.args, **call.kwargs)``, with symbolic sizes if the model can take them.

    `libraries` is as sol.config["libraries"]. With `may_drop`, the result of a large call has no backward pass.
    """
    follows_floats = True
    while True:
        builder = GraphBuilder()
        graph = builder.graph
        graph.library_setting, graph.offloads = libraries, config.planning.placement.offloads
        graph.guards.follows_floats = follows_floats
        try:
            return _record(model, run, call, Recording(symbols, saving=Saving(may_drop)), builder, idle_dropout)
        except NeedsPlainDropout:
            idle_dropout = False
        except Unsupported as reason:
            return Recording(symbols, failure=reason.detached())
        except (Exception, NeedsPlainSizes) as error:
            if not symbols.numbers:
                return Recording(symbols, failure=_failure_by(error, call))
            log.debug(f"recording with variable sizes raised {error!r}; trying with fewer")
            if graph.guards.has_floats:
                follows_floats = False
            else:
                cause = str(error) if isinstance(error, NeedsPlainSizes) else f"code that raises {error!r:.100} on them"
                symbols = Symbols(obstacle=f"{cause} at {line_of(error)}")


def _failure_by(error: BaseException, call: Call) -> Unsupported:
    """Code in C may have refused the stand-in of an opaque argument."""
    if any(type(value) in (list, tuple) for value in call.opaque):
        raise NeedsTexts from None
    if call.opaque:
        return NeedsDynamo(f"{describe_use(call, call.opaque[0])} (at {line_of(error)})")
    return Unsupported(if_untried(f"recording it raised {error!r:.200} (at {line_of(error)})"))


def _add_arguments(builder: GraphBuilder, call: Call, symbols: Symbols) -> None:
    for tensor in [*call.tensors, *(size_carrier(call.integers[position]) for position in symbols.integers)]:
        builder.add_input(tensor, parameter=type(tensor) is torch.nn.Parameter)
    builder.graph.held = {builder.graph.inputs[position] for position in call.held}
    for position, axis in symbols.numbers:
        node = builder.graph.inputs[position]
        node.variable = (*node.variable, axis) if node.obstacle is None else ()
    for position, carrier in zip(symbols.integers, builder.graph.inputs[len(call.tensors) :], strict=True):
        number, part = call.places[position]
        form = call.states[number][0]
        names, parts = form.split(call.objects[number])
        parts[part] = builder.sizes_of(carrier)[0]
        form.fill(call.objects[number], names, parts)


def _is_plain(result: Any) -> bool:
    try:
        return not Call((result,), {}).opaque
    except Unsupported:
        return False


def _marks_of(call: Call) -> list[tuple[bool, dict[str, Any]]]:
    return [(tensor.requires_grad, dict(vars(tensor))) for tensor in call.tensors]


def _hints_on(call: Call, marks: list[tuple[bool, dict[str, Any]]], users_names: Collection[str]) -> Hints:
    """The attributes that PyTorch's own code has added to the arguments, as mark_static_address does."""
    hints: Hints = []
    for position, ((flag, now), (flag_before, before)) in enumerate(zip(_marks_of(call), marks, strict=True)):
        added = {name: value for name, value in now.items() if name not in before}
        is_rest_kept = flag == flag_before and all(name in now and now[name] is before[name] for name in before)
        are_hints = all(name not in users_names and type(value) in VALUE_TYPES for name, value in added.items())
        if not (is_rest_kept and are_hints):  # Dynamo in PyTorch 2.14 gets this wrong.
            raise Unsupported("the model sets an attribute on one of its arguments")
        hints += [(position, added)] if added else []
    return hints


def _record(
    model: object, run: Callable[..., Any], call: Call, recording: Recording, builder: GraphBuilder, idle_dropout: bool
) -> Recording:
    release_pool()
    symbols, recording.marks = recording.symbols, _marks_of(call)
    recorder = Recorder(builder, recording.journal, recording.saving, idle_dropout)
    watch = RecordingWatch(recorder, model, call, bool(symbols.numbers), has_varied=symbols.retry or any(symbols.vdims))
    state = watch.state
    facts = Facts(call, state)
    builder.reachable, recorder.is_guarded, recorder.on_fact = state.tensors, state.knows, facts.read
    mode, caching = current_mode(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # It would hand out tensors that were made before.
    try:
        state.follow(model, *call.references)
        _add_arguments(builder, call, symbols)
        # With autograd out of the way, linear, reshape and attention arrive whole, and the same in every grad mode.
        without_autograd = torch._C._AutoDispatchBelowADInplaceOrView()
        with recorder.checkpoints.shield(), intercepting(recorder), without_autograd, recorder, watch.running():
            result = run(*call.args, **call.kwargs)
        result = watch.with_originals(result)
        if recorder.gave_up:  # The model has caught the Abandoned.
            raise Abandoned
        if recorder.idle and any(builder.known(tensor) in recorder.idle for tensor in tensors_in(result)):
            raise NeedsPlainDropout
    except BaseException as error:
        recording.undo(call)
        watch.undo_draws()
        restore(state.snapshots)
        if recorder.failure is None or not recorder.gave_up or not isinstance(error, (Abandoned, Exception)):
            raise
        recording.conditions, recording.failure = state.snapshots, recorder.failure.detached()
        return recording
    finally:
        torch.set_autocast_cache_enabled(caching)
        del recorder.is_guarded, recorder.on_fact  # Breaks a cycle that would keep the weights alive.

    with _without_stores(call):
        change = first_change(state.snapshots, settle) or watch.filled_cache
    recording.snapshots, recording.reachable = list(state.snapshots), set(state.tensors)
    recording.changed_state, recording.calls_itself = change is not None, watch.entries > 1
    try:
        if recorder.failure is not None:
            raise recorder.failure.detached()
        if recording.changed_state:
            trains = any(step.tracked for step in builder.graph.steps)
            recording.may_be_repeated = trains and can_be_restored(state.snapshots) and _is_plain(result)
            raise NeedsDynamo(f"the model changes Python state as it runs: {change}")
        if current_mode() != mode:
            raise Unsupported("the model changes one of PyTorch's settings as it runs")
        hints = _hints_on(call, recording.marks, watch.users_names)
        facts.close(call, watch.users_names)
        recording.capture = _capture(builder, Template(result, call, state.knows, hints), facts)
        _detach_unused(recording.capture, range(call.given[0], len(call.tensors)))
        watch.guard_metadata(builder.inputs)
    except Unsupported as reason:
        recording.failure = reason.detached()
    with contextlib.suppress(Abandoned):
        recording.conditions = watch.conditions()
    if recorder.gave_up and recorder.failure is not None:
        recording.capture, recording.failure = None, recorder.failure.detached()
    recording.result = without_symbols([result, call.objects], set())[0]
    if recorder.hid_a_write or recorder.checkpoints.spoil_the_result or recording.saving.has_dropped:
        recording.is_usable = False
    return recording


@contextlib.contextmanager
def _without_stores(call: Call) -> Iterator[None]:
    """Takes back for a while what the run has done to the carried attributes, some of which it may have added."""
    if call.carried is None:
        yield
        return
    form, names, parts = call.states[next(n for n, each in enumerate(call.objects) if each is call.carried)]
    after = form.split(call.carried)
    form.fill(call.carried, names, parts)
    try:
        yield
    finally:
        form.fill(call.carried, *after)


def _detach_unused(capture: Capture, carried: range) -> None:
    """Cuts off the carried tensors that no gradient reaches, or each call's graph would hang on that of the last."""
    graph = capture.graph
    reached = {node.root for node in graph.outputs if node.requires_grad}
    reached |= {node.root for step in graph.steps for node in step.writes if node.root.step is None}
    for step in reversed(graph.steps):
        if step.tracked and not reached.isdisjoint(node.root for node in (*step.results, *step.writes)):
            reached.update(node.root for node in step.operands if node.requires_grad)
    capture.detached = [i for i in carried if graph.inputs[i].requires_grad and graph.inputs[i] not in reached]
    for position in capture.detached:
        graph.inputs[position].requires_grad = False
        capture.inputs[position] = capture.inputs[position].detach()


def _capture(builder: GraphBuilder, template: Template, facts: Facts) -> Capture:
    graph, expected = builder.graph, template.tensors
    graph.outputs = [builder.node_of(tensor) for tensor in expected]
    graph.stored = graph.outputs[: template.held]
    graph.lasting = graph.outputs[: {"none": 0, "state": template.held, "all": None}[config.planning.keep]]
    graph.sizes = [expression_of(size, graph.guards) for size in template.sizes]
    template.tensors = []
    builder.note_holders()
    roots = {node.root for step in graph.steps for node in step.writes}
    written = graph.written_among(builder.inputs)
    # The writes are about to be undone, and outputs may be views of what they wrote.
    nodes = [*graph.outputs, *(node for node in graph.inputs if node in roots)]
    values = [
        tensor.detach().clone() if node.root in roots and node.root.step is None else tensor.detach()
        for node, tensor in zip(nodes, expected + written, strict=True)
    ]
    differentiable = [tensor.requires_grad for tensor in expected]
    return Capture(graph, builder.inputs, template, written, values, differentiable, facts)

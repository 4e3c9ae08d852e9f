"""PyTorch functions as one library's methods, which share their weights and their state."""

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from sol import _native
from sol._core import log
from sol._core.config import Placement
from sol._core.exported import EntryPoint, ExportedModule, constants_in, input_names, output_names
from sol._core.request import Settings
from sol._core.trees import Form, flatten
from sol._determinism import Determinism
from sol.pytorch.base.modes import determinism
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.base.tensors import overlapping
from sol.pytorch.capture.dimensions import Symbols
from sol.pytorch.execute.calibration import Layers
from sol.pytorch.execute.segment_compiler import SegmentCompiler
from sol.pytorch.wrappers import original_of

from .plans import Plan, Planner, deployed_tensor, in_memory_order
from .rehearsal import Function, Rehearsal
from .sizes import SizedMethod
from .slots import bindings_under, is_tensor, names_in, tensors_of
from .state import State, StateTensor

_one_at_a_time = threading.Lock()


@dataclasses.dataclass
class _Rehearsed:
    entry: EntryPoint
    title: str  # For messages.
    function: Function
    inputs: list[torch.Tensor]
    results: Form


def export(entries: Sequence[EntryPoint]) -> ExportedModule:
    copies: dict[int, Any] = {}
    entries = [entry._replace(model=_on_host(entry.model, copies)) for entry in entries]
    with _one_at_a_time, torch.no_grad(), _exporting(), contextlib.closing(State()) as state:
        rehearsal = Rehearsal(state, has_several_methods=len(entries) > 1)
        return _export([_rehearsed(entry, rehearsal) for entry in entries], state)


def _on_host(model: Any, copies: dict[int, Any]) -> Any:
    """`copies` is deepcopy's memo, with which the models go on sharing what they share."""
    model = original_of(model)
    if isinstance(model, torch.nn.Module) and not all(p.is_cpu for p in model.parameters()):
        return copy.deepcopy(model, copies).cpu()
    return model


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """Makes torch.compiler report an export on this thread, so that models skip their data-dependent shortcuts."""
    thread = threading.get_ident()
    names = vars(torch.compiler).keys() & {"is_compiling", "is_exporting"}  # The second came with PyTorch 2.7.
    before = {name: getattr(torch.compiler, name) for name in names}
    for name, own in before.items():
        setattr(torch.compiler, name, lambda own=own: threading.get_ident() == thread or own())
    try:
        yield
    finally:
        vars(torch.compiler).update(before)


@contextlib.contextmanager
def _blaming(title: str) -> Iterator[None]:
    try:
        yield
    except (Unsupported, _native.Error) as error:
        raise _native.Error(f"{title} cannot be deployed: {error}") from None


def _holds_tensors(value: Any) -> bool:
    """A dataclass that is no mapping hides its tensors from the library's inputs."""
    hides = dataclasses.is_dataclass(value) and not isinstance(value, Mapping)
    return hides and any(is_tensor(getattr(value, field.name, None)) for field in dataclasses.fields(value))


def _signature_of(model: Any) -> Any:
    return model.forward if isinstance(model, torch.nn.Module) else model


def _rehearsed(entry: EntryPoint, rehearsal: Rehearsal) -> _Rehearsed:
    model = entry.model
    title = log.printable(entry.name) or getattr(model, "__name__", type(model).__name__)
    with _blaming(title):
        for part in model.modules() if isinstance(model, torch.nn.Module) else ():
            if part.training and (getattr(part, "track_running_stats", False) or "Dropout" in type(part).__name__):
                raise Unsupported(f"its {type(part).__name__} is in training mode; call model.eval() first")
        for holder in flatten(entry.examples, _holds_tensors)[0]:
            kind = type(holder).__name__
            raise Unsupported(f"an argument is a {kind}; give its tensors alone, or in a tuple or a dict")
        given, form = flatten(entry.examples, is_tensor)
        function = Function(model, form, {"": model, **constants_in(_signature_of(model), form)})
        return _Rehearsed(entry, title, function, *rehearsal.rehearse(function, given))


def _names_of(methods: list[_Rehearsed]) -> dict[int, str]:
    """By id, the names of the tensors that the methods can reach. A module's are those of its state_dict."""
    names: dict[int, str] = {}
    for method in reversed(methods):
        names |= names_in(bindings_under(method.function.roots))
        if isinstance(model := method.function.model, torch.nn.Module):
            names |= {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    return names


def _state_holders(function: Function, state: State) -> list[object]:
    """The arguments that hold some of the state, such as a KV cache."""

    def holds_state(argument: object) -> bool:
        values = [value for _, value in bindings_under({"": argument}).values()]
        return any(map(state.holds, tensors_of(values)))

    return [argument for name, argument in function.roots.items() if name and state and holds_state(argument)]


def _sized(method: _Rehearsed, planner: Planner, tensors: dict[int, StateTensor], names: dict[int, str]) -> SizedMethod:
    """Finds the tensors of the state that the method uses, and adds them to `tensors`, by id."""
    reached = planner.record(method.inputs, [], Symbols())[0].inputs if planner.state else []
    used = [
        tensors.setdefault(id(tensor), StateTensor(names.get(id(tensor), f"state_{len(tensors)}"), tensor))
        for tensor in filter(planner.state.holds, reached)
    ]
    state = list(tensors.values())
    if shared := sorted(overlapping([each.tensor for each in state])):
        listed = " and ".join(f'"{state[position].name}"' for position in shared[:2])
        raise Unsupported(f"elements of its state share memory, in {listed}")
    return SizedMethod(method.title, planner, method.inputs, method.entry.options.vdims, used)


def _export(methods: list[_Rehearsed], state: State) -> ExportedModule:
    chosen = methods[0].entry.options.determinism
    flags = determinism() & ~Determinism.Conv_TF32 if chosen is None else chosen
    # These plans only check that each method is one plan, and is right. The library's plans reuse their requests.
    settings = dataclasses.replace(
        Settings.current(torch.get_num_threads(), flags),
        placement=Placement(),
        freeze=True,
        strict=True,
        autotuning=False,
        quiet=True,
    )
    names, tensors = _names_of(methods), dict[int, StateTensor]()
    sized: list[SizedMethod] = []
    axes: dict[StateTensor, set[int]] = {}
    for method in methods:
        with _blaming(method.title):
            watched = [method.function.model, *_state_holders(method.function, state)]
            compiler = SegmentCompiler(
                method.title, layers=Layers(method.entry.options.quantization, method.function.model)
            )
            planner = Planner(method.function, watched, state, compiler, settings)
            sized.append(_sized(method, planner, tensors, names))
            sized[-1].find_batch_axes()
        for tensor, axis in sized[-1].batch_axes:
            axes.setdefault(tensor, set()).add(axis)
    for tensor, found in axes.items():
        tensor.batch_axis = min(found) if len(found) == 1 else -1

    deployed, memory, networks = [], [], []
    for method, sizes in zip(methods, sized, strict=True):
        with _blaming(method.title):
            plans = sizes.plans()
            made, weights = _method_of(method, sizes, plans, list(tensors.values()), names)
        deployed.append(made)
        memory.append(weights)
        networks.append(plans[0].launch.plan.network)
    initial = [(each, in_memory_order(each.tensor)) for each in tensors.values()]
    rows = [
        _native.StateTensor(deployed_tensor(each.name, value, not each.starts_as_zeros), each.batch_axis)
        for each, value in initial
    ]
    return ExportedModule(_native.DeployedModule(deployed, rows), networks[0], int(flags), (memory, initial))


def _method_of(
    method: _Rehearsed, sized: SizedMethod, plans: list[Plan], state: list[StateTensor], names: dict[int, str]
) -> tuple[_native.DeployedMethod, object]:
    """Also returns what keeps the weights' memory alive."""
    segment = plans[0].launch.segment
    if any(step.values for plan in plans for step in plan.capture.graph.steps):
        log.warn(f"{method.title} reads a value out of a tensor, so its library refuses inputs for which that differs")
    if set(segment.updates) - segment.visible_updates:
        log.warn(f"{method.title} has a layer in training mode, so its library updates the running statistics")
    inputs = input_names(_signature_of(method.function.model), method.function.form)
    outputs = output_names(method.results, omitted=sized.planner.watched[1:], may_be_empty=bool(segment.updates))
    numbers = list(map(state.index, sized.state))
    models, memory = zip(*(plan.frozen(inputs, outputs, numbers, names) for plan in plans), strict=True)
    batch_input = sized.batch_input(plans[0])
    return _native.DeployedMethod(method.entry.name, models[0].inputs, list(models), batch_input), memory

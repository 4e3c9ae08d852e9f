"""A PyTorch model as one frozen plan, for sol.deploy."""

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from sol import _native
from sol._core import log
from sol._core.config import Placement, config
from sol._core.exported import Exported, input_names, output_names
from sol._core.guards.snapshots import restore
from sol._core.options import Options
from sol._core.request import Settings
from sol._core.trees import Form, flatten, rebuild
from sol._determinism import Determinism
from sol.pytorch.base.modes import determinism
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.base.tensors import DTYPES, dense_order
from sol.pytorch.capture.dimensions import Dimensions, Symbols
from sol.pytorch.capture.recording import Capture, record
from sol.pytorch.execute.compiled_graph import CompiledGraph
from sol.pytorch.execute.launch import Launch
from sol.pytorch.execute.segment_compiler import SegmentCompiler
from sol.pytorch.graph.partition import Partition
from sol.pytorch.guards.arguments import Call
from sol.pytorch.verify.verification import difference, slack_for, tolerance_for

from .wrappers import dispatcher_in

_one_at_a_time = threading.Lock()


def export(model: Any, examples: Any, options: Options) -> Exported:
    if (optimized := dispatcher_in(model)) is not None:
        model = optimized.model
    name = getattr(model, "__name__", type(model).__name__)
    if isinstance(model, torch.nn.Module) and not all(p.is_cpu for p in model.parameters()):
        model = copy.deepcopy(model).cpu()
    try:
        with _one_at_a_time, torch.no_grad(), _exporting():
            return _export(model, name, examples, options)
    except (Unsupported, _native.Error) as error:
        raise _native.Error(f"{name} cannot be deployed: {error}") from None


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


def _symbols_of(call: Call, vdims: tuple[bool, ...], anywhere: bool) -> Symbols:
    """The variable dimensions. Inputs that are equally long along an axis stay so, as tokens and their mask do.

    With `anywhere`, any dimension may turn out to be the batch, as the second of a recurrent layer's state does.
    """
    symbols = Dimensions((True, True) if anywhere else vdims).symbols(call)
    symbols.vdims = vdims or ((True,) if anywhere else ())
    firsts: dict[tuple[int, int], int] = {}
    for (position, axis), number in symbols.numbers.items():
        symbols.numbers[position, axis] = firsts.setdefault((axis, call.tensors[position].shape[axis]), number)
    symbols.tentative = [number for number in symbols.tentative if number in firsts.values()]
    return symbols


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _holds_tensors(value: Any) -> bool:
    """A dataclass that is no mapping hides its tensors from the library's inputs."""
    hides = dataclasses.is_dataclass(value) and not isinstance(value, Mapping)
    return hides and any(_is_tensor(getattr(value, field.name, None)) for field in dataclasses.fields(value))


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _flattened(model: Callable[..., Any], form: Form) -> Callable[..., list[torch.Tensor]]:
    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = rebuild(form, tensors)
        return [_dense(result) for result in flatten(model(*args, **kwargs), _is_tensor)[0]]

    return run


def _rehearse(model: Any, form: Form, given: list[torch.Tensor]) -> tuple[list[torch.Tensor], Form]:
    """Runs the model once, which fills its caches. Returns inputs that it accepts, and its result's form."""

    def attempt(tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], Form]:
        args, kwargs = rebuild(form, map(_dense, tensors))
        return tensors, flatten(model(*args, **kwargs), _is_tensor)[1]

    # Examples from torch.empty may hold any floats, and out-of-range indices.
    inputs = [_dense(t.detach().cpu()) for t in given]
    inputs = [t if not t.is_floating_point() or bool((t.abs() < 1e6).all()) else t.zero_() for t in inputs]
    try:
        return attempt(inputs)
    except IndexError:
        return attempt([torch.zeros_like(t) for t in inputs])


def _export(model: Any, name: str, examples: Any, options: Options) -> Exported:
    is_module = isinstance(model, torch.nn.Module)
    for part in model.modules() if is_module else ():
        if part.training and (getattr(part, "track_running_stats", False) or "Dropout" in type(part).__name__):
            raise Unsupported(f"its {type(part).__name__} is in training mode; call model.eval() first")
    for holder in flatten(examples, _holds_tensors)[0]:
        raise Unsupported(f"an argument is a {type(holder).__name__}; give its tensors alone, or in a tuple or a dict")
    given, form = flatten(examples, _is_tensor)
    inputs, results = _rehearse(model, form, given)
    outputs = output_names(results)
    call = Call(tuple(inputs), {})
    flags = determinism() & ~Determinism.Conv_TF32 if options.determinism is None else options.determinism
    # This plan only checks that the model is one plan, and is right. The library's plans reuse its request.
    settings = dataclasses.replace(
        Settings.current(torch.get_num_threads(), flags),
        placement=Placement(),
        freeze=True,
        strict=True,
        autotuning=False,
        quiet=True,
    )

    def plan(anywhere: bool) -> tuple[Capture, CompiledGraph]:
        recording = record(model, _flattened(model, form), call, _symbols_of(call, options.vdims, anywhere))
        recording.undo(call)
        restore(recording.snapshots)
        if (capture := recording.capture) is None:
            raise recording.failure or Unsupported()
        compiled = SegmentCompiler(name).compile(capture.graph, capture.inputs, recording.symbols, settings)
        _require_one_plan(compiled)
        return capture, compiled

    capture, compiled = plan(False)
    if options.vdims[:1] != (False,) and _fixed_batch(compiled, inputs):
        with contextlib.suppress(Unsupported, _native.Error):
            wider = plan(True)
            capture, compiled = (capture, compiled) if _fixed_batch(wider[1], inputs) else wider
        if batch := _fixed_batch(compiled, inputs):
            log.warn(
                f"{name}'s library takes only batches of {batch}, because its code depends on that size. "
                "Try an example with another batch, or say vdims=[False]"
            )
    launch = compiled.launches[0]
    if config["verify"]:
        _verify(compiled, capture, settings)
    if any(step.values for step in capture.graph.steps):
        log.warn(f"{name} reads a value out of a tensor, so its library refuses inputs for which that differs")
    names = input_names(model.forward if is_module else model, form)
    network, memory = _network_of(model, launch, capture, list(zip(names, inputs, strict=True)), outputs)
    return Exported(network, launch.plan.network, int(flags), memory)


def _fixed_batch(compiled: CompiledGraph, inputs: list[torch.Tensor]) -> int:
    """The batch size that the plan is fixed to. 0 if the batch is variable, or if there is none."""
    launch = compiled.launches[0]
    for node, tensor in zip(compiled.graph.inputs, inputs, strict=False):
        if tensor.dim() > 0 and node in launch.segment.inputs:
            return len(tensor) if launch.plan.executable.variables(launch.segment.inputs.index(node))[0] < 0 else 0
    return 0


def _require_one_plan(compiled: CompiledGraph) -> None:
    graph = compiled.graph
    if compiled.fallbacks or any(launch.keys for launch in compiled.launches):
        raise Unsupported("it draws random numbers, or needs PyTorch for an operator")
    launch = compiled.launches[0] if len(compiled.launches) == 1 else None
    if launch is None or set(launch.segment.outputs) != set(graph.outputs) or compiled.guarded:
        raise Unsupported("it is not one plan")
    if launch.segment.updates:
        raise Unsupported("it writes to an input or to its own state")
    if graph.reads_layout and launch.plan.executable.variables(0)[:1] != [-1]:
        raise Unsupported("it reads strides, which hold for one size only; pin its sizes with vdims=[False]")


def _verify(compiled: CompiledGraph, capture: Capture, settings: Settings) -> None:
    """Verifies on the examples, and on random inputs too, since a wrong plan may well be right on zeros."""
    if (results := compiled.run(capture.inputs)) is None:
        raise Unsupported("its plan does not hold for its own examples")
    _compare(results, capture, settings)
    graph, generator = capture.graph, torch.Generator().manual_seed(0)
    for integers in (True, False):
        inputs = [
            tensor if node in graph.parameters else _lively(tensor, integers, generator)
            for node, tensor in zip(graph.inputs, capture.inputs, strict=True)
        ]
        expected = CompiledGraph(graph, Partition(graph, set(), compiles=False), {}, inputs).run(inputs)
        if expected is not None and (results := compiled.run(inputs)) is not None:
            _compare(results, dataclasses.replace(capture, inputs=inputs, expected=expected), settings)
            return


def _lively(tensor: torch.Tensor, integers: bool, generator: torch.Generator) -> torch.Tensor:
    """Random values like `tensor`. Integers become 0 or 1, which suits both masks and indices."""
    draws = torch.randn(tensor.shape, generator=generator, device="cpu")
    if tensor.is_floating_point():
        return torch.empty_like(tensor).copy_(draws)
    return torch.empty_like(tensor).copy_(draws > -0.5) if integers and not tensor.any() else tensor


def _compare(results: list[torch.Tensor], capture: Capture, settings: Settings) -> None:
    tolerance = tolerance_for(capture.graph, settings)
    if difference(results, capture.expected, tolerance) and (
        found := difference(results, capture.expected, tolerance, slack_for(capture, tolerance))
    ):
        raise Unsupported(f"verification failed: {found}")


def _tensor(name: str, tensor: torch.Tensor) -> _native.DeployedTensor:
    dtype = DTYPES.get(tensor.dtype, str(tensor.dtype))
    return _native.DeployedTensor(name, dtype, list(tensor.shape), tensor.data_ptr())


def _network_of(
    model: Any, launch: Launch, capture: Capture, inputs: list[tuple[str, torch.Tensor]], outputs: list[str]
) -> tuple[_native.FrozenModel, object]:
    graph, segment = capture.graph, launch.segment
    named = [*model.named_parameters(), *model.named_buffers()] if isinstance(model, torch.nn.Module) else []
    names = {id(tensor): name for name, tensor in named}
    places = {node: place for place, node in enumerate(graph.inputs)}
    sources: list[int] = []
    weights: list[tuple[str, torch.Tensor]] = []
    operands = [(places[node], capture.inputs[places[node]]) for node in segment.inputs]
    for place, tensor in operands + [(-1, scalar) for scalar in launch.scalars]:
        sources.append(place if 0 <= place < len(inputs) else len(inputs) + len(weights))
        if sources[-1] >= len(inputs):  # The plan reads a weight in its memory order.
            order = dense_order(tuple(tensor.shape), tensor.stride())
            in_order = tensor if order is None else tensor.permute(order)
            weights.append((names.get(id(tensor), ""), in_order.contiguous()))
    buffers = [len(sources) + segment.outputs.index(node) for node in graph.outputs]
    network = _native.FrozenModel(
        launch.plan.network.model,
        [_tensor(*each) for each in inputs],
        [_tensor(*each) for each in weights],
        sources,
        list(zip(outputs, buffers, strict=True)),
    )
    return network, weights

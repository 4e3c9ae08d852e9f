"""Records one method and compiles it to a single plan, which is checked against PyTorch."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from sol import _native
from sol._core.config import config
from sol._core.guards.snapshots import restore
from sol._core.request import Settings
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.base.tensors import DTYPES, dense_order
from sol.pytorch.capture.dimensions import Symbols
from sol.pytorch.capture.recording import Capture, record
from sol.pytorch.execute.compiled_graph import CompiledGraph
from sol.pytorch.execute.launch import Launch
from sol.pytorch.execute.segment_compiler import SegmentCompiler
from sol.pytorch.graph.graph import Node
from sol.pytorch.graph.partition import Partition
from sol.pytorch.guards.arguments import Call
from sol.pytorch.verify.audit import Audit
from sol.pytorch.verify.verification import difference, slack_for, tolerance_for

from .rehearsal import Function
from .state import State


@dataclass
class Plan:
    """A method's plan. Its arguments are the method's inputs, and then the tensors of the state that it uses."""

    capture: Capture
    compiled: CompiledGraph
    input_count: int
    argument_count: int
    compiler: SegmentCompiler
    symbols: Symbols

    @property
    def launch(self) -> Launch:
        return self.compiled.launches[0]

    def sizes_of(self, argument: int) -> list[int]:
        """For each dimension: -1 if it is fixed, or else a number that it shares with those that must be equal."""
        return list(self.launch.plan.executable.variables(self._buffer_of(argument)))

    def output_buffers(self) -> list[int]:
        return [self._first_output + self.launch.segment.outputs.index(node) for node in self.capture.graph.outputs]

    def fixed_batch(self) -> int:
        """The batch size that it is fixed to. 0 if the batch is variable, or if there is none."""
        for argument, tensor in enumerate(self.capture.inputs[: self.input_count]):
            if tensor.dim() > 0:
                return len(tensor) if self.sizes_of(argument)[0] < 0 else 0
        return 0

    def accepts(self, arguments: Sequence[torch.Tensor]) -> bool:
        inputs = [*arguments, *self.capture.inputs[self.argument_count :]]
        return _outcome(self.compiled, self.capture, inputs) is not None

    def frozen(
        self, input_names: list[str], output_names: list[str], state: list[int], names: Mapping[int, str]
    ) -> tuple[_native.FrozenModel, object]:
        """`state` numbers the state's tensors within the library. Also returns what keeps the weights' memory alive."""
        graph, segment, tensors = self.capture.graph, self.launch.segment, self.capture.inputs
        places = {node: place for place, node in enumerate(graph.inputs)}
        others = [tensors[places[node]] for node in segment.inputs if places[node] >= self.argument_count]
        weights = [(names.get(id(tensor), ""), in_memory_order(tensor)) for tensor in others + self.launch.scalars]
        weight_sources = iter(range(self.input_count, self.input_count + len(weights)))
        sources = []
        for place in map(places.__getitem__, segment.inputs):
            if place >= self.argument_count:
                sources.append(next(weight_sources))
            else:
                sources.append(place if place < self.input_count else place + len(weights))
        first_update = self._first_output + len(segment.outputs)
        updates = {places[node]: buffer for buffer, node in enumerate(segment.updates, first_update)}
        model = _native.FrozenModel(
            self.launch.plan.network.model,
            [deployed_tensor(*each) for each in zip(input_names, tensors, strict=False)],
            [deployed_tensor(*each) for each in weights],
            [*sources, *weight_sources],
            list(zip(output_names, self.output_buffers(), strict=True)),
            [
                _native.StateUse(_as_recorded(graph.inputs[place]), number, updates.get(place, -1))
                for place, number in enumerate(state, self.input_count)
            ],
        )
        return model, weights

    def verify(self, settings: Settings) -> None:
        """Verifies on the examples, and on random inputs and state too, since a wrong plan may be right on zeros."""
        capture, graph = self.capture, self.capture.graph
        compiled = self._audited(settings) if settings.precision.quantizes else self.compiled
        if not config["verify"]:
            return
        if (results := _outcome(compiled, capture, capture.inputs)) is None:
            raise Unsupported("its plan does not hold for its own examples")
        _compare(results, capture, settings)
        generator = torch.Generator().manual_seed(0)
        for integers in (True, False):
            inputs = [_lively(tensor, integers, generator) for tensor in capture.inputs[: self.argument_count]]
            inputs += capture.inputs[self.argument_count :]
            in_pytorch = CompiledGraph(graph, Partition(graph, set(), compiles=False), {}, inputs)
            expected = _outcome(in_pytorch, capture, inputs)
            if expected is not None and (results := _outcome(compiled, capture, inputs)) is not None:
                written = [inputs[place] for place in _written_places(capture)]
                _compare(
                    results, dataclasses.replace(capture, inputs=inputs, written=written, expected=expected), settings
                )
                return

    def _audited(self, settings: Settings) -> CompiledGraph:
        """Checks the quantized plan on the examples, and returns one that computes in floats."""
        audit, journal = Audit(self.compiler, self.capture, self.symbols, settings, self.capture.inputs), Journal()
        if (outputs := audit.run_in_floats(journal)) is not None:
            audit.keep_floats(outputs, journal)
            audit.run_plainly(Journal())
            outputs = self.compiled.run(self.capture.inputs, journal := Journal())
        fault = audit.judge(outputs, tolerance_for(self.capture.graph, settings)) if outputs is not None else None
        journal.undo()
        if fault:
            raise Unsupported(f"verification failed: {fault}")
        return audit.measuring

    @property
    def _first_output(self) -> int:
        return len(self.launch.segment.inputs) + len(self.launch.scalars)

    def _buffer_of(self, argument: int) -> int:
        return self.launch.segment.inputs.index(self.capture.graph.inputs[argument])


@dataclass
class Planner:
    """Makes one method's plans."""

    function: Function
    watched: list[object]  # The model, and the arguments that hold its state.
    state: State
    compiler: SegmentCompiler
    settings: Settings

    def record(self, inputs: list[torch.Tensor], used: list[torch.Tensor], symbols: Symbols) -> tuple[Capture, Symbols]:
        """`used` are tensors of the state. They are recorded as arguments, so that their sizes can be variable."""
        function, state, count = self.function, self.state, len(inputs)

        def run(*arguments: torch.Tensor) -> list[torch.Tensor]:
            results = function.call(list(arguments[:count]))[0]
            state.write_back()
            return results

        call = Call((*inputs, *used), {})
        recording = record(tuple(self.watched), run, call, symbols, libraries="never")
        recording.undo(call)
        restore(recording.snapshots)
        if recording.capture is None:
            raise recording.failure or Unsupported()
        return recording.capture, recording.symbols

    def plan(self, inputs: list[torch.Tensor], used: list[torch.Tensor], symbols: Symbols) -> Plan:
        capture, symbols = self.record(inputs, used, symbols)
        compiled = self.compiler.compile(capture.graph, capture.inputs, symbols, self.settings)
        plan = Plan(capture, compiled, len(inputs), len(inputs) + len(used), self.compiler, symbols)
        _require_one_plan(plan)
        if any(map(self.state.holds, capture.inputs[plan.argument_count :])):
            raise Unsupported("it reads its state through another tensor that shares the memory")
        return plan


def deployed_tensor(name: str, tensor: torch.Tensor, with_data: bool = True) -> _native.DeployedTensor:
    dtype = DTYPES.get(tensor.dtype, str(tensor.dtype))
    return _native.DeployedTensor(name, dtype, list(tensor.shape), tensor.data_ptr() if with_data else 0)


def _as_recorded(node: Node) -> _native.DeployedTensor:
    return _native.DeployedTensor("", DTYPES[node.dtype], list(node.shape), 0)


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a plan reads it: in the order of its strides, or row-major if it has gaps."""
    order = dense_order(tuple(tensor.shape), tensor.stride())
    return (tensor if order is None else tensor.permute(order)).contiguous()


def _require_one_plan(plan: Plan) -> None:
    compiled, graph = plan.compiled, plan.compiled.graph
    if compiled.fallbacks or any(launch.keys for launch in compiled.launches):
        raise Unsupported("it draws random numbers, or needs PyTorch for an operator")
    if any(step.measures for step in graph.steps):
        raise Unsupported("its sizes depend on values: a mask's, or the lengths of packed sequences")
    if len(compiled.launches) != 1 or set(plan.launch.segment.outputs) != set(graph.outputs) or compiled.guarded:
        raise Unsupported("it is not one plan")
    for node in [node for node in graph.inputs[: plan.argument_count] if node.obstacle is not None]:
        raise Unsupported(str(node.obstacle))
    state = range(plan.input_count, plan.argument_count)
    for place in map(graph.inputs.index, plan.launch.segment.updates):
        if place < plan.input_count:
            raise Unsupported("it writes to an input")
        if place not in state:
            raise Unsupported("it writes to one of its tensors in some calls only")
    has_fixed_batch = plan.input_count == 0 or plan.sizes_of(0)[:1] == [-1]
    if graph.reads_layout and (not has_fixed_batch or any(size >= 0 for i in state for size in plan.sizes_of(i))):
        raise Unsupported("it reads strides, which hold for one size only; pin its sizes with vdims=[False]")


def _written_places(capture: Capture) -> list[int]:
    written = set(map(id, capture.written))
    return [place for place, tensor in enumerate(capture.inputs) if id(tensor) in written]


def _outcome(compiled: CompiledGraph, capture: Capture, inputs: list[torch.Tensor]) -> list[torch.Tensor] | None:
    """The outputs and then the new state, as in the capture's `expected`. It leaves `inputs` as they are."""
    written, journal = _written_places(capture), Journal()
    results = compiled.run(inputs, journal)
    outcome = None if results is None else results + [inputs[place].clone() for place in written]
    journal.undo()
    return outcome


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

"""Caches a function's compiled graphs by their structure, which does not include sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sol import _native
from sol._core.config import config
from sol._core.options import Options
from sol._core.precision import Precision
from sol._core.program.arrays import Array, DType
from sol._core.program.builder import STEADY, Builder
from sol._core.program.refusals import NotYet, Unsupported
from sol._core.program.runner import Backward, Mode, Runner
from sol._core.program.verification import tolerance_for, verify
from sol._core.reports import NetworkReport

from .frozen import FrozenWeights

_MOST_GRAPHS = 256
_PRODUCTS = ("matmul", "einsum")
_VIEWS = ("transpose", "reshape")


class Input(NamedTuple):
    role: str  # "batch", "argument" or "parameter".
    dtype: DType
    rank: int


class Step(NamedTuple):
    op: str
    operands: tuple[int, ...]
    attributes: tuple[tuple[str, Any], ...]


class Constant(NamedTuple):
    dtype: DType
    value: float


class Graph(NamedTuple):
    values: tuple[Input | Step | Constant, ...]  # An operand or an output is a position among these.
    outputs: tuple[int, ...]


@dataclass
class _Entry:
    runner: Runner | str  # Or why there is none.
    verified: set[Precision] = field(default_factory=set)
    frozen: FrozenWeights = field(default_factory=FrozenWeights)


def _weights_in(graph: Graph, inputs: list[Array]) -> dict[int, Array]:
    """By their positions among the inputs, the function's own float32 matrices that it multiplies by."""
    factors: set[int] = set()
    for place, value in reversed(list(enumerate(graph.values))):
        if isinstance(value, Step) and (value.op in _PRODUCTS or (value.op in _VIEWS and place in factors)):
            factors.update(value.operands)
    places = [(place, value) for place, value in enumerate(graph.values) if isinstance(value, Input)]
    return {
        position: inputs[position]
        for position, (place, value) in enumerate(places)
        if place in factors and value.role == "parameter" and value.rank == 2 and value.dtype.name == "float32"
    }


class Plans:
    def __init__(self, name: str, options: Options) -> None:
        self._name = name
        self._options = options
        self._entries: dict[Graph, _Entry] = {}

    def run(
        self, graph: Graph, inputs: list[Array], wanted: Sequence[bool], replay: Callable[[], list[Array]] | None
    ) -> tuple[list[Array], Backward | None]:
        """`replay` gives NumPy's own results."""
        if (entry := self._entries.get(graph)) is None:
            entry = self._entries[graph] = _Entry(self._runner_of(graph, replay is not None and not any(wanted)))
            if len(self._entries) > _MOST_GRAPHS:
                self._entries.pop(next(iter(self._entries)), None)
        if isinstance(entry.runner, str):
            raise Unsupported(entry.runner)
        runner, precision, dtypes = entry.runner, config.planning.precision, {x.dtype.name for x in inputs}
        if precision.quantizes and not any(wanted) and (weights := _weights_in(graph, inputs)):
            runner = entry.frozen.runner_for(weights, lambda held: self._runner_of(graph, replay is not None, held))
            inputs = [x for position, x in enumerate(inputs) if position not in weights]
        try:
            results, backward = runner.run(inputs, wanted)
            if replay is not None and config["verify"] and precision not in entry.verified:
                dtypes |= {x.dtype.name for x in results}
                floats = results if any(wanted) else runner.in_floats(results, inputs)
                verify(floats, replay(), tolerance_for(dtypes, self._options, Mode()), "NumPy")
                entry.verified.add(precision)
        except _native.Error as error:
            if replay is not None and not error.transient and not isinstance(error, NotYet):
                replay()  # If the fault is the caller's, NumPy raises its own error.
                entry.runner = str(error)
            raise
        return results, backward

    def reports(self) -> list[NetworkReport]:
        runners = [each for entry in self._entries.values() for each in (entry.runner, *entry.frozen.runners())]
        return [report for runner in runners if not isinstance(runner, str) for report in runner.reports()]

    def _runner_of(self, graph: Graph, can_wait: bool, frozen: Mapping[int, Array] | None = None) -> Runner:
        builder = Builder("numpy", self._name)
        for value in graph.values:  # Each takes the next id.
            if isinstance(value, Input):
                shape = ["batch" if value.role == "batch" and axis == 0 else STEADY for axis in range(value.rank)]
                builder.input("" if frozen else value.role, value.dtype, shape, value.role == "parameter")
            elif isinstance(value, Constant):
                builder.constant(value.dtype.type(value.value))
            else:
                builder.add(value.op, value.operands, dict(value.attributes), name=value.op)
        return Runner(builder.program(graph.outputs, frozen), self._name, self._options, can_wait=can_wait)

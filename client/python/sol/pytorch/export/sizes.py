"""Decides which sizes of a method's inputs and state are variable, and which sizes need a plan of their own."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from sol import _native
from sol._core import log
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.capture.dimensions import Dimensions, Symbols
from sol.pytorch.guards.arguments import Call

from .plans import Plan, Planner
from .rehearsal import dense
from .state import StateTensor, resized

_MOST_COMBINED = 3  # Each combination of this many variable sizes is tried at 1.


@dataclass
class SizedMethod:
    name: str  # For messages.
    planner: Planner
    inputs: list[torch.Tensor]
    vdims: tuple[bool, ...]
    state: list[StateTensor]  # The tensors that it uses.
    batch_axes: list[tuple[StateTensor, int]] = field(default_factory=list)

    def find_batch_axes(self) -> None:
        """Sets `batch_axes` to the state's dimensions that the method's operators require to be as long as its batch.

        A batch of 1 shows nothing, because any dimension of that length may just be broadcast.
        """
        first = self._first_with_batch()
        if first is None or len(self.inputs[first]) < 2 or self.vdims[:1] == (False,):
            return
        batch, state = len(self.inputs[first]), list(enumerate(self.state, len(self.inputs)))
        candidates = [(place, axis) for place, each in state for axis in each.axes_like(batch)]
        if not candidates:
            return

        def add_state(symbols: Symbols) -> None:
            """Each gets a symbol of its own, which the plugin joins to the batch's if an operator requires that."""
            for dimension in candidates:
                symbols.tentative.append(_new_symbol(symbols))
                symbols.numbers[dimension] = symbols.tentative[-1]

        plan = self._plan((True,), add_state)
        if (size := plan.sizes_of(first)[0]) >= 0:
            found = [(place, axis) for place, axis in candidates if plan.sizes_of(place)[axis] == size]
            self.batch_axes = [(self.state[place - len(self.inputs)], axis) for place, axis in found]

    def plans(self) -> list[Plan]:
        """The plan for the example, and then any for the sizes of 1 that it refuses."""

        def add_state(symbols: Symbols) -> None:
            first = self._first_with_batch()
            batch = symbols.numbers[first, 0] if self.batch_axes and first is not None else _new_symbol(symbols)
            state = enumerate(self.state, len(self.inputs))
            symbols.numbers |= {(place, each.batch_axis): batch for place, each in state if each.batch_axis >= 0}

        general = self._plan(self.vdims, add_state)
        if self.vdims[:1] != (False,) and (batch := general.fixed_batch()):
            cause = "its code or its state" if self.state else "its code"
            log.warn(
                f"{self.name}'s library takes only batches of {batch}, because {cause} depends on that size. "
                "Try an example with another batch, or say vdims=[False]"
            )
        general.verify(self.planner.settings)
        plans = [general]
        sizes = [general.sizes_of(place) for place in range(general.argument_count)]
        variables = list(dict.fromkeys(size for each in sizes for size in each if size >= 0))[:_MOST_COMBINED]
        for count in range(1, len(variables) + 1):
            for ones in itertools.combinations(variables, count):
                try:
                    plans += self._plan_for_ones(plans, sizes, ones)
                except (Unsupported, _native.Error) as error:
                    log.debug(f"{self.name} gets no plan for a size of 1: {error}")
        return plans

    def batch_input(self, plan: Plan) -> int:
        """The input whose first dimension is the state's batch size, or -1."""
        state = enumerate(self.state, len(self.inputs))
        sizes = {plan.sizes_of(place)[each.batch_axis] for place, each in state if each.batch_axis >= 0} - {-1}
        return next((place for place in range(len(self.inputs)) if sizes & {*plan.sizes_of(place)[:1]}), -1)

    def _first_with_batch(self) -> int | None:
        return next((place for place, tensor in enumerate(self.inputs) if tensor.dim() > 0), None)

    def _plan(self, vdims: tuple[bool, ...], add_state: Callable[[Symbols], None]) -> Plan:
        def attempt(anywhere: bool) -> Plan:
            symbols = _symbols_of(self.inputs, vdims, anywhere)
            add_state(symbols)
            return self.planner.plan(self.inputs, [each.tensor for each in self.state], symbols)

        plan = attempt(False)
        if vdims[:1] != (False,) and plan.fixed_batch():
            with contextlib.suppress(Unsupported, _native.Error):
                wider = attempt(True)
                return plan if wider.fixed_batch() else wider
        return plan

    def _plan_for_ones(self, plans: list[Plan], sizes: list[list[int]], ones: Sequence[int]) -> list[Plan]:
        """Code often has a path of its own for a batch or a length of 1, which the example's plan does not cover."""
        count, used = len(self.inputs), [each.tensor for each in self.state]
        shapes = [
            [1 if size in ones else length for size, length in zip(each, tensor.shape, strict=True)]
            for each, tensor in zip(sizes, self.inputs + used, strict=True)
        ]
        inputs = [dense(x[tuple(map(slice, shape))]) for x, shape in zip(self.inputs, shapes, strict=False)]
        numbers = {
            (place, axis): size
            for place, each in enumerate(sizes)
            for axis, size in enumerate(each)
            if size >= 0 and size not in ones
        }
        with resized(self.state, shapes[count:]):
            if any(plan.accepts(inputs + used) for plan in plans):
                return []
            plan = self.planner.plan(inputs, used, Symbols(numbers))
            _require_same_outputs(plans[0], plan)
            plan.verify(self.planner.settings)
        return [plan]


def _symbols_of(inputs: list[torch.Tensor], vdims: tuple[bool, ...], anywhere: bool) -> Symbols:
    """The variable dimensions. Inputs that are equally long along an axis stay so, as tokens and their mask do.

    With `anywhere`, any dimension may turn out to be the batch, as the second of a recurrent layer's state does.
    """
    symbols = Dimensions((True, True) if anywhere else vdims).symbols(Call(inputs, {}))
    symbols.vdims = vdims or ((True,) if anywhere else ())
    firsts: dict[tuple[int, int], int] = {}
    for (position, axis), number in symbols.numbers.items():
        symbols.numbers[position, axis] = firsts.setdefault((axis, inputs[position].shape[axis]), number)
    symbols.tentative = [number for number in symbols.tentative if number in firsts.values()]
    return symbols


def _new_symbol(symbols: Symbols) -> int:
    return max(symbols.numbers.values(), default=-1) + 1


def _require_same_outputs(general: Plan, special: Plan) -> None:
    """The library's header describes the general plan's outputs, and must hold for all calls."""
    ours, theirs = special.capture.graph.outputs, general.capture.graph.outputs
    if [(node.dtype, len(node.shape)) for node in ours] != [(node.dtype, len(node.shape)) for node in theirs]:
        raise Unsupported("its outputs have other dtypes or ranks")
    for node, other, buffer in zip(ours, theirs, general.output_buffers(), strict=True):
        sizes = general.launch.plan.executable.variables(buffer)
        if any(size < 0 and a != b for size, a, b in zip(sizes, node.shape, other.shape, strict=True)):
            raise Unsupported("its outputs have other shapes")

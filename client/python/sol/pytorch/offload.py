"""Plans on a device with memory of its own, behind the same calls as those on the host."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from .. import _native
from .in_place import InPlacePass, InPlaceRunner
from .resident import DeviceTensor, for_plan
from .tensors import allocate


class DevicePass:
    """One call's way through the stages of a plan."""

    def __init__(self, plan: _native.Offload, visit: _native.Visit) -> None:
        self._plan, self._visit = plan, visit

    @property
    def timings(self) -> list[_native.Timing] | None:
        return self._visit.timings

    @timings.setter
    def timings(self, timings: list[_native.Timing] | None) -> None:
        self._visit.timings = timings

    def fits(self, buffer: int, tensor: torch.Tensor) -> bool:
        return self._visit.fits(buffer, for_plan(tensor, self._plan))

    def blank(self, buffer: int, allocator: _native.Allocator) -> Any:
        return self._visit.blank(buffer, allocator)

    def outputs_of(self, stage: int) -> list[int]:
        return self._plan.stages[stage].outputs

    def prepare(self, inputs: list[torch.Tensor], shelf: _native.Shelf) -> _native.Prepared:
        return self._visit.prepare([for_plan(tensor, self._plan) for tensor in inputs], shelf)

    def run(
        self, stage: int, inputs: list[torch.Tensor], staying: Collection[int], prepared: _native.Prepared | None = None
    ) -> list[torch.Tensor] | None:
        """The stage's outputs, of which those in the `staying` buffers are not copied back. None if a check fails."""
        given = [for_plan(tensor, self._plan) for tensor in inputs]
        outputs = self._visit.run(stage, given, set(staying), allocate, prepared)
        return outputs and [DeviceTensor(each) if isinstance(each, _native.Resident) else each for each in outputs]


def visit(plan: _native.Offload, inputs: list[torch.Tensor]) -> DevicePass | None:
    found = plan.visit([for_plan(tensor, plan) for tensor in inputs])
    return None if found is None else DevicePass(plan, found)


class Offloaded:
    """What the executable itself is on the host."""

    def __init__(self, plan: _native.Offload, staying: Sequence[int]) -> None:
        """`staying` are positions among the outputs."""
        self._plan = plan
        outputs = plan.stages[0].outputs
        self._staying = [outputs[position] for position in staying]
        self.prepared_from = plan.frozen

    def begin(self, inputs: list[Any]) -> DevicePass | None:
        return visit(self._plan, inputs)

    def prepare(self, inputs: list[Any], _versions: dict[int, int], shelf: _native.Shelf) -> _native.Prepared | None:
        run = visit(self._plan, inputs)
        return None if run is None else run.prepare(inputs, shelf)

    def run(self, inputs: list[Any], _allocate: Any, prepared: _native.Prepared | None = None) -> list[Any] | None:
        run = visit(self._plan, inputs)
        return None if run is None else run.run(0, inputs, self._staying, prepared)

    def profile(
        self, inputs: list[Any], _allocate: Any, prepared: _native.Prepared | None = None
    ) -> list[_native.Timing]:
        if (run := visit(self._plan, inputs)) is None:
            raise _native.Error("the plan does not hold for these inputs")
        run.timings = []
        run.run(0, inputs, self._staying, prepared)
        return run.timings or []


Runner = _native.Executable | Offloaded | InPlaceRunner
Pass = _native.Pass | DevicePass | InPlacePass

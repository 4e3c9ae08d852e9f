"""Says why a call could not use an earlier recording, and why SOL was slower, in words for warnings."""

from typing import Any

import torch

from sol import _native
from sol._core import log
from sol._core.guards.snapshots import CELL, DICT, LIST, Snapshot, changed_keys
from sol.pytorch.base.objects import VALUE_TYPES
from sol.pytorch.execute.fixed_sizes import cause_of_fixing, fixed_axes
from sol.pytorch.execute.launch import Launch
from sol.pytorch.execute.segment_compiler import describe
from sol.pytorch.guards.arguments import Call, named_leaves
from sol.pytorch.verify.benchmark import Pair

from .specialization import Specialization

# A loss of less than this comes from the work around the kernels.
_OVERHEAD_SECONDS = 2e-4


def outline_of(leaves: dict[str, Any]) -> dict[str, str]:
    """What a call's named leaves are, without their sizes."""

    def text(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"a {value.dim()}-D tensor of {value.dtype}"
        return f"{value!r:.40}" if type(value) in VALUE_TYPES else f"a {type(value).__name__}"

    return {name: text(value) for name, value in leaves.items()}


def names_of_inputs(call: Call, leaves: dict[str, Any], variable_integers: list[int]) -> list[str]:
    """Of the inputs that a graph gets from the call, which has those named leaves."""
    tensors = {id(value): name for name, value in reversed(leaves.items())}
    integers = {value: name for name, value in reversed(leaves.items()) if type(value) is int}
    return [tensors.get(id(tensor), "an argument") for tensor in call.tensors] + [
        integers.get(call.integers[position], "an argument") for position in variable_integers
    ]


def _name_of(specialization: Specialization, launch: Launch, position: int, axis: int) -> str:
    node, names = launch.segment.inputs[position], specialization.input_names
    if node.step is not None:
        return f"dimension {axis} of the result of {node.step.schema.name} at {node.step.line}"
    if node.id < 0:
        return "a size that an earlier part has computed"
    return names[node.id] if node.shape[1:] == (0,) else f"dimension {axis} of {names[node.id]}"


def fixed_sizes(specialization: Specialization, before: Specialization | None = None) -> dict[str, str]:
    """The cause for each size that is fixed against the tracer's wish. With `before`, for one that differs from its."""
    compiled, found = specialization.compiled, dict[str, str]()
    for number, launch in enumerate(compiled.launches):
        earlier = None if before is None else before.compiled.launches[number : number + 1]
        symbols = set()
        for position, axis in fixed_axes(launch):
            is_wanted = earlier is None or any(_has_changed(old, launch, position, axis) for old in earlier)
            if is_wanted and launch.symbols[position, axis] not in symbols:
                symbols.add(launch.symbols[position, axis])
                if cause := cause_of_fixing(compiled.graph, launch, (position, axis)):
                    found[_name_of(specialization, launch, position, axis)] = cause
                if found and before is not None:
                    return found
    if specialization.symbols.obstacle and (before is None or _shapes_of(before) != _shapes_of(specialization)):
        found["any size"] = specialization.symbols.obstacle
    return found


def _shapes_of(specialization: Specialization) -> list[tuple[int, ...]]:
    return [node.shape for node in specialization.compiled.graph.inputs]


def _has_changed(old: Launch, new: Launch, position: int, axis: int) -> bool:
    """A size of 1 does not count, since broadcasting may give it one plan of its own."""
    if position >= len(old.segment.inputs):
        return False
    before, now = (launch.segment.inputs[position].shape[axis : axis + 1] for launch in (old, new))
    return before != now and (1,) not in (before, now)


def _change_in(broken: Snapshot | None) -> str:
    if broken is not None and (names := [key for key in changed_keys(broken) if type(key) is str]):
        return f"the attribute or global {names[0]!r:.60} has changed"
    holder = {LIST: "a list", CELL: "a closure variable", DICT: "a dict"}.get(broken[0] if broken else -1, "an object")
    return f"{holder} that it reads has changed"


def cause_of_miss(call: Call, earlier: Specialization | None, outline: dict[str, str]) -> str:
    """`earlier` is the latest for this kind of call, and `outline` is that of the latest recorded call."""
    if earlier is not None and not earlier.guard.holds():
        return _change_in(next((each for each in earlier.conditions if not _native.snapshots_hold([each])), None))
    if earlier is not None and earlier.applies_to(call):
        graph = earlier.compiled.graph
        if earlier.fixed:
            return ", and ".join(f"{size} is fixed by {cause}" for size, cause in earlier.fixed.items())
        if read := next((step for step in graph.steps if step.values), None):
            return f"Python reads another value out of a tensor at {read.line}"
        if graph.reads_layout:
            return f"it reads the strides of tensors of new sizes at {graph.reads_layout}"
        return "its sizes take another path through the model"
    now = outline_of(named_leaves(call))
    for name in [*now, *outline]:
        if now.get(name) != outline.get(name):
            return f"{name} has changed from {outline.get(name, 'nothing')} to {now.get(name, 'nothing')}"
    return "its arguments or PyTorch's modes have changed"


def cause_of_loss(specialization: Specialization, loss: Pair) -> str:
    compiled = specialization.compiled
    if compiled.fallbacks:
        operators = log.listed(list(dict.fromkeys(map(describe, compiled.fallbacks))), 2)
        return f"its {len(compiled.launches)} compiled parts are cut up by {operators}"
    if loss.ours - loss.theirs < _OVERHEAD_SECONDS:
        return "it does too little work to make up for the cost of a compiled call"
    device = compiled.graph.gpu or next((launch.plan.placement.device for launch in compiled.launches), "cpu")
    return f"SOL's kernels for it on {device} are slower than PyTorch's"

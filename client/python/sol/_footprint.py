"""How much memory a plan needs, counting its parameters, inputs and outputs."""

from typing import NamedTuple

from . import _native


class Footprint(NamedTuple):
    inference: int
    training: int | None  # With the gradients, but without an optimizer's state. None if it has no backward pass.


def footprint_of(executable: _native.Executable, dimensions: list[int], outputs: int) -> Footprint:
    """The plan's outputs after the first `outputs` are those that it saves for its backward pass."""
    run = executable.pass_at(dimensions)
    forward, *stages = executable.stages
    lasting = {*forward.inputs, *forward.outputs[:outputs]}
    inference = sum(map(run.bytes, lasting)) + run.arena_bytes(0) + run.prepared_bytes()
    if not stages:
        return Footprint(inference, None)

    live = {*forward.inputs, *forward.outputs}
    lasting.update(g.buffer for stage in stages for g in stage.gradients if g.of < len(forward.inputs))
    peak = sum(map(run.bytes, live)) + run.arena_bytes(0)
    for number, stage in enumerate(stages, 1):
        live.update(stage.inputs, stage.outputs)
        peak = max(peak, sum(map(run.bytes, live)) + run.arena_bytes(number))
        live &= lasting.union(*(later.inputs for later in stages[number:]))
    return Footprint(inference, peak)

"""How much memory a plan needs, counting its parameters, inputs and outputs."""

from typing import NamedTuple

from sol import _native

from .stages import PlanStage, stages_in


class Footprint(NamedTuple):
    inference: int
    training: int | None  # With the gradients, but without an optimizer's state. None if it has no backward pass.
    prepacked: int


def _donors_in(executable: _native.Executable, forward: PlanStage, stages: list[PlanStage]) -> dict[int, int]:
    """The saved tensor that each gradient is written over, if any. If that is an output, its caller may have kept it,
    which is not counted.
    """
    donors = {buffer: saved for buffer, saved in executable.aliases.items() if saved in forward.outputs}
    returned = {g.of: donors[g.buffer] for stage in stages for g in stage.gradients if g.buffer in donors}
    given = {each.buffer: len(forward.inputs) + each.output for stage in stages for each in stage.output_gradients}
    return donors | {buffer: returned[output] for buffer, output in given.items() if output in returned}


def footprint_of(executable: _native.Executable, dimensions: list[int], outputs: int) -> Footprint:
    """The plan's outputs after the first `outputs` are those that it saves for its backward pass."""
    buffers, arenas, prepacked = executable.bytes_at(dimensions)
    forward, *stages = stages_in(executable)
    lasting = {*forward.inputs, *forward.outputs[:outputs]}
    inference = sum(buffers[each] for each in lasting) + arenas[0] + prepacked
    if not stages:
        return Footprint(inference, None, prepacked)

    donors = _donors_in(executable, forward, stages) if executable.is_on_host else {}
    live = {*forward.inputs, *forward.outputs}
    lasting.update(g.buffer for stage in stages for g in stage.gradients if g.of < len(forward.inputs))
    peak = sum(buffers[each] for each in live) + arenas[0]
    for number, stage in enumerate(stages, 1):
        live.update(stage.inputs, stage.outputs)
        apart = {donors.get(each, each) for each in live}
        peak = max(peak, sum(buffers[each] for each in apart) + arenas[number])
        live &= lasting.union(*(later.inputs for later in stages[number:]))
    return Footprint(inference, peak, prepacked)

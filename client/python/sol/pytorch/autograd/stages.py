"""The backward stages of a plan as a dependency graph. Tensors are identified by their buffer numbers."""

from dataclasses import dataclass, field

from sol._core.stages import PlanStage


@dataclass
class Stage:
    """A PlanStage in the form that the backward pass needs, with its edges."""

    number: int
    inputs: list[int]
    outputs: list[int]
    saved: list[int]  # The inputs that come from the forward pass.
    output_gradients: list[tuple[int, int]]  # The output's buffer, and its gradient's.
    gradients: list[tuple[int, int, frozenset[int]]]  # Each is (of, buffer, the outputs that it depends on).
    reads: set[int]  # The buffers of the backward pass that it reads or returns.
    sources: set[int]  # The outputs whose gradients reach it.
    feeds: list[int] = field(default_factory=list)  # The stages that run next, by their numbers.


def stages_of(plan: list[PlanStage]) -> list[Stage]:
    """The backward stages, in an order in which they can run."""
    forward, *backward = plan
    first, end = len(forward.inputs), len(forward.inputs) + len(forward.outputs)
    stages: list[Stage] = []
    makers: dict[int, Stage] = {}  # The stage that makes each buffer, or that gets an output's gradient.
    before: dict[int, set[int]] = {}  # All the stages that lead to each.
    for number, given in enumerate(backward, 1):
        output_gradients = [(first + each.output, each.buffer) for each in given.output_gradients]
        gradients = [(g.of, g.buffer, frozenset(first + output for output in g.sources)) for g in given.gradients]
        saved = [buffer for buffer in given.inputs if buffer < end]
        reads = {*given.inputs, *(own for _, own, _ in gradients)}.difference(saved)
        sources = {output for output, _ in output_gradients}
        stage = Stage(number, given.inputs, given.outputs, saved, output_gradients, gradients, reads, sources)
        needs = reads.union(*(outputs for _, _, outputs in gradients))
        feeders = {makers[buffer].number: makers[buffer] for buffer in needs if buffer in makers}
        indirect = set[int]().union(*map(before.__getitem__, feeders))
        before[number] = indirect.union(feeders)
        for feeder in feeders.values():
            stage.sources |= feeder.sources
            if feeder.number not in indirect:
                feeder.feeds.append(number)
        makers |= dict.fromkeys([*given.outputs, *(buffer for pair in output_gradients for buffer in pair)], stage)
        stages.append(stage)
    return stages

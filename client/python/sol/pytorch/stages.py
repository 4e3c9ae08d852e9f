"""The backward stages of a plan as a graph. Tensors go by the numbers of the plan's buffers."""

from dataclasses import dataclass, field

from .. import _native


@dataclass
class Stage:
    """As the plan has it, in a form that is quicker to read."""

    number: int
    inputs: list[int]
    outputs: list[int]
    saved: list[int]  # The inputs that the forward pass has.
    seeds: list[tuple[int, int]]  # The output's buffer, and its cotangent's.
    gradients: list[tuple[int, int, frozenset[int]]]  # Whose it is, its own buffer, and the outputs that it needs.
    reads: set[int]  # The buffers of the backward pass that it computes with or hands over.
    sources: set[int] = field(default_factory=set)  # The outputs whose gradients reach it.
    feeds: list[int] = field(default_factory=list)  # The stages that run next, by their numbers.


def stages_of(plan: _native.Executable) -> list[Stage]:
    """In an order in which they can run."""
    forward, *backward = plan.stages
    first, end = len(forward.inputs), len(forward.inputs) + len(forward.outputs)
    stages: list[Stage] = []
    makers: dict[int, Stage] = {}  # Of each buffer, and for an output, the stage that gets its gradient.
    before: dict[int, set[int]] = {}  # All the stages that lead to each.
    for number, given in enumerate(backward, 1):
        seeds = [(first + seed.output, seed.cotangent) for seed in given.seeds]
        gradients = [(g.of, g.buffer, frozenset(first + output for output in g.sources)) for g in given.gradients]
        saved = [buffer for buffer in given.inputs if buffer < end]
        reads = {*given.inputs, *(own for _, own, _ in gradients)}.difference(saved)
        stage = Stage(number, given.inputs, given.outputs, saved, seeds, gradients, reads, {o for o, _ in seeds})
        needs = reads.union(*(outputs for _, _, outputs in gradients))
        feeders = {makers[buffer].number: makers[buffer] for buffer in needs if buffer in makers}
        indirect = set[int]().union(*map(before.__getitem__, feeders))
        before[number] = indirect.union(feeders)
        for feeder in feeders.values():
            stage.sources |= feeder.sources
            if feeder.number not in indirect:
                feeder.feeds.append(number)
        makers |= dict.fromkeys([*given.outputs, *(buffer for seed in seeds for buffer in seed)], stage)
        stages.append(stage)
    return stages

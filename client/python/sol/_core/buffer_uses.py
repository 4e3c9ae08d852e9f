"""What a plan's launches do with its buffers: whose weights each one reads, and how much memory is in use meanwhile."""

import itertools
from collections.abc import Mapping, Sequence

from sol import _native

from .stages import stages_in


def layers_of_steps(
    executable: _native.Executable, steps: Sequence[_native.Timing], owners: Mapping[int, str]
) -> list[list[str]]:
    """For each step, the layers whose weights it reads or whose gradients it writes. `owners` has those of the inputs.

    A step without weights is placed by the layers that have made its first named operand.
    """
    weights = {buffer: [name] for buffer, name in owners.items()}
    for *sources, packed in executable.prepacking:
        weights[packed] = list(dict.fromkeys(name for buffer in sources for name in weights.get(buffer, ())))
    stages = stages_in(executable)
    gradients = {g.buffer: owners[g.of] for stage in stages for g in stage.gradients if g.of in owners}
    upstream: dict[int, str] = {}
    found = []
    for step in steps:
        inputs, outputs = step.buffers[: -step.outputs], step.buffers[-step.outputs :]
        names = [name for buffer in inputs for name in weights.get(buffer, ())]
        names = list(dict.fromkeys(names + [gradients[buffer] for buffer in outputs if buffer in gradients]))
        if names and all(buffer in weights or buffer in dict(step.weights) for buffer in inputs):
            weights |= dict.fromkeys(outputs, names)  # It packs them, or folds them into others.
        if origin := names[-1] if names else next((upstream[b] for b in inputs if b in upstream), None):
            upstream |= dict.fromkeys(outputs, origin)
        found.append(names or ([f"after {origin}"] if origin else []))
    return found


def bytes_in_use(executable: _native.Executable, steps: Sequence[_native.Timing], dimensions: list[int]) -> list[int]:
    """At each step, the bytes of the tensors that have been given or made and are still needed, without the weights."""
    sizes = executable.bytes_at(dimensions)[0]
    forward, *stages = stages_in(executable)
    weights = {buffer for step in steps for buffer, _ in step.weights}
    first = dict.fromkeys(forward.inputs, 0)
    last: dict[int, int] = {}
    for position, step in enumerate(steps):
        for buffer in step.buffers:
            first.setdefault(buffer, position)
            last[buffer] = position
    results = [g.buffer for stage in stages for g in stage.gradients] if stages else forward.outputs
    last |= dict.fromkeys(last.keys() & {*forward.inputs, *results}, len(steps) - 1)
    changes = [0] * (len(steps) + 1)
    for buffer in last.keys() - weights:
        changes[first[buffer]] += sizes[buffer]
        changes[last[buffer] + 1] -= sizes[buffer]
    return list(itertools.accumulate(changes[:-1]))

"""The stages of a plan, as sol/plan.h describes them. Tensors are identified by their buffer numbers."""

from typing import NamedTuple

from sol import _native


class OutputGradient(NamedTuple):
    """A gradient that a backward stage is given."""

    output: int  # Its position among the outputs of the forward pass.
    buffer: int
    presence: int  # The buffer that says whether the output has got a gradient at all.


class Gradient(NamedTuple):
    """A gradient that a backward stage returns."""

    of: int  # The buffer that it is the gradient of.
    buffer: int
    sources: list[int]  # The positions of the outputs whose gradients reach it.


class PlanStage(NamedTuple):
    inputs: list[int]
    outputs: list[int]
    output_gradients: list[OutputGradient]
    gradients: list[Gradient]


def stages_in(executable: _native.Executable) -> list[PlanStage]:
    """The forward pass, and then the stages of the backward pass."""
    return [
        PlanStage(inputs, outputs, list(map(OutputGradient._make, given)), list(map(Gradient._make, made)))
        for inputs, outputs, given, made in executable.stages
    ]

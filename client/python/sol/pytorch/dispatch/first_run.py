"""The first run of a specialization, which is verified against the recorded one."""

import functools
from typing import Any

from sol._core.config import config
from sol._core.request import Settings
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.capture.recording import Capture, Recording
from sol.pytorch.execute.segment_compiler import SegmentCompiler
from sol.pytorch.graph.graph import Graph
from sol.pytorch.guards.arguments import Call
from sol.pytorch.verify.verification import blame, difference, slack_for, tolerance_for

from .specialization import Specialization


class Wrong(Unsupported):
    """The specialization does not do what the model does."""


def _journal_for(graph: Graph) -> Journal:
    journal = Journal()
    if any(step.draws_in_library for step in graph.steps):
        journal.before_drawing()
    return journal


def run_verified(
    specialization: Specialization,
    call: Call,
    recording: Recording,
    capture: Capture,
    compiler: SegmentCompiler,
    settings: Settings,
) -> list[Any] | None:
    """Undoes the recorded run, and returns the outputs of a compiled one. None if the specialization does not fit."""
    recording.undo(call)
    if not specialization.applies_to(call):
        return None
    if specialization.has_gradients:
        release_freed_memory()
    slack: list[float] = []
    tolerance = tolerance_for(capture.graph, settings)
    for launch in specialization.compiled.launches:
        launch.gradient_tolerance = tolerance if config["verify"] else None
    while (outputs := specialization.run(call, journal := _journal_for(capture.graph))) is not None:
        results = outputs[: len(specialization.compiled.graph.outputs)]
        alike = [tensor.requires_grad for tensor in results] == capture.differentiable
        found = config["verify"] and difference(results + capture.written, capture.expected, tolerance, slack)
        if alike and not found:
            specialization.verified = True
            return outputs
        journal.undo()
        del outputs, results
        if alike and not slack and (slack := slack_for(capture, tolerance)):
            continue
        if not alike:
            raise Wrong("the model makes a tensor of its own require gradients")
        probe = functools.partial(
            compiler.compile, inputs=capture.inputs, symbols=recording.symbols, settings=settings.for_probes()
        )
        raise Wrong(f"verification failed: {found}{blame(capture.graph, capture.inputs, probe, tolerance)}")
    return None

"""The first run of a specialization, which is verified against the recorded one."""

import functools
from collections.abc import Callable
from typing import Any

from sol._core.config import config
from sol._core.request import Settings
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.pages import release_freed_memory
from sol.pytorch.base.refusals import Unsupported
from sol.pytorch.capture.recording import Capture, Recording
from sol.pytorch.execute.compiled_graph import CompiledGraph
from sol.pytorch.execute.segment_compiler import SegmentCompiler
from sol.pytorch.graph.graph import Graph
from sol.pytorch.guards.arguments import Call
from sol.pytorch.verify.audit import Audit
from sol.pytorch.verify.verification import blame, difference, slack_for, tolerance_for

from .specialization import Specialization

Run = Callable[[Journal], list[Any] | None]
Probe = Callable[[Graph], CompiledGraph]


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
    compile_for = functools.partial(compiler.compile, inputs=capture.inputs, symbols=recording.symbols)
    probe = functools.partial(compile_for, settings=settings.in_floats().for_probes())
    tolerance, precision = tolerance_for(capture.graph, settings), settings.precision
    for launch in specialization.compiled.launches:
        launch.gradient_tolerance = tolerance if config["verify"] else None
    if not precision.quantizes or precision.measures or any(step.tracked for step in capture.graph.steps):
        run = _verified(functools.partial(specialization.run, call), capture, tolerance, probe)
    else:
        audit = Audit(compiler, capture, recording.symbols, settings, specialization.inputs_for(call))
        run = _audited(audit, functools.partial(specialization.run, call), capture, tolerance, probe)
    specialization.verified |= run is not None
    return None if run is None else run[0]


def _verified(run: Run, capture: Capture, tolerance: float, probe: Probe) -> tuple[list[Any], Journal] | None:
    slack: list[float] = []
    while (outputs := run(journal := _journal_for(capture.graph))) is not None:
        results = outputs[: len(capture.graph.outputs)]
        alike = [tensor.requires_grad for tensor in results] == capture.differentiable
        found = config["verify"] and difference(results + capture.written, capture.expected, tolerance, slack)
        if alike and not found:
            return outputs, journal
        journal.undo()
        del outputs, results
        if alike and not slack and (slack := slack_for(capture, tolerance)):
            continue
        if not alike:
            raise Wrong("the model makes a tensor of its own require gradients")
        raise Wrong(f"verification failed: {found}{blame(capture.graph, capture.inputs, probe, tolerance)}")
    return None


def _audited(
    audit: Audit, run: Run, capture: Capture, tolerance: float, probe: Probe
) -> tuple[list[Any], Journal] | None:
    if (in_floats := _verified(audit.run_in_floats, capture, tolerance, probe)) is None:
        return None
    audit.keep_floats(*in_floats)
    del in_floats
    audit.run_plainly(_journal_for(capture.graph))
    if (outputs := run(journal := _journal_for(capture.graph))) is None:
        return None
    if fault := audit.judge(outputs, tolerance):
        journal.undo()
        raise Wrong(f"verification failed: {fault}")
    return outputs, journal

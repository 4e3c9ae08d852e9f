"""Finds the sizes that a plan has fixed although its trace left them variable, and what has fixed them."""

import dataclasses
import json

from sol import _native
from sol._core.request import Settings, request_plan
from sol._core.stats import uncounted
from sol.pytorch.graph.graph import Graph

from .launch import Launch


def fixed_axes(launch: Launch) -> list[tuple[int, int]]:
    """As the positions of an input and of its dimension."""
    variables = launch.plan.executable.variables
    return [(position, axis) for position, axis in launch.symbols if variables(position)[axis] < 0]


def cause_of_fixing(graph: Graph, launch: Launch, axis: tuple[int, int]) -> str | None:
    """The operator or the Python, with its line. The plugin names it by refusing a trace whose size must stay variable.

    None if `vdims` has fixed the size, or if the daemon cannot be asked.
    """
    plan, segment = launch.plan, launch.segment
    node = segment.inputs[axis[0]]
    if pin := graph.guards.get(("equal", ("size", node.id, axis[1]), node.shape[axis[1]])):
        return pin  # The plugin would blame the first operator that has got the size as a constant.
    trace = json.dumps(json.loads(plan.network.model) | {"variable": launch.symbols[axis]})
    settings = dataclasses.replace(Settings.current(1, 0).placed(plan.placement), compile=False, quiet=True)
    try:
        with uncounted():
            request_plan(dataclasses.replace(plan.network, model=trace), settings)
    except _native.Error as error:
        causes = [f"{step.part_of or step.schema.name} at {step.line}" for step in segment.steps]
        causes += [graph.guards[guard] for guard in segment.guards]
        return next((causes[position] for position in error.refusals), None)
    return None

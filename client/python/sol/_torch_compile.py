"""The entry point through which ``torch.compile(model, backend="sol")`` finds SOL."""

from typing import Any

from . import _pytorch_releases
from ._choices import environment_switch


def backend(graph: Any, example_inputs: list[Any], mode: str | None = None) -> Any:
    """All of Inductor's modes are one to SOL."""
    if environment_switch("SOL_DISABLE") or _pytorch_releases.leaves_models_unchanged():
        return graph.forward
    from .pytorch.dynamo import compile_graph

    return compile_graph(graph)

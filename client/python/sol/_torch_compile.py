"""The entry point through which ``torch.compile(model, backend="sol")`` finds SOL."""

from typing import Any

from ._adapters import pytorch_is_unusable
from ._core.choices import environment_switch
from ._core.options import Options


def backend(graph: Any, example_inputs: list[Any], mode: str | None = None) -> Any:
    """Compiles a graph from Dynamo. Inductor's `mode` is accepted and ignored."""
    if environment_switch("SOL_DISABLE") or pytorch_is_unusable():
        return graph.forward
    from .pytorch.dispatch.dispatcher import dispatcher_of_graph

    dispatcher = dispatcher_of_graph(graph, "torch.compile's graph", Options())
    return lambda *args: dispatcher.call(args, {})

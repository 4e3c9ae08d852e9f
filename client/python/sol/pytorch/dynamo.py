"""SOL as a back end of torch.compile. Dynamo deals with the Python, and each of its graphs goes the direct way."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._options import Options
from .backward import Call
from .dispatcher import Dispatcher

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # Or a hook that is added later would never run.
    "suppress_errors": True,  # Code that Dynamo fails on runs as it is.
    "trace_numpy": False,  # Or NumPy's random numbers would come from PyTorch's generator.
}
# If the model runs a backward pass of its own, Dynamo would trace SOL's part in it. This is no decorator there, because
# importing Dynamo takes seconds.
Call.pull_back = torch.compiler.disable(Call.pull_back)  # type: ignore[method-assign, no-untyped-call]


def _dispatcher_of(graph: Any, name: str, options: Options) -> Dispatcher:
    torch.fx._lazy_graph_module._LazyGraphModule.force_recompile(graph)
    return Dispatcher(graph, graph.forward, name, options, is_graph=True)


def compile_graph(graph: Any) -> Callable[..., Any]:
    dispatcher = _dispatcher_of(graph, "torch.compile's graph", Options())
    return lambda *args: dispatcher.call(args, {})


def through_dynamo(
    run: Callable[..., Any], name: str, options: Options, graphs: list[Dispatcher]
) -> Callable[..., Any]:
    """Appends to `graphs` as Dynamo finds them. Dynamo's caches, which outlive the model, do not keep them alive."""
    owner = _Owner(graphs)
    owned = weakref.ref(owner)

    def backend(graph: Any, _example_inputs: list[Any]) -> Any:
        dispatcher = _dispatcher_of(graph, name, options._replace(vdims=()))
        if (alive := owned()) is not None:
            alive.graphs.append(dispatcher)
        weak = weakref.proxy(dispatcher)
        return lambda *args: weak.call(args, {})

    def entry(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)

    # Dynamo keeps what it has compiled, and a limit on that, with the code object, so each model gets its own.
    fresh = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    owner.compiled = torch.compile(fresh, backend=backend)
    return owner


class _Owner:
    compiled: Callable[..., Any]

    def __init__(self, graphs: list[Dispatcher]) -> None:
        self.graphs = graphs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(_SETTINGS):
            return self.compiled(*args, **kwargs)

"""SOL as a back end of torch.compile. Dynamo deals with the Python, and SOL traces each of its graphs."""

import types
import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._dynamo.variables.misc import RandomVariable
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint

from sol.pytorch.autograd.backward import ForwardPass

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # Or a hook that is added later would never run.
    "suppress_errors": True,  # Code that Dynamo fails on runs as it is.
    "trace_numpy": False,  # Or NumPy's random numbers would come from PyTorch's generator.
}
# If the model runs a backward pass of its own, Dynamo would trace SOL's part in it. This is no decorator there, because
# importing Dynamo takes seconds.
ForwardPass.pull_back = torch.compiler.disable(ForwardPass.pull_back)  # type: ignore[method-assign, no-untyped-call]


def _checkpoint(body: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """Saves only the operands with gradients. Dynamo passes buffers too, whose updates a checkpoint would reject."""
    tracked = [operand for operand in operands if isinstance(operand, torch.Tensor) and operand.requires_grad]
    return checkpoint(lambda *_: body(*operands), *tracked, **options)


def _restore_checkpoints(graph: Any) -> None:
    """Replaces Dynamo's checkpoint operator, which only Inductor runs with the same random numbers in both passes."""
    for module in [each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)]:
        for node in module.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
            body = getattr(module, node.args[0].target)
            if node.kwargs.get("use_reentrant") is not False or "_checkpoint_context_fn" in body.meta:
                raise torch._dynamo.exc.SkipFrame("its checkpoint is reentrant, or has a context_fn")
            node.target = _checkpoint
            module.recompile()
            torch.fx._lazy_graph_module._LazyGraphModule.force_recompile(module)


def make_runnable(graph: Any) -> None:
    _restore_checkpoints(graph)
    torch.fx._lazy_graph_module._LazyGraphModule.force_recompile(graph)


def through_dynamo(
    run: Callable[..., Any], dispatcher_of: Callable[[Any], Any], graphs: list[Any]
) -> Callable[..., Any]:
    """Appends a dispatcher to `graphs` for each graph. Dynamo's caches outlive the model, and keep none alive."""
    owner = _Owner(graphs)
    owned = weakref.ref(owner)

    def backend(graph: Any, _example_inputs: list[Any]) -> Any:
        dispatcher = dispatcher_of(graph)
        if (alive := owned()) is not None:
            alive.graphs.append(dispatcher)
        weak = weakref.ref(dispatcher)
        # Once a function has been compiled too often, Dynamo gives its graphs to any model that calls it.
        return lambda *args: graph(*args) if (known := weak()) is None else known.call(args, {})

    def entry(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)

    # Dynamo keeps what it has compiled, and a limit on that, with the code object, so each model gets its own.
    fresh = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    owner.compiled = torch.compile(fresh, backend=backend)
    return owner


class _Owner:
    compiled: Callable[..., Any]

    def __init__(self, graphs: list[Any]) -> None:
        self.graphs = graphs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Dynamo's copy of a `random.Random` keeps the state that it had when it was traced (in PyTorch 2.11 and older).
        # Without the copy, a draw ends the graph and runs in Python.
        draws_in_python = mock.patch.object(RandomVariable, "is_supported_random_obj", staticmethod(lambda _: False))
        with torch._dynamo.config.patch(_SETTINGS), draws_in_python:
            return self.compiled(*args, **kwargs)

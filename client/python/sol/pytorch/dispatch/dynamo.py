"""SOL as a back end of torch.compile. Dynamo deals with the Python, and SOL traces each of its graphs."""

import os
import re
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
from sol.pytorch.base.lines import GENERATED
from sol.pytorch.capture.dimensions import Axis

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep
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


def _note_lines(graph: Any) -> None:
    """Each statement of the graph's code assigns to the name of a node, which knows the user's stack."""
    stacks = {node.name: _FRAME.findall(node.meta.get("stack_trace") or "") for node in graph.graph.nodes}
    lines = {}
    for number, statement in enumerate(graph.code.splitlines(), 1):
        frames = stacks.get(statement.partition(" = ")[0].strip(), [])
        if users := [frame for frame in frames if not frame[0].startswith(_PYTORCH)]:
            lines[number] = ":".join(users[-1])
    GENERATED[graph.forward.__code__] = lines


def make_runnable(graph: Any) -> None:
    _restore_checkpoints(graph)
    torch.fx._lazy_graph_module._LazyGraphModule.force_recompile(graph)
    _note_lines(graph)


def changing_axes(graph: Any) -> set[Axis]:
    """The sizes of the graph's arguments that Dynamo has seen change."""
    examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    integers = [example for example in examples if isinstance(example, (int, torch.SymInt))]
    found: set[Axis] = {(position,) for position in range(len(integers))}
    for position, tensor in enumerate(tensors):
        found |= {(position, tensor.dim(), axis) for axis, size in enumerate(tensor.shape) if type(size) is not int}
    return found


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

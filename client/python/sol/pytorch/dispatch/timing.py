"""Times one call beside PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from sol import _native
from sol._core.config import config
from sol.pytorch.base.cache_tensor import CacheTensor
from sol.pytorch.execute.segment_compiler import SegmentCompiler
from sol.pytorch.guards.arguments import Call
from sol.pytorch.guards.results import with_tensors
from sol.pytorch.verify.benchmark import Pair, Repetition, detached

from .causes import cause_of_loss
from .kind import Kind
from .shortcut import shortcut_for
from .specialization import Specialization


class _DoesNotFit(Exception):
    pass


def _in_pytorch(call: Call, eager: Callable[..., Any]) -> Callable[[], Any]:
    """PyTorch gets its own copy of a KV cache that is in SOL's buffers, so that neither is timed converting it."""
    cached = (t for t in call.tensors if type(t) is CacheTensor and t.is_deferred())
    if not (copies := {id(tensor): tensor.copy_of_values() for tensor in cached}):
        return lambda: eager(*call.args, **call.kwargs)
    own = call.with_arguments(*with_tensors((call.args, call.kwargs), copies))

    def run() -> Any:
        result = eager(*own.args, **own.kwargs)
        own.restore()
        return result

    return run


def time_call(
    specializations: list[Specialization], call: Call, eager: Callable[..., Any]
) -> tuple[Specialization | None, Pair | None]:
    """Times the whole of a call in SOL and in PyTorch, and leaves no trace of either. Returns what has served it.

    The model's Python runs only once a specialization has fitted, which shows that it has no other effects.
    """
    fitting = [each for each in specializations if each.verified or not config["verify"]]
    fitting = [each for each in fitting if each.applies_to(call)]
    if not fitting or not all(each.can_be_repeated for each in fitting):
        return None, None
    call, served = detached(call), list[Specialization]()
    args, shortcut = tuple(call.args), shortcut_for(fitting[0], call)

    def compiled() -> Any:
        if shortcut is not None and (result := shortcut(args)) is not None:
            served.append(fitting[0])
            return result
        again = call.with_arguments(args, call.kwargs)
        for each in fitting:
            if each.guard.holds() and (outputs := each.run(again)) is not None:
                served.append(each)
                return each.template.build(again, outputs)
        raise _DoesNotFit

    inputs, written = list[torch.Tensor](), list[torch.Tensor]()
    for each in fitting:
        own = each.inputs_for(call)
        inputs += own
        written += each.compiled.graph.written_among(own)
    draws = any(step.schema.random for each in fitting for step in each.compiled.graph.steps)
    try:
        repetition, on_gpu = Repetition(call, inputs, written, draws), fitting[0].compiled.graph.gpu is not None
        pair = repetition.pair(compiled, _in_pytorch(call, eager), on_gpu)
    # PyTorch may lack the memory, or a backward pass that the user never runs may be impossible.
    except (_DoesNotFit, _native.Error, RuntimeError):
        return None, None
    return next(iter(served), None), pair


def judge(kind: Kind, call: Call, eager: Callable[..., Any], compiler: SegmentCompiler) -> None:
    """Adds a pair to the kind's verdict. If SOL has lost, it hands the kind over and lets go of plans."""
    specialization, pair = time_call(kind.specializations, call, eager)
    kind.verdict.add(pair)
    if specialization is not None:
        specialization.release_sources()
    if (loss := kind.verdict.loss) is not None and specialization is not None:
        kind.handed_over = f"a call takes {loss.text()}: {cause_of_loss(specialization, loss)}"
        # A checkpoint may still have to repeat a call with gradients.
        kind.specializations = [each for each in kind.specializations if each.has_gradients]
        compiler.release()

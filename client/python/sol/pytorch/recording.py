"""One run of a model under the recorder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _log
from .arguments import flatten
from .guards import NeedsPlainSizes, Snapshot, StateWatch
from .interception import intercepting
from .recorder import NeedsAutograd, Recorder
from .results import Template, outputs_of, without_symbols
from .tensors import Unsupported

NO_GRADIENTS = "it needs gradients, which SOL does not compile; call it under torch.no_grad()"


@dataclass
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]  # The distinct ones among the arguments.


@dataclass
class Program:
    trace: str
    sizes: list[int]
    inputs: list[torch.Tensor]
    template: Template
    reads_layout: bool


@dataclass
class Recording:
    """Has a program, or the reason why not."""

    snapshots: list[Snapshot] = field(default_factory=list)
    program: Program | None = None
    failure: str = ""
    changed_state: bool = False
    # The framework's result. If the model did not get to its end, its writes are undone and it must run again.
    finished: bool = False
    result: Any = None


Symbols = Mapping[tuple[int, int], int]


def record(model: object, run: Callable[..., Any], call: Call, symbols: Symbols, rehearsal: bool = False) -> Recording:
    """Records ``run(*call.args, **call.kwargs)``, with symbolic sizes if the model can take them.

    A rehearsal leaves the model's buffers as they were.
    """
    try:
        return _record(model, run, call, symbols, rehearsal)
    except NeedsAutograd:
        return Recording(failure=NO_GRADIENTS)
    except Unsupported as reason:
        return Recording(failure=str(reason))
    except (Exception, NeedsPlainSizes) as error:
        if not symbols:
            return Recording(failure=f"recording it raised {error!r}")
        _log.debug(f"recording with variable sizes raised {error!r}; trying fixed ones")
    return record(model, run, call, {}, rehearsal)


def _record(model: object, run: Callable[..., Any], call: Call, symbols: Symbols, rehearsal: bool) -> Recording:
    recorder = Recorder(call.tensors, symbols)
    watch = StateWatch(model, recorder.give_up, symbolic=bool(symbols))
    recorder.reachable = watch.tensors
    arguments_before = flatten((call.args, call.kwargs), [])
    random_state = torch.get_rng_state()
    try:
        # Below autograd, linear, reshape and attention arrive whole, and the same in every grad mode.
        with intercepting(recorder), torch._C._AutoDispatchBelowAutograd(), recorder, watch.watching():
            result = run(*call.args, **call.kwargs)
    except BaseException:
        recorder.undo_writes()
        torch.set_rng_state(random_state)
        raise
    finally:
        watch.replace_stored_sizes()
    if rehearsal:
        recorder.undo_writes()

    recording = Recording(watch.snapshots, finished=True, result=without_symbols(result))
    try:
        recording.changed_state = not watch.unchanged()
        if recorder.failure:
            raise Unsupported(recorder.failure)
        tensors_after: list[torch.Tensor] = []
        same_arguments = flatten((call.args, call.kwargs), tensors_after) == arguments_before
        if not same_arguments or list(map(id, tensors_after)) != list(map(id, call.tensors)):
            raise Unsupported("the model changes a list or a dict among its arguments")
        if recording.changed_state:
            raise Unsupported("the model changes Python state, such as an attribute or a global, as it runs")
        if any(id(tensor) in watch.tensors for tensor in call.tensors):
            # The recording cannot tell the two roles apart, so it holds only while the same tensor has both.
            recording.changed_state = True
            raise Unsupported("an argument is also one of the model's own tensors")
        template = Template(recording.result, call.tensors)
        trace = recorder.trace(outputs_of(recording.result, call.tensors))
        recording.program = Program(trace, recorder.sizes, recorder.inputs, template, recorder.reads_layout)
    except Unsupported as reason:
        recording.failure = str(reason)
    return recording

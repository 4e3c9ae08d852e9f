"""What a model does with autograd besides calling operators: checkpoints, and functions with their own backward."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sol.pytorch.base.objects import VALUE_TYPES
from sol.pytorch.base.refusals import NeedsDynamo, Unsupported

from .graph import Graph, Node
from .symbolic import pinned

_MOST_CHECKPOINTS = 2**16 - 1
_AUTOGRAD: Any = torch._C._autograd
_GRAD_FN = vars(torch._C.TensorBase)["grad_fn"]


def _refuses_to_disable_hooks() -> bool:
    """Detects saved-tensor hooks before PyTorch 2.8: autograd refuses to disable them while there are any."""
    if not _AUTOGRAD._saved_tensors_hooks_is_enabled():
        return False
    try:
        _AUTOGRAD._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _AUTOGRAD._saved_tensors_hooks_enable()
    return False


def has_saving_hooks() -> bool:
    """Whether autograd now gives its saved tensors to a hook, as it does inside a checkpoint."""
    if hasattr(_AUTOGRAD, "_top_saved_tensors_default_hooks"):
        return bool(_AUTOGRAD._top_saved_tensors_default_hooks(False))
    return _refuses_to_disable_hooks()


def may_be_reentrant() -> bool:
    """Whether a reentrant checkpoint may be running: in an autograd.Function's forward, or in a backward pass."""
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch._C.is_inference_mode_enabled()
    return is_in_function or torch._C._current_graph_task_id() != -1


def may_be_checkpointed() -> bool:
    """Whether this call may be one of a checkpoint's two runs, which have to take the same route."""
    return has_saving_hooks() or may_be_reentrant()


def stops_recomputing(error: BaseException) -> bool:
    """A checkpoint around the model raises this once it has all its saved tensors again."""
    return type(error).__name__ == "_StopRecomputationError"


def comes_from_a_function(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and isinstance(_GRAD_FN.__get__(tensor), torch.autograd.function.BackwardCFunction)


class FunctionWatch:
    """Looks at a tensor's `grad_fn` only once an autograd.Function may have run, which makes a node between operators.

    Looking gives the node a Python object, and a long chain of those overflows the stack when it is freed.
    """

    def __init__(self) -> None:
        self._nodes = _AUTOGRAD._get_sequence_nr()
        self._may_have_run = False

    def look(self) -> None:
        self._may_have_run |= _AUTOGRAD._get_sequence_nr() != self._nodes

    def note_operator(self, is_function: bool) -> None:
        self._nodes = _AUTOGRAD._get_sequence_nr()
        self._may_have_run |= is_function

    def has_made(self, tensor: torch.Tensor) -> bool:
        self.look()
        return self._may_have_run and comes_from_a_function(tensor)


def changes_the_past(graph: Graph, written: Node, unversioned: set[Node]) -> bool:
    """Whether a write through ``data``, which autograd does not notice, may change what the backward pass reads."""
    view: Node | None = written
    while view is not None and view not in unversioned:
        view = view.source
    steps = (step for step in graph.steps if step.tracked and not step.is_view)
    return view is not None and any(
        node.root is written.root for step in steps for node in step.operands + step.results
    )


def _keep(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data


def _is_a_checkpoints(hook: Any) -> bool:
    return str(getattr(hook, "__qualname__", "")).startswith("_checkpoint_hook.")


class Checkpoints:
    """Numbers the checkpoints of one recording."""

    def __init__(self) -> None:
        self._hooks: list[Any] = []  # The saving hooks that the model has pushed, innermost last.
        self._enclosed = has_saving_hooks()
        self._numbers: dict[object, int] = {}

    @property
    def spoil_the_result(self) -> bool:
        """Whether the recorded run's own backward pass could not be trusted."""
        return self._enclosed or bool(self._numbers)

    def shield(self) -> contextlib.AbstractContextManager[None]:
        """Hooks around the model must see only what the compiled call saves."""
        return torch.autograd.graph.saved_tensors_hooks(_keep, _keep) if self._enclosed else contextlib.nullcontext()

    def enter(self, hook: Any) -> None:
        """A checkpoint counts from here on, even if the recording has failed before its first operator."""
        self._hooks.append(hook)
        if _is_a_checkpoints(hook):
            self._numbers.setdefault(hook, len(self._numbers) + 1)

    def leave(self) -> bool:
        """False if the hook that has gone was not the model's own."""
        if not self._hooks:
            return False
        self._hooks.pop()
        return True

    def current(self) -> int:
        if not self._hooks:
            return 0
        if not _is_a_checkpoints(self._hooks[-1]):
            raise Unsupported("the model sets hooks for its saved tensors")
        return min(self._numbers[self._hooks[-1]], _MOST_CHECKPOINTS)


@dataclass(frozen=True, eq=False)
class FunctionCall:
    """A call of an autograd.Function, as an operator that takes just its tensors."""

    function: Any
    arguments: list[Any]
    places: list[int]

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], is_guarded: Callable[[Any], bool]) -> "FunctionCall":
        def is_constant(value: Any) -> bool:
            if type(value) in (list, tuple, torch.Size):
                return all(map(is_constant, value))
            return type(value) in VALUE_TYPES or (is_guarded(value) and not isinstance(value, torch.Tensor))

        arguments = [None if isinstance(value, torch.Tensor) else pinned(value) for value in args]
        if not is_constant([function, *arguments]):
            raise NeedsDynamo(f"{function.__name__} has a backward of its own, and it or an argument cannot be guarded")
        return cls(function, arguments, [i for i, value in enumerate(args) if isinstance(value, torch.Tensor)])

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        given = dict(zip(self.places, tensors, strict=True))
        return self.function.apply(*(given.get(place, value) for place, value in enumerate(self.arguments)))

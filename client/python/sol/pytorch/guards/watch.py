"""What is particular to PyTorch in watching a run: its tensors' metadata, its switches, and symbolic sizes."""

import contextlib
import dis
import inspect
import math
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from sol._core.guards.framework import Framework
from sol._core.guards.purity import home_of, package_of
from sol._core.guards.snapshots import DICT, Snapshot, equivalent, without_values
from sol._core.guards.watch import AGAIN, MUTE, Watch
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.objects import replacing
from sol.pytorch.base.refusals import NeedsPlainSizes, NeedsTexts
from sol.pytorch.base.tensors import PLAIN_TYPES
from sol.pytorch.graph.symbolic import is_symbolic, pinned

from .arguments import Call
from .conversions import conversions_to_shadow
from .interception import Observer, current, unpatched_members
from .opaque import BUFFER_READERS, is_stand_in, original_of, stand_in_for
from .results import without_symbols
from .square_roots import MATH, SquareRoots

PYTORCH = Framework(
    package="torch",
    tensors=(torch.Tensor,),
    layers=(torch.nn.Module,),
    tables=("_modules", "_parameters", "_buffers"),
    atoms=frozenset({torch.dtype, torch.device, torch.layout, torch.memory_format}),
    bookkeeping=(
        "torch._",
        "torch.amp.autocast_mode",
        "torch.autograd",
        "torch.backends",
        "torch.cuda",
        "torch.distributed",
        "torch.fx",
        "torch.jit",
        "torch.library",
        "torch.profiler",
        "torch.utils._",
        "torch.utils.hooks",
    ),
)

# Attributes that a library keeps on a model for the code that calls it, as transformers' generate does. They count
# only if the model's code names them.
_NOTES_OF_CALLERS = frozenset({"_previous_max_cache_length"})
_TESTS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_TRANSFORMS = {"torch._functorch.vmap", "torch._functorch.eager_transforms"}
_UNRECORDABLE = {
    ("torch.autograd.graph", "_engine_run_backward"): "the model runs a backward pass of its own",
    ("torch.nn.parallel.distributed", "forward"): "a DistributedDataParallel lies inside the model",
}
_LAZY_IMPORT = ("torch", "lazy_load_decompositions")  # Of vmap, which in older releases reads PyTorch's source.
_CHECKPOINT = "torch.utils.checkpoint"  # It notes the generator's state, to draw the same numbers again.
_NUMEL = torch._C._VariableFunctions.numel
_SWITCH = re.compile(r"_?(get|is)_\w+|_cuda_getDevice")
# Switches that need no guard, because base/modes.py already keeps calls apart by them.
_MODE = re.compile(r"autocast|grad_enabled|inference_mode|tracing|torch_function|functorch|default_dtype|num_threads")


class RecordingWatch(Watch):
    def __init__(self, observer: Observer, model: object, call: Call, symbolic: bool, has_varied: bool) -> None:
        """`has_varied` if sizes are known to change, so that it pays to read source files for their sake."""
        self._has_varied = has_varied
        self._stand_ins = {id(value): stand_in_for(value, self._on_use) for value in call.opaque}
        super().__init__(PYTORCH, observer.give_up, [*call.tensors, *call.objects, *self._stand_ins.values()])
        if call.carried is not None:
            self.state.carried = call.carried.names_by_owner()
        self.entries = 0  # Into the model's own `forward`.
        self._model = model
        self._forward = getattr(inspect.unwrap(getattr(type(model), "forward", len)), "__code__", None)
        self._call = call
        self._observer = observer
        self._symbolic = symbolic
        self._switches: set[Any] = set()
        self._square_roots = SquareRoots()
        self._is_running = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self._stand_ins:
            replacing([self._call.args, self._call.kwargs], lambda part: self._stand_ins.get(id(part), part), set())
        self._is_running = True
        try:
            with super().running():
                yield
            for value in filter(self.state.knows, self._call.opaque):  # The model may have compared the two.
                self._on_use(value)
        finally:
            self._is_running = False
            self._square_roots.remove()

    def with_originals(self, result: Any) -> Any:
        """After the run: puts the opaque arguments back, in the result too."""
        if not self._stand_ins:
            return result
        self._stand_ins.clear()
        return replacing([result, self._call.objects], lambda p: original_of(p) if is_stand_in(p) else p, set())[0]

    def _on_use(self, value: Any) -> None:
        if self._is_running and type(value) in (list, tuple):
            raise NeedsTexts
        if self._is_running:
            self._observer.give_up(describe_use(self._call, value))

    def length_of(self, value: Any) -> Any:
        is_sized = type(value) in PLAIN_TYPES and current.observer is not None and value.dim() > 0
        names = sys._getframe(2).f_code.co_names  # Its caller may test the result's class.
        return value.size(0) if is_sized and not ("type" in names and "int" in names) else len(value)

    def on_code(self, frame: types.FrameType) -> int:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module == Journal.__module__ or (package_of(module), name) == _LAZY_IMPORT:
            return MUTE
        if (module, name) in _UNRECORDABLE:
            self._observer.give_up(_UNRECORDABLE[module, name])
        if module in _TRANSFORMS:  # Their C++ uses sizes as they are.
            self._observer.read_layout()
        if frame.f_code is not self._forward or not frame.f_code.co_argcount:
            return super().on_code(frame)
        self.entries += frame.f_locals.get(frame.f_code.co_varnames[0]) is self._model
        return super().on_code(frame) | AGAIN

    def on_users_code(self, frame: types.FrameType) -> None:
        if self._symbolic and _compares_a_type_with_int(frame):
            raise NeedsPlainSizes("a test such as type(n) is int")
        super().on_users_code(frame)
        names, scope = frame.f_code.co_names, frame.f_globals
        for value in self._call.opaque:
            tests_its_class = "type" in names and type(value).__name__ in names
            if tests_its_class or (not BUFFER_READERS.isdisjoint(names) and type(value) not in (list, tuple)):
                self._on_use(value)
        if any(scope.get(name) is MATH for name in names):
            self.state.read_module(math, names)
        if self._symbolic:
            self._square_roots.place(scope, names)
            for name in conversions_to_shadow(frame) if self._has_varied else ():
                self._shadow(scope, name)

    def on_builtin(self, frame: types.FrameType, callee: Any) -> bool:
        if callee is _NUMEL:  # Imported by name, and so not intercepted.
            self._observer.read_layout()
        if package_of(frame.f_globals.get("__name__")) == "sol":
            return False
        if type(callee.__self__) is torch.Generator:
            if frame.f_back is None or frame.f_back.f_globals.get("__name__") != _CHECKPOINT:
                self._observer.give_up(f"the model calls {callee.__qualname__}(), whose effect cannot be recorded")
            return True
        is_switch = _SWITCH.fullmatch(callee.__name__) and not _MODE.search(callee.__name__)
        if is_switch and callee.__module__ == "torch._C" and home_of(callee) == "torch":
            self._switches.add(callee)
        return super().on_builtin(frame, callee)

    def layers_in(self, layer: Any) -> list[Any]:
        return list(torch.nn.Module.modules(layer))

    def conditions(self) -> list[Snapshot]:
        for switch in filter(_takes_no_argument, self._switches):
            self.guard_getter(switch)
        layers, unread = self.state.closed_layers(), _NOTES_OF_CALLERS - self.state.names
        return [
            without_values(each, unread)
            if each[0] == DICT and id(each[1]) in layers and unread & each[1].keys()
            else each
            for each in super().conditions()
        ] + unpatched_members()

    def guard_metadata(self, inputs: list[torch.Tensor]) -> None:
        """Guards metadata that Python can read unseen. A plan checks it only in part, and only for its inputs."""
        used, tensors = set(map(id, inputs)), list(self.state.tensors.values())
        if unused := [tensor for tensor in tensors if id(tensor) not in used]:
            self.state.guard_probe(
                lambda: [part for t in unused for part in (t.dtype, t.ndim, t.is_cpu, t.get_device())]
            )
        if "requires_grad" in self.users_names:
            self.state.guard_probe(lambda: [tensor.requires_grad for tensor in tensors])


def describe_use(call: Call, opaque: Any) -> str:
    kind = type(opaque).__name__
    return f"the model looks inside {call.name_of(opaque)}, and arguments of class {kind} cannot be guarded"


def settle(old: Any, stored: Any) -> Any:
    """For first_change: plain integers take the place of the symbolic ones that the model has stored."""
    return old if equivalent(old, pinned(stored)) else without_symbols(stored, set())


def _takes_no_argument(switch: Any) -> bool:
    try:
        return type(switch()) in (bool, int, float, str)
    except (TypeError, RuntimeError):
        return False


def _compares_a_type_with_int(frame: types.FrameType) -> bool:
    """As in ``type(n) is int``. Where sizes are at hand, the call of `type` may be anywhere in the function."""
    code = frame.f_code
    if "type" not in code.co_names or {"int", "float"}.isdisjoint(code.co_names):
        return False
    has_sizes = bool({"shape", "size", "numel"} & {*code.co_names}) or any(map(is_symbolic, frame.f_locals.values()))
    steps = list(dis.get_instructions(code))
    return any(
        any(later.opname in _TESTS for later in steps[position + 1 : position + 8])
        and (has_sizes or any(near.argval == "type" for near in steps[max(position - 8, 0) : position + 3]))
        for position, step in enumerate(steps)
        if step.opname == "LOAD_GLOBAL" and step.argval in ("int", "float")
    )

"""What is particular to PyTorch in watching a run: its tensors' metadata, its switches, and symbolic sizes."""

import dis
import re
import types
from typing import Any

import torch

from sol._core.guards.framework import Framework
from sol._core.guards.purity import home_of, package_of
from sol._core.guards.snapshots import DICT, Snapshot, equivalent, without_values
from sol._core.guards.watch import MUTE, Watch
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.refusals import NeedsPlainSizes
from sol.pytorch.graph.symbolic import is_symbolic, pinned

from .arguments import Call
from .interception import Observer, unpatched_members
from .results import without_symbols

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
    def __init__(self, observer: Observer, call: Call, symbolic: bool) -> None:
        super().__init__(PYTORCH, observer.give_up, [*call.tensors, *call.objects])
        self._observer = observer
        self._symbolic = symbolic
        self._switches: set[Any] = set()

    def on_code(self, frame: types.FrameType) -> int:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module == Journal.__module__ or (package_of(module), name) == _LAZY_IMPORT:
            return MUTE
        if (module, name) in _UNRECORDABLE:
            self._observer.give_up(_UNRECORDABLE[module, name])
        if module in _TRANSFORMS:  # Their C++ uses sizes as they are.
            self._observer.read_layout()
        return super().on_code(frame)

    def on_users_code(self, frame: types.FrameType) -> None:
        if self._symbolic and _compares_a_type_with_int(frame):
            raise NeedsPlainSizes(f"{frame.f_code.co_name} can tell a symbolic size from an int")
        super().on_users_code(frame)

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
    if "type" not in code.co_names or "int" not in code.co_names:
        return False
    has_sizes = bool({"shape", "size", "numel"} & {*code.co_names}) or any(map(is_symbolic, frame.f_locals.values()))
    steps = list(dis.get_instructions(code))
    return any(
        any(later.opname in _TESTS for later in steps[position + 1 : position + 8])
        and (has_sizes or any(near.argval == "type" for near in steps[max(position - 8, 0) : position + 3]))
        for position, step in enumerate(steps)
        if step.opname == "LOAD_GLOBAL" and step.argval == "int"
    )

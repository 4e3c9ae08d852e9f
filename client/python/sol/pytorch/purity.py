"""Notices a model that reaches for clocks, files or Python's random numbers, which no later call could do for it."""

import contextlib
import gc
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _native
from .interception import Observer

_OUTSIDE_WORLD = {"time", "random", "_random", "posix", "_io", "io", "_socket", "_queue"}
_THREAD_STARTS = {"start_new_thread", "start_joinable_thread"}
_TRANSFORMS = {"torch._functorch.vmap", "torch._functorch.eager_transforms"}
_UNRECORDABLE = {
    ("torch.autograd.graph", "_engine_run_backward"): "the model runs a backward pass of its own",
    ("torch.nn.parallel.distributed", "forward"): "a DistributedDataParallel lies inside the model",
}
_HARMLESS = {"fspath", "getpid", "stat", "getcwd"}
_INNOCENT_CALLERS = {"logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib"}
_LAZY_IMPORT = ("torch", "lazy_load_decompositions")  # Of vmap, which in older releases reads PyTorch's source.
_CHECKPOINT = "torch.utils.checkpoint"  # It notes the generator's state, to draw the same numbers again.
_NUMEL = torch._C._VariableFunctions.numel
_CLOCKS = {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}


def package_of(name: object) -> str:
    return name.partition(".")[0] if isinstance(name, str) else ""


def _numpy_state() -> bytes:
    random = sys.modules.get("numpy.random")
    return b"" if random is None else repr(random.get_state()[2:]).encode() + random.get_state()[1].tobytes()


def _has_effects(callee: Any) -> bool:
    home = callee.__module__ or type(callee.__self__).__module__
    outside = home in _OUTSIDE_WORLD and callee.__name__ not in _HARMLESS
    outside = outside or callee.__name__ in _THREAD_STARTS
    return outside or callee is print or callee.__qualname__ in _CLOCKS or type(callee.__self__) is torch.Generator


def _is_excused(frame: types.FrameType | None) -> bool:
    """Logging, warnings, imports and SOL's own journal may do as they like."""
    while frame is not None and (name := frame.f_globals.get("__name__")) != f"{__package__}.recording":
        if package_of(name) in _INNOCENT_CALLERS or name == f"{__package__}.journal":
            return True
        if (package_of(name), frame.f_code.co_name) == _LAZY_IMPORT:
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def watching(on_code: Callable[[types.FrameType], None], observer: Observer) -> Iterator[None]:
    """Also reports each piece of code, when it is first about to run."""

    def on_python(frame: types.FrameType) -> None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _UNRECORDABLE:
            observer.give_up(_UNRECORDABLE[frame.f_globals["__name__"], frame.f_code.co_name])
        if frame.f_globals.get("__name__") in _TRANSFORMS:  # Their C++ uses sizes as they are.
            observer.read_layout()
        on_code(frame)

    def on_builtin(frame: types.FrameType, callee: Any) -> bool:
        """Whether to report this one again."""
        if callee is _NUMEL:  # Imported by name, and so not intercepted.
            observer.read_layout()
        if not _has_effects(callee):
            return False
        if _is_excused(frame) or (frame.f_back and frame.f_back.f_globals.get("__name__") == _CHECKPOINT):
            return True
        observer.give_up(f"the model calls {callee.__qualname__}(), whose effect cannot be recorded")
        return False

    previous: Any = sys.getprofile()
    numpy_state = _numpy_state()
    collecting = gc.isenabled()
    gc.disable()  # The finalizers of unrelated garbage would pass for the model's own code.
    _native.watch_calls(on_python, on_builtin)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile
            previous.enable()
        if collecting:
            gc.enable()
    if numpy_state != _numpy_state():
        observer.give_up("the model draws random numbers from NumPy")

"""sol.onnx.install: puts SOL under libraries that make their own ONNX Runtime sessions.

It changes the methods of ONNX Runtime's classes, and leaves the classes themselves in place. So it reaches every name
for them and every subclass, whenever those were made. An object with the attribute `_sol` is SOL's.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from sol._core.choices import environment_switch
from sol.onnx import runtime

from . import errors
from .binding import IOBinding
from .session import InferenceSession

_Method = Callable[..., Any]

_undo: list[Callable[[], object]] = []


def install() -> None:
    """From now on, onnxruntime.InferenceSession makes sessions that SOL runs. Those that exist stay as they are.

    Without ONNX Runtime, ``import onnxruntime`` gives sol.onnx. Under SOL_DISABLE, an installed one is left alone.
    """
    if _undo:
        return
    if not runtime.is_installed():
        package = sys.modules["sol.onnx"]
        _alias("onnxruntime", package)
        _alias("onnxruntime.capi", package)
        _alias("onnxruntime.capi.onnxruntime_pybind11_state", errors)
    elif not environment_switch("SOL_DISABLE"):
        _lend_methods()
        theirs = runtime.classes().InferenceSession
        _undo.append(functools.partial(setattr, theirs, "__init__", theirs.__init__))
        theirs.__init__ = _constructor(theirs.__init__, InferenceSession.__init__, lambda *args, **kwargs: True)


def uninstall() -> None:
    """Later sessions are ONNX Runtime's again. Those that SOL runs keep working."""
    while _undo:
        _undo.pop()()


def _alias(name: str, module: Any) -> None:
    sys.modules[name] = module
    _undo.append(functools.partial(sys.modules.pop, name, None))


@functools.cache
def _lend_methods() -> None:
    """This is never undone, since the sessions that SOL runs outlive `uninstall`."""
    for ours in (InferenceSession, IOBinding):
        theirs = getattr(runtime.classes(), ours.__name__)
        for name, method in vars(ours).items():
            if not name.startswith("_") and hasattr(theirs, name):
                setattr(theirs, name, _either(method, getattr(theirs, name)))
    binding = runtime.classes().IOBinding
    binding.__init__ = _constructor(binding.__init__, IOBinding.__init__, lambda session: hasattr(session, "_sol"))


def _constructor(theirs: _Method, ours: _Method, is_for_sol: Callable[..., bool]) -> _Method:
    """`is_for_sol` takes the constructor's arguments."""

    @functools.wraps(theirs)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        (ours if is_for_sol(*args, **kwargs) else theirs)(self, *args, **kwargs)

    vars(construct)["_sol_original"] = theirs
    return construct


def _either(ours: _Method, theirs: _Method) -> _Method:
    @functools.wraps(theirs)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if "_sol" in self.__dict__ else theirs)(self, *args, **kwargs)

    return method

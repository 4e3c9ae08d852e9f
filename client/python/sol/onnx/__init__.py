"""ONNX models, and ONNX Runtime's Python interface for them: ``import sol.onnx as ort``.

The model is read in C++, so neither the onnx package nor ONNX Runtime is needed. The names here are imported on first
use, because they import ONNX Runtime where that is installed.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .sessions.binding import IOBinding as IOBinding
    from .sessions.errors import *  # noqa: F403
    from .sessions.header import ModelMetadata as ModelMetadata
    from .sessions.header import NodeArg as NodeArg
    from .sessions.installation import install as install
    from .sessions.installation import uninstall as uninstall
    from .sessions.interface import *  # noqa: F403
    from .sessions.providers import get_available_providers as get_available_providers
    from .sessions.providers import get_device as get_device
    from .sessions.session import InferenceSession as InferenceSession

_NAMES_BY_MODULE = {
    "binding": "IOBinding",
    "errors": "EPFail Fail InvalidArgument InvalidGraph InvalidProtobuf NoSuchFile NotImplemented RuntimeException",
    "header": "ModelMetadata NodeArg",
    "installation": "install uninstall",
    "interface": "ExecutionMode ExecutionOrder GraphOptimizationLevel OrtValue RunOptions SessionOptions __version__ "
    "disable_telemetry_events enable_telemetry_events set_default_logger_severity set_default_logger_verbosity",
    "providers": "get_available_providers get_device",
    "session": "InferenceSession",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sol.onnx' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f".sessions.{_MODULES[name]}", __name__), name))


def __dir__() -> list[str]:
    return sorted(_MODULES)

"""The classes and functions that go with a session: ONNX Runtime's own where that is installed, and otherwise SOL's."""

import importlib
from typing import TYPE_CHECKING

from sol.onnx import runtime

from .options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from .values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

__version__ = "1.32.0"  # The release of ONNX Runtime whose interface this follows.


def _without_effect(*_: int) -> None:
    """SOL has no telemetry, and SOL_LOG sets the level of its messages."""


disable_telemetry_events = enable_telemetry_events = _without_effect
set_default_logger_severity = set_default_logger_verbosity = _without_effect

if not TYPE_CHECKING and runtime.is_installed():
    _theirs = vars(importlib.import_module("onnxruntime"))
    globals().update({name: _theirs[name] for name in __all__ if name in _theirs})

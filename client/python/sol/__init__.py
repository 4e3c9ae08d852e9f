"""SOL makes neural networks run faster, and compiles each one once per machine: ``model = sol.optimize(model)``."""

import importlib
from typing import TYPE_CHECKING, Any

from . import autotune, cache, device
from ._calibrate import calibrate
from ._core.config import config
from ._core.seed import set_seed
from ._core.stats import stats
from ._deploy import Method, deploy
from ._determinism import Determinism
from ._explain import explain
from ._inventory import devices, plugins
from ._load import load
from ._native import Error
from ._native import version as __version__
from ._optimize import optimize

if TYPE_CHECKING:
    from . import onnx as onnx
    from . import pytorch as pytorch
    from . import tensorflow as tensorflow

compile = optimize

__all__ = [
    "Determinism",
    "Error",
    "Method",
    "__version__",
    "autotune",
    "cache",
    "calibrate",
    "compile",
    "config",
    "deploy",
    "device",
    "devices",
    "explain",
    "load",
    "optimize",
    "plugins",
    "set_seed",
    "stats",
]


def __getattr__(name: str) -> Any:
    """Imports an adapter on first use, because an adapter imports its framework."""
    if name not in ("onnx", "pytorch", "tensorflow"):
        raise AttributeError(f"module 'sol' has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)

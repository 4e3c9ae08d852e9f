"""Finds a framework's adapter. An adapter imports its framework, so each is loaded on first use."""

import importlib

from sol import _native

from ._core import log, pytorch_releases
from ._core.adapter import Adapter
from ._core.config import config


def adapter_for(framework: str) -> Adapter:
    if framework == "pytorch" and (reason := _obstacle_to_pytorch()):
        raise _native.Error(reason)
    package = "tensorflow" if framework == "keras" else framework
    adapter: Adapter = importlib.import_module(f"sol.{package}.adapter").adapter
    return adapter


def pytorch_is_unusable() -> bool:
    """Whether models must stay unoptimized. It warns once per process, or raises with `strict`."""
    if (reason := _obstacle_to_pytorch()) is None:
        return False
    if config["strict"]:
        raise _native.Error(reason)
    log.warn_once(f"every model runs in PyTorch, unchanged: {reason}")
    return True


def _obstacle_to_pytorch() -> str | None:
    """Why the adapter cannot work at all with the release that is installed."""
    if reason := pytorch_releases.too_old():
        return reason
    try:
        from sol.pytorch import adapter  # noqa: F401
        from sol.pytorch.base import modes

        modes.obstacle(), modes.current_mode(), modes.determinism()  # Each call needs these.
    except (ImportError, AttributeError, TypeError) as error:
        return f"SOL does not work with PyTorch {pytorch_releases.version()}: {error!r}"
    return None

"""The releases of PyTorch that SOL supports. The adapter uses parts that PyTorch does not keep stable.

This lies outside the adapter, which an unsupported release may be unable to import.
"""

import importlib

from . import _log, _native
from ._config import config

OLDEST = (2, 6)
NEWEST = (2, 16)


def _version() -> str:
    return str(importlib.import_module("torch").__version__)


def release() -> tuple[int, int]:
    major, minor = _version().split(".")[:2]
    return int(major), int(minor)


def _text(numbers: tuple[int, int]) -> str:
    return f"{numbers[0]}.{numbers[1]}"


def if_untried(reason: str) -> str:
    """Adds the likely cause to an unexpected failure."""
    if release() <= NEWEST:
        return reason
    return f"{reason}; SOL has been tried with PyTorch {_text(OLDEST)} to {_text(NEWEST)}, and this is {_version()}"


def _obstacle() -> str | None:
    """Why the adapter cannot work at all."""
    if release() < OLDEST:
        return f"SOL needs PyTorch {_text(OLDEST)} or later, and this is {_version()}"
    try:
        from .pytorch import modes, wrappers  # noqa: F401

        modes.obstacle(), modes.current_mode(), modes.determinism()  # Each call needs these.
    except (ImportError, AttributeError, TypeError) as error:
        return f"SOL does not work with PyTorch {_version()}: {error!r}"
    return None


def require_support() -> None:
    """For what PyTorch cannot do in SOL's place, such as a deployment."""
    if reason := _obstacle():
        raise _native.Error(reason)


def leaves_models_unchanged() -> bool:
    """Whether SOL cannot use this PyTorch. It says so once in a process, or with `strict` it raises."""
    if (reason := _obstacle()) is None:
        return False
    if config["strict"]:
        raise _native.Error(reason)
    _log.warn_once(f"every model runs in PyTorch, unchanged: {reason}")
    return True

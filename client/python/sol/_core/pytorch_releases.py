"""The releases of PyTorch that SOL supports. The adapter uses parts that PyTorch does not keep stable.

This lies outside the adapter, which an unsupported release may be unable to import.
"""

import importlib

OLDEST = (2, 6)
NEWEST = (2, 16)


def version() -> str:
    return str(importlib.import_module("torch").__version__)


def release() -> tuple[int, int]:
    major, minor = version().split(".")[:2]
    return int(major), int(minor)


def _text(numbers: tuple[int, int]) -> str:
    return f"{numbers[0]}.{numbers[1]}"


def if_untried(reason: str) -> str:
    """Appends a note to an unexpected failure if this PyTorch is newer than any that SOL was tested with."""
    if release() <= NEWEST:
        return reason
    return f"{reason}; SOL has been tried with PyTorch {_text(OLDEST)} to {_text(NEWEST)}, and this is {version()}"


def too_old() -> str | None:
    return f"SOL needs PyTorch {_text(OLDEST)} or later, and this is {version()}" if release() < OLDEST else None

"""The releases of PyTorch that SOL has been tested with. The recorder uses parts that PyTorch does not keep stable."""

import torch

_TRIED = ("2.14", "2.15", "2.16")


def if_untried(reason: str) -> str:
    """Adds the likely cause to an unexpected failure."""
    if ".".join(torch.__version__.split(".")[:2]) in _TRIED:
        return reason
    return f"{reason}; SOL has been tried with PyTorch {_TRIED[0]} to {_TRIED[-1]}, and this is {torch.__version__}"

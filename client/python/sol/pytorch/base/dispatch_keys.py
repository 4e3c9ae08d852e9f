"""Turns the layers of PyTorch's dispatcher back on that are off inside the recorder."""

from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

# The autocast dtype for each device type on which autocast is on.
Autocast = dict[str, torch.dtype]

AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA, "xpu": DispatchKey.AutocastXPU}
_VERSIONS = DispatchKeySet(DispatchKey.ADInplaceOrView)
_AUTOGRAD = (
    DispatchKeySet(DispatchKey.AutogradFunctionality)
    | DispatchKeySet(DispatchKey.AutogradOther)
    | DispatchKeySet(DispatchKey.AutogradNestedTensor)
)
_LAZY_SIGNS = DispatchKeySet(DispatchKey.Conjugate) | DispatchKeySet(DispatchKey.Negative)


def current_autocast() -> Autocast:
    return {kind: torch.get_autocast_dtype(kind) for kind in AUTOCAST_KEYS if torch.is_autocast_enabled(kind)}


def autocast_of_caller() -> Autocast:
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        return current_autocast()


def as_if_unobserved(autocast: Autocast, *layers: DispatchKeySet) -> Any:
    """Re-enables the dispatch keys that a dispatch mode excludes, and that an operator's inner calls rely on."""
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_SIGNS
    for layer in (*layers, *(DispatchKeySet(AUTOCAST_KEYS[kind]) for kind in autocast)):
        excluded -= layer
    included = torch._C._dispatch_tls_local_include_set()
    return torch._C._ForceDispatchKeyGuard(included, excluded)


def as_in_pytorch(autocast: Autocast, autograd: bool = True) -> Any:
    """Turns autograd back on while an operator runs. It is otherwise off, so the recorder sees operators whole."""
    return as_if_unobserved(autocast, _VERSIONS, *([_AUTOGRAD] if autograd and torch.is_grad_enabled() else []))

"""Maps ONNX Runtime's execution providers to SOL's devices."""

import warnings
from collections.abc import Sequence
from typing import Any

from sol import _native
from sol._core.config import Placement
from sol._core.devices import local_placement
from sol._core.program.runner import Mode
from sol._determinism import Determinism

Providers = dict[str, dict[str, str]]  # Each one's options, in the order of preference.

CPU = "CPUExecutionProvider"
_FAMILIES = {
    "CUDAExecutionProvider": "nvidia",
    "TensorrtExecutionProvider": "nvidia",
    "ROCMExecutionProvider": "amd",
    "MIGraphXExecutionProvider": "amd",
}


def _placement(provider: str, index: int = 0) -> Placement | None:
    try:
        return local_placement(_FAMILIES[provider], index) if provider in _FAMILIES else None
    except _native.Error:
        return None


def get_available_providers() -> list[str]:
    return [*(name for name in ("CUDAExecutionProvider", "ROCMExecutionProvider") if _placement(name)), CPU]


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def requested(providers: Sequence[Any] | None, provider_options: Sequence[dict[Any, Any]] | None) -> Providers:
    """From names, from pairs of a name and its options, or from two lists."""
    if providers is None:
        return {}
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError(f"providers takes a list, not {providers!r:.80}")
    pairs: list[Any]
    if provider_options is None:
        pairs = [(each, {}) if isinstance(each, str) else each for each in providers]
    elif isinstance(provider_options, Sequence) and len(provider_options) == len(providers):
        pairs = list(zip(providers, provider_options, strict=True))
    else:
        raise ValueError("provider_options takes a list with one dict for each provider")
    found: Providers = {}
    for pair in pairs:
        match pair:
            case (str() as name, dict() as options):
                found.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise ValueError(f"a provider is a name, or a name with a dict of options, not {pair!r:.80}")
    return found


def chosen(wanted: Providers, options: Any) -> tuple[Providers, Mode]:
    """The providers in use, and how SOL runs for them and for those session options."""
    flags = Mode().determinism
    if options is not None and options.use_deterministic_compute:
        flags &= ~Determinism.Conv_NonDeterministic
    threads, on_cpu = 0 if options is None else max(options.intra_op_num_threads, 0), {CPU: wanted.get(CPU, {})}
    for name, own in wanted.items():
        if name == CPU:
            break
        if (placement := _placement(name, int(own.get("device_id", 0)))) is not None:
            flags &= ~Determinism.Conv_TF32 if own.get("use_tf32") in ("0", "False") else flags
            return {name: own} | on_cpu, Mode(threads, flags, placement)
        warnings.warn(
            f"SOL has no device for the provider {name!r}, and goes on to the next, or to the CPU", stacklevel=2
        )
    return on_cpu, Mode(threads, flags)

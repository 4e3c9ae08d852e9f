"""Where PyTorch's releases or devices disagree about an operator: at a kink, a tie, a zero or NaN.

The plugin has one convention, and a flag on a call in the trace chooses the other. SOL finds out which flags are due by
asking this PyTorch for the value in question, which holds for a vendor's or a nightly build too.
"""

import functools
import math
import threading
from collections.abc import Callable

import torch

from sol.pytorch.base.refusals import Unsupported

from .graph import Step

# On the CPU, the last few elements of a tensor may follow another convention than the vectors before them.
_ELEMENTS = 64

Probe = Callable[[torch.device], bool]


def _filled(value: float, device: torch.device) -> torch.Tensor:
    return torch.full((_ELEMENTS,), value, dtype=torch.float32, device=device, requires_grad=True)


def _slope(function: Callable[..., torch.Tensor], device: torch.device, *point: float) -> float:
    """The derivative by the first argument. It calls the node directly, as autograd's engine would start threads."""
    result = function(*(_filled(value, device) for value in point))
    with torch.no_grad():  # Some nodes have another formula for a pass that is differentiated in turn.
        gradients = result.grad_fn(torch.ones_like(result))  # type: ignore[misc, operator]
    return float((gradients[0] if isinstance(gradients, tuple) else gradients).detach()[0])


def _has_slope(slope: float, function: Callable[..., torch.Tensor], *point: float) -> Probe:
    return lambda device: _slope(function, device, *point) == slope


_CLAMP = {
    "slope_at_number_bound": _has_slope(1, lambda x: x.clamp(0, 1), 0),
    "slope_at_tensor_bound": _has_slope(1, torch.clamp, 0, 0, 1),
}
_FMAX = {"first_wins_ties": _has_slope(1, torch.fmax, 0, 0)}
_ATAN2: dict[str, Probe] = {"nan_at_origin": lambda device: math.isnan(_slope(torch.atan2, device, 0, 0))}
# The flags of each operator, by its name without the underscore of an in-place form.
_OF_GRADIENTS: dict[str, dict[str, Probe]] = {
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), _CLAMP),
    **dict.fromkeys(("fmax", "fmin"), _FMAX),
    **dict.fromkeys(("atan2", "arctan2"), _ATAN2),
    **{
        name: {"slope_at_nan": _has_slope(1, getattr(torch.nn.functional, name), math.nan)}
        for name in ("hardtanh", "relu6", "hardshrink", "softshrink")
    },
    "logit": {"flat_at_nan": _has_slope(0, lambda x: x.logit(0.25), math.nan)},
    "hardswish": {
        "curved_at_low_kink": _has_slope(-0.5, torch.nn.functional.hardswish, -3),
        "curved_at_high_kink": _has_slope(1.5, torch.nn.functional.hardswish, 3),
    },
}
_OF_VALUES: dict[str, dict[str, Probe]] = {
    "angle": {"zero_has_no_sign": lambda device: float(_filled(-0.0, device).detach().angle()[0]) == 0},
}


@functools.cache
def _holds(probe: Probe, device: torch.device) -> bool:
    """Runs a probe in a new thread, which has none of the caller's modes, such as inference mode."""
    answers: list[bool] = []
    thread = threading.Thread(target=lambda: answers.append(probe(device)))
    thread.start()
    thread.join()
    if not answers:
        raise Unsupported("PyTorch has failed to show how it treats one of the model's operators at a kink")
    return answers[0]


def flags_for(step: Step, gpu: torch.device | None) -> dict[str, bool]:
    name = step.schema.name.removeprefix("aten::").removesuffix("_")
    probes = _OF_VALUES.get(name) or (_OF_GRADIENTS.get(name, {}) if step.tracked else {})
    return {flag: True for flag, probe in probes.items() if _holds(probe, gpu or torch.device("cpu"))}

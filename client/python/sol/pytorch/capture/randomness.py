"""Decides how dropout and similar operators are recorded: with SOL's random numbers, or with PyTorch's."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from sol.pytorch.base.tensors import obstacle_in
from sol.pytorch.graph import draws

from .libraries import ATTENTION

_DROPOUTS = {"aten::dropout": None, "aten::dropout_": None, "aten::feature_dropout": 2, "aten::feature_dropout_": 2}
NAMES = frozenset({*_DROPOUTS, ATTENTION, "aten::bernoulli_"})


class Host(Protocol):
    """What this module needs of the Recorder."""

    @property
    def keeps_idle_dropout(self) -> bool:
        """Whether a rate of 0 is recorded like any other, so that a sweep which includes it shares one plan."""

    def call_own(self, function: Callable[..., torch.Tensor], named: dict[str, Any]) -> torch.Tensor: ...
    def call_for_draws(self, function: Callable[[], torch.Tensor]) -> torch.Tensor: ...
    def is_outside(self, tensor: torch.Tensor) -> bool: ...


def _is_plain(tensor: torch.Tensor) -> bool:
    return obstacle_in(tensor) is None and tensor.is_floating_point() and tensor.numel() > 0


def _rate_of(name: str, named: dict[str, Any]) -> float | None:
    """None if the call is to be recorded as it is."""
    tensor = next(iter(named.values()))
    rate = named.get("dropout_p", 0.0) if name == ATTENTION else named.get("p", 0.5)
    usable = _is_plain(tensor) and named.get("train", True) and named.get("generator") is None
    if name in _DROPOUTS and tensor.dim() < (_DROPOUTS[name] or 0):
        return None
    return rate if usable and isinstance(rate, float) and 0 <= rate <= 1 else None


def with_own_draws(host: Host, name: str, named: dict[str, Any]) -> torch.Tensor | None:
    if (rate := _rate_of(name, named)) is None:
        return None
    tensor = next(iter(named.values()))
    if name == "aten::bernoulli_":
        return host.call_own(draws.flip_coins_, {"self": tensor, "chance": rate})
    in_place = name.endswith("_")
    if not rate and not (
        host.keeps_idle_dropout and torch.is_grad_enabled() and not (in_place and host.is_outside(tensor))
    ):
        return None
    if name == ATTENTION:
        return host.call_own(draws.attend, {"dropout_p": rate, **named})
    arguments = {"self": tensor, "rate": rate, "dimensions": _DROPOUTS[name] or tensor.dim()}
    return host.call_own(draws.drop_ if in_place else draws.drop, arguments)


def with_pytorchs_draws(host: Host, name: str, named: dict[str, Any]) -> torch.Tensor | None:
    """Lets PyTorch draw the mask, by dropout on a tensor of ones. That draws just what the call itself would."""
    if name == "aten::bernoulli_" or not (rate := _rate_of(name, named)):
        return None
    tensor = next(iter(named.values()))
    if name == ATTENTION:
        if named["key"].dim() != tensor.dim() or any(
            a > b for a, b in zip(named["key"].shape[:-2], tensor.shape, strict=False)
        ):
            return None
        factors = host.call_for_draws(
            lambda: torch.dropout(tensor.new_ones((*tensor.shape[:-1], named["key"].shape[-2])), rate, True)
        )
        return host.call_own(draws.attend, {n: v for n, v in named.items() if n != "dropout_p"} | {"factors": factors})

    def drop() -> torch.Tensor:
        ones = torch.ones_like(tensor)
        # On a GPU, dropout draws otherwise when it is in place.
        plain = torch.dropout_ if name.endswith("_") and not ones.is_cpu else torch.dropout
        factors = (torch.feature_dropout if _DROPOUTS[name] else plain)(ones, rate, True)
        dropped: torch.Tensor = tensor.mul_(factors) if name.endswith("_") else tensor * factors
        return dropped

    return host.call_for_draws(drop)

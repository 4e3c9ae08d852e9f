"""Operators that draw from SOL's counter-based generator, in place of PyTorch's own.

Each takes one key from PyTorch's generator, and so follows its seed and its saved states. These versions give the same
numbers as ir/library/random.cpp. They run while a call is recorded, so that verification has something to compare with.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from sol.pytorch.base.modes import is_capturing

from .schemas import own_schema

_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
_DRAWS_AT_ONCE = {True: 2**17, False: 2**25}  # By whether they are on the CPU, where they should fit the cache.


def draw_keys(count: int) -> tuple[torch.Tensor, ...]:
    return torch.empty(count, dtype=torch.int64, device="cpu").random_().unbind()


def draw_keys_on(zeros: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """A key for each of these zeros on a GPU. The keys get there as a kernel's arguments, so the host does not wait."""
    if is_capturing():  # Each replay needs new ones. Pairs align them.
        return zeros[0].new_empty(len(zeros), 2).random_()[:, 0].unbind()
    return torch._foreach_add(zeros, torch.empty(len(zeros), dtype=torch.int64, device="cpu").random_().tolist())


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def _shifted(bits: torch.Tensor, count: int) -> torch.Tensor:
    return (bits >> count).bitwise_and_(2 ** (32 - count) - 1)


def _hashed(bits: torch.Tensor) -> torch.Tensor:
    for shift, factor in _ROUNDS:
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(_signed(factor))
    return bits


def _draws(chance: float, shape: Sequence[int], like: torch.Tensor, random_key: torch.Tensor | None) -> torch.Tensor:
    """Bernoulli draws: 1 with probability `chance`, and otherwise 0."""
    key = int(draw_keys(1)[0] if random_key is None else random_key)
    bound = math.ceil(float(torch.scalar_tensor(chance, dtype=torch.float32)) * 2**24)
    draws = torch.empty(math.prod(shape), dtype=like.dtype, device=like.device)
    for start in range(0, len(draws), at_once := _DRAWS_AT_ONCE[like.is_cpu]):
        part = draws[start : start + at_once]
        bits = _hashed(torch.arange(len(part), dtype=torch.int32, device=like.device).add_(_signed(key + start)))
        part.copy_(_shifted(_hashed(bits.bitwise_xor_(_signed(key >> 32))), 8) < bound)
    return draws.view(shape)


def _factors(rate: float, shape: Sequence[int], like: torch.Tensor, random_key: torch.Tensor | None) -> torch.Tensor:
    return _draws(rate, shape, like, random_key).logical_not_().div_(1 - rate or 1)


def _factors_for(tensor: torch.Tensor, rate: float, dimensions: int, random_key: torch.Tensor | None) -> torch.Tensor:
    shape = [size if axis < dimensions else 1 for axis, size in enumerate(tensor.shape)]
    return _factors(rate, shape, tensor, random_key)


def drop(self: torch.Tensor, rate: float, dimensions: int, random_key: torch.Tensor | None = None) -> torch.Tensor:
    """Dropout whose mask varies along the first `dimensions` only, and is broadcast along the rest."""
    return self * _factors_for(self, rate, dimensions, random_key) if rate else self.view_as(self)


def drop_(self: torch.Tensor, rate: float, dimensions: int, random_key: torch.Tensor | None = None) -> torch.Tensor:
    return self.mul_(_factors_for(self, rate, dimensions, random_key)) if rate else self


def flip_coins_(self: torch.Tensor, chance: float, random_key: torch.Tensor | None = None) -> torch.Tensor:
    return self.copy_(_draws(chance, self.shape, self, random_key))


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    factors: torch.Tensor | None = None,
    random_key: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    """scaled_dot_product_attention, with a rate of dropout or with a factor for each weight."""
    if factors is None and not dropout_p:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -math.inf)
    mixed, weights = torch.ops.aten._scaled_dot_product_attention_math(query, key, value, attn_mask, **options)
    if factors is None:
        factors = _factors(dropout_p, (*mixed.shape[:-1], key.shape[-2]), weights, random_key)
    if options.get("enable_gqa"):
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    return (weights * factors) @ value  # type: ignore[no-any-return]


SCHEMAS = {
    drop: own_schema("sol::drop", rate="rate"),
    drop_: own_schema("sol::drop_", rate="rate", written=("self",)),
    flip_coins_: own_schema("sol::flip_coins_", rate="chance", written=("self",)),
    attend: own_schema("sol::scaled_dot_product_attention", rate="dropout_p"),
}


def draws_key(rate: str | None, arguments: dict[str, Any]) -> bool:
    """Dropout with a rate of 0 leaves PyTorch's generator alone, as it does in PyTorch."""
    return rate == "chance" or bool(rate and arguments.get(rate))

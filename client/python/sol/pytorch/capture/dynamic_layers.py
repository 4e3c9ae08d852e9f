"""torch.ao's dynamically quantized linear layers, whose weights lie packed in an object that no plan can read."""

import weakref
from typing import Any

import torch

from sol.pytorch.graph.schemas import Schema

NAME = "quantized::linear_dynamic"
SCHEMA = Schema("sol::dynamic_linear", translated=True)

# The objects never change, so all recordings share one copy of each.
_unpacked: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def weights_of(packed: Any) -> dict[str, torch.Tensor]:
    """The codes as `weight`, and their `scale`, with any `zero_point` and `bias`."""
    if (codes := _unpacked.get(hash(packed))) is None:
        weight, bias = torch.ops.quantized.linear_unpack(packed)
        if weight.qscheme() == torch.per_tensor_affine:
            scale, zero = (torch.tensor([x], device="cpu") for x in (weight.q_scale(), weight.q_zero_point()))
        else:
            scale, zero = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        others = {"scale": scale.float()} | ({"zero_point": zero.to(torch.int8)} if zero.any() else {})
        codes = _unpacked[hash(packed)] = weight.int_repr()
        vars(codes).update(packed=packed, others=others if bias is None else others | {"bias": bias.detach()})
    return {"weight": codes, **vars(codes)["others"]}


def linear(input: torch.Tensor, weight: torch.Tensor, reduce_range: bool, **_others: torch.Tensor) -> torch.Tensor:
    """The call in PyTorch, given what the plugin gets."""
    packed = next(vars(codes)["packed"] for codes in _unpacked.values() if codes.data_ptr() == weight.data_ptr())
    result: torch.Tensor = torch.ops.quantized.linear_dynamic(input, packed, reduce_range)
    return result

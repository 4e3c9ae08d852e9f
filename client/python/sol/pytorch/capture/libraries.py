"""Which fused kernel PyTorch takes for an attention, and whether a plan may call it."""

import functools
import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sol.pytorch.base.dispatch_keys import Autocast
from sol.pytorch.base.tensors import obstacle_in
from sol.pytorch.graph.graph import Graph, Node

ATTENTION = "aten::scaled_dot_product_attention"

_FLASH, _EFFICIENT, _CUDNN = (
    kernel.value for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
)
_HEAD_MULTIPLE = 8  # PyTorch pads other heads before it calls a kernel.
_STATISTICS_MULTIPLE = 32  # The memory-efficient kernel rounds the rows of its statistics up to this, except on ROCm.
_LOWEST_FLOAT16 = -65504.0


def attention_kernel(graph: Graph, named: dict[str, Any], autocast: Autocast) -> dict[str, Any] | None:
    """The plugin's arguments for the fused kernel that PyTorch would run. None if the plan is not to call one."""
    given = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    device = given["query"].device
    if device.type == "xpu" or any(obstacle_in(t) or t.device != device or not t.numel() for t in given.values()):
        return None
    if (dtype := autocast.get(device.type)) is not None:
        given = {n: t.to(dtype) if t.is_floating_point() and t.itemsize < 8 else t for n, t in given.items()}
    heads = [given[name] for name in ("query", "key", "value")]
    if graph.libraries_on(None if device.type == "cpu" else device) not in (
        "all",
        str(heads[0].dtype)[len("torch.") :],
    ):
        return None
    if any(t.dim() != 4 or t.dtype != heads[0].dtype or (t.is_cuda and t.shape[-1] % _HEAD_MULTIPLE) for t in heads):
        return None
    if any(type(named.get(name) or 0.0) is not float for name in ("scale", "dropout_p")):
        return None
    arguments: dict[str, Any] = named | given
    try:
        kernel = torch._fused_sdp_choice(**arguments)
    except RuntimeError:  # The call itself will say what is wrong with it.
        return None
    if kernel not in (_FLASH, _EFFICIENT, _CUDNN):
        return None
    extras: dict[str, Any] = {"kernel": kernel}
    if kernel == _EFFICIENT and not torch.version.hip:
        extras["query_multiple"] = _STATISTICS_MULTIPLE
    if kernel == _CUDNN and "attn_mask" in given and given["attn_mask"].dtype == torch.bool:
        extras |= {"hidden_score": _LOWEST_FLOAT16} if _cudnn_hides_softly(device) else {}
    return extras


@functools.cache
def _cudnn_hides_softly(device: torch.device) -> bool:
    """Whether this release gives cuDNN a finite score for hidden keys, so that a row of only such sees them all."""
    ones = torch.ones(1, 1, 64, 64, dtype=torch.bfloat16, device=device)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        mixed = torch.nn.functional.scaled_dot_product_attention(ones, ones, ones, ones.logical_not())
    return math.isclose(float(mixed[0, 0, 0, 0]), 1, abs_tol=0.1)


def draws_in_order(graph: Graph, operands: list[Node | None]) -> bool:
    """Whether a call with these operands has to run after the last library call that has drawn random numbers.

    A plan may reorder calls that do not depend on each other, and they would then get each other's numbers.
    """
    last = max((position for position, step in enumerate(graph.steps) if step.draws_in_library), default=None)
    if last is None:
        return True
    reached = set(graph.steps[last].results)
    for step in graph.steps[last + 1 :]:
        if not reached.isdisjoint(step.operands):
            reached.update(step.results)
    return not reached.isdisjoint(operands)

"""Counts the kernels that Inductor schedules for a bfloat16 training step on the CPU, and makes none of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Work:
    launches: int = 0
    bytes: int = 0


class _Scheduled(BaseException):
    """Ends a compile once its kernels are known."""


def _blank(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)


def work_of_step(model: torch.nn.Module, inputs: list[torch.Tensor]) -> Work:
    from torch._inductor import compile_fx, config

    work = Work()

    def count(nodes: list[Any]) -> list[Any]:
        own = [node for node in nodes if not node.is_extern() and "Nop" not in type(node).__name__]
        work.launches += len(own)
        work.bytes += sum(node.get_read_write_buffers_sizes() for node in own)
        raise _Scheduled

    def schedule(graph: torch.fx.GraphModule, examples: list[Any], **options: Any) -> Callable[[list[Any]], Any]:
        results = [getattr(node, "meta", {}).get("val") for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]
        try:
            with config.patch(_post_fusion_custom_pass=count):
                compile_fx.compile_fx_inner(graph, examples, **options)
        except _Scheduled:
            pass

        def run(_arguments: list[Any]) -> Any:
            return list(map(_blank, results))

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Any:
        return compile_fx.compile_fx(graph, examples, inner_compile=schedule)  # type: ignore[arg-type]

    with config.patch(force_disable_caches=True):
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.compile(model, backend=backend)(*inputs)
        torch.autograd.grad(loss, list(model.parameters()))
    return work

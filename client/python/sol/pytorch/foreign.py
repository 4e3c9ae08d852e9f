"""Another framework's model as a PyTorch module."""

from typing import Any

import numpy as np
import torch

from sol._core.program.source import ForeignCall, Outcome, Source, unique_names
from sol._core.seed import draw_key
from sol._core.trees import flatten, rebuild

from .conversion import array_of, tensor_of


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, made: list[Outcome], device: torch.device, *given: torch.Tensor) -> Any:
        outcome = made.pop()
        context.pull = outcome.backward
        context.save_for_backward(*given)  # So that PyTorch notices when one is overwritten.
        context.set_materialize_grads(False)
        results = tuple(tensor_of(x).to(device) for x in outcome.results)
        context.mark_non_differentiable(*[x for x in results if not x.is_floating_point()])
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        given = context.saved_tensors
        stays = torch._C._autograd._get_current_graph_task_keep_graph()
        found = context.pull([None if x is None else array_of(x) for x in cotangents], stays)
        return None, None, *[None if x is None else tensor_of(x).to(of) for x, of in zip(found, given, strict=False)]


class Module(torch.nn.Module):
    """It starts in evaluation mode, as a call in the other frameworks does."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        weights = source.weights()
        taken = dir(self)
        self._names = unique_names([*taken, *[weight.name for weight in weights]])[len(taken) :]
        for name, (_, array, trainable) in zip(self._names, weights, strict=True):
            tensor = tensor_of(array.copy())
            if trainable and tensor.is_floating_point():
                self.register_parameter(name, torch.nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        self._source = source
        self.eval()

    def _sol_explain(self) -> Any:
        return self._source.explain()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        found, form = flatten((args, kwargs), lambda x: isinstance(x, (torch.Tensor, np.ndarray)))
        inputs = [x if isinstance(x, torch.Tensor) else tensor_of(x) for x in found]
        weights = [getattr(self, name) for name in self._names]
        given = inputs + weights
        wanted = [x.requires_grad for x in given] if torch.is_grad_enabled() else []
        arrays = list(map(array_of, given))
        call = ForeignCall(form, arrays[: len(inputs)], arrays[len(inputs) :], self.training, wanted, draw_key())
        outcome = self._source.run(call)
        for position, value in outcome.updates.items():
            weights[position].data = tensor_of(value).to(weights[position].device)  # The backward pass has the old one.
        device = given[0].device if given else torch.device("cpu")
        if outcome.backward is None:
            return rebuild(outcome.form, [tensor_of(x).to(device) for x in outcome.results])
        return rebuild(outcome.form, _Differentiated.apply([outcome], device, *given))

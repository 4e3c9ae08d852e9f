"""A PyTorch model as other frameworks see it. A copy of it runs on the weights that each call gives."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

import torch

from sol._core.explanation import Explanation
from sol._core.options import Options
from sol._core.program.arrays import Array
from sol._core.program.source import ForeignCall, Outcome, Source, Weight
from sol._core.trees import flatten, rebuild

from .conversion import array_of, tensor_of
from .dispatch.explanation import explanation_of
from .wrappers import dispatcher_in, original_of, wrap


class PyTorchSource(Source):
    def __init__(self, model: Any, options: Options) -> None:
        model = original_of(model)
        self.name = getattr(model, "__name__", type(model).__name__)
        self._module = copy.deepcopy(model).cpu() if isinstance(model, torch.nn.Module) else torch.nn.Module()
        self._fast = wrap(self._module if isinstance(model, torch.nn.Module) else model, (), {}, options)
        original_of(self._fast)  # The user has not got it, and so needs no reminder to call it.
        self._parameters = dict(self._module.named_parameters())
        self._buffers = list(dict(self._module.named_buffers()))
        # A part that has been put in evaluation mode by itself stays in it.
        self._modes = [(part, part.training or not self._module.training) for part in self._module.modules()]
        self._dtype = next((p.dtype for p in self._parameters.values() if p.is_floating_point()), None)
        self._trainable = [p.requires_grad for p in self._parameters.values()]
        self._lock = threading.Lock()

    def weights(self) -> list[Weight]:
        named = zip(self._parameters.items(), self._trainable, strict=True)
        return [Weight(name, array_of(p), trainable) for (name, p), trainable in named] + [
            Weight(name, array_of(self._module.get_buffer(name)), False) for name in self._buffers
        ]

    def run(self, call: ForeignCall) -> Outcome:
        parameters = list(self._parameters.values())
        first = len(parameters)
        with self._lock, torch.random.fork_rng([]), torch.set_grad_enabled(any(call.wanted)):
            torch.default_generator.manual_seed(call.seed)
            for part, trains in self._modes:
                part.training = trains and call.training
            buffers = [self._module.get_buffer(name) for name in self._buffers]
            for parameter, array in zip(parameters, call.weights, strict=False):
                parameter.data = tensor_of(array)
            for buffer, array in zip(buffers, call.weights[first:], strict=True):
                buffer.data = tensor_of(array.copy())
            inputs = [tensor_of(x.copy()) for x in call.inputs]
            leaves = [x.to(self._dtype) if self._dtype and x.is_floating_point() else x for x in inputs] + parameters
            for leaf, wanted in zip(leaves, call.wanted, strict=False):
                leaf.requires_grad_(wanted)
            versions = [buffer._version for buffer in buffers]
            args, kwargs = rebuild(call.form, leaves)
            results, form = flatten(self._fast(*args, **kwargs), lambda x: isinstance(x, torch.Tensor))
            # Batch norm writes to its statistics without raising their version counters.
            now = [self._module.get_buffer(name) for name in self._buffers]
            changed = [
                call.training or a is not b or a._version != v for a, b, v in zip(buffers, now, versions, strict=True)
            ]
            updates = {first + i: array_of(buffer).copy() for i, buffer in enumerate(now) if changed[i]}

        def pull(cotangents: Sequence[Array | None], stays: bool) -> list[Array | None]:
            pairs = [
                (y, tensor_of(g)) for y, g in zip(results, cotangents, strict=True) if g is not None and y.requires_grad
            ]
            chosen = [i for i, wanted in enumerate(call.wanted[: len(leaves)]) if wanted and pairs]
            found: list[Array | None] = [None] * len(call.wanted)
            if chosen:
                outputs, given = zip(*pairs, strict=True)
                made = torch.autograd.grad(outputs, [leaves[i] for i in chosen], given, stays, allow_unused=True)
                for i, gradient in zip(chosen, made, strict=True):
                    found[i] = None if gradient is None else array_of(gradient.to_dense())
            return found

        return Outcome(form, list(map(array_of, results)), pull if any(call.wanted) else None, updates)

    def explain(self) -> Explanation:
        dispatcher = dispatcher_in(self._fast)
        return Explanation(self.name, [], [], {}) if dispatcher is None else explanation_of(dispatcher)

"""Writes down the ATen calls of one run of a model, in the trace format that docs/formats.md describes."""

import functools
import json
import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .interception import observing
from .symbolic import Guards, Size, SizeNode, expression_of, is_symbolic, plain
from .tensors import Unsupported, describe, is_dense, memory_order

_TRACE_VERSION = 1
# These show in the result itself, which the trace describes.
_IMPLIED = {
    "device",
    "dtype",
    "layout",
    "memory_format",
    "pin_memory",
    "non_blocking",
    "copy",
    "cudnn_enable",
    "cudnn_enabled",
}
_VALUE_READS = {"aten::is_nonzero", "aten::item", "aten::_local_scalar_dense"}
_RUNNING_STATISTICS = {"running_mean", "running_var"}


class NeedsAutograd(BaseException):
    """Ends a recording, which runs below autograd. It is no Exception, so that the model does not catch it."""


@functools.cache
def _schema(func: Any) -> tuple[str, list[str], list[str]]:
    """An operator's name, its arguments' names, and those of the arguments that it writes."""
    arguments = func._schema.arguments
    written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    return func._schema.name, [a.name for a in arguments], written


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [item for item in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(item, torch.Tensor)]


def _storage_of(tensor: torch.Tensor) -> int:
    return torch._C.TensorBase.untyped_storage(tensor)._cdata if tensor.layout == torch.strided else 0


class Recorder(TorchDispatchMode):
    """The model runs to its end whatever happens here, so its result is the framework's even after a failure."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping Dynamo means importing it, which takes longer than all the rest.

    def __init__(self, arguments: list[torch.Tensor], symbols: Mapping[tuple[int, int], int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.failure: str | None = None
        self.reachable: Mapping[int, torch.Tensor] = {}  # The tensors, by id, whose identity is guarded.
        self.inputs = list(arguments)  # Then the parameters and constants, as they turn up.
        self.sizes = [1] * (max(symbols.values(), default=-1) + 1)
        self.guards: Guards = {}
        self.reads_layout = False  # The recording holds only for inputs with these very sizes and strides.
        self.values_read = 0
        self._described: list[dict[str, Any]] = []
        self._calls: list[dict[str, Any]] = []
        # Weak, so that recording needs no more memory than running.
        self._ids: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._count = 0
        self._variable: dict[int, set[int] | None] = {}  # The dimensions that may vary; None for all.
        self._overwritten: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._outside = set(map(_storage_of, arguments))
        self._spared: set[int] = set()

        for position, tensor in enumerate(arguments):
            number = self._add_input(tensor, parameter=False)
            for (owner, axis), symbol in symbols.items():
                if owner == position:
                    self.sizes[symbol] = tensor.shape[axis]
                    self._described[-1]["shape"][axis] = ("symbol", symbol)
                    self._variable[number] = {axis, *(self._variable.get(number) or ())}

    def give_up(self, reason: str) -> None:
        self.failure = self.failure or reason

    def spared_a_copy(self, tensor: torch.Tensor) -> None:
        """At other sizes or strides there would be a copy, and a later write would reach only one of the two."""
        self._spared.add(_storage_of(tensor))

    def sizes_of(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        sizes = torch._C.TensorBase.size(tensor)
        number = self._known(tensor)
        if number is None and id(tensor) in self.reachable and self.failure is None:
            # It becomes an input even if no operator gets it, so that the plan checks the shape that was read.
            with observing(None), torch._C._DisableTorchDispatch():
                self._attempt(self._id_of, tensor)
        if number is None or number not in self._variable or self.failure is not None:
            return tuple(sizes)
        axes = self._variable[number]
        return tuple(
            Size(SizeNode(size, ("size", number, axis), self.guards)) if axes is None or axis in axes else size  # type: ignore[arg-type]
            for axis, size in enumerate(sizes)
        )

    def trace(self, outputs: list[torch.Tensor]) -> str:
        trace = {
            "version": _TRACE_VERSION,
            "symbols": self.sizes,
            "outputs": [{"id": self._id_of(tensor), "order": memory_order(tensor)} for tensor in outputs],
            "inputs": self._described,
            "calls": self._calls,
            "guards": list(self.guards),
        }
        return json.dumps(trace, separators=(",", ":"))

    def undo_writes(self) -> None:
        """Puts back what the run wrote to its arguments and buffers, so that the model can run again."""
        with torch.no_grad():
            for tensor, before in reversed(self._overwritten.values()):
                tensor.copy_(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with observing(None):
            name, names, written = _schema(func)
            named = {**dict(zip(names, args, strict=False)), **(kwargs or {})}
            if torch.is_grad_enabled() and any(t.requires_grad for v in named.values() for t in _tensors_in(v)):
                raise NeedsAutograd
            self._save_before_writing(named, [*written, *(_RUNNING_STATISTICS if named.get("training") else ())])
            call = self._attempt(self._describe_call, name, named, written)
            result = func(*plain(args), **{key: plain(value) for key, value in (kwargs or {}).items()})
            if call is not None:
                self._attempt(self._finish_call, call, result)
                if "memory_format" in named and args and result is args[0]:
                    self.spared_a_copy(result)
            return result

    def _attempt(self, step: Any, *args: Any) -> Any:
        try:
            return None if self.failure else step(*args)
        except Unsupported as reason:
            self.give_up(str(reason))
            return None

    def _save_before_writing(self, named: dict[str, Any], written: list[str]) -> None:
        for tensor in (tensor for name in written for tensor in _tensors_in(named.get(name))):
            self.reads_layout |= _storage_of(tensor) in self._spared
            outside = _storage_of(tensor) in self._outside
            if (outside or id(tensor) in self.reachable) and id(tensor) not in self._overwritten:
                self._overwritten[id(tensor)] = tensor, tensor.clone()

    def _name(self, tensor: torch.Tensor) -> int:
        self._count += 1
        self._ids[id(tensor)] = weakref.ref(tensor), self._count
        return self._count

    def _known(self, tensor: torch.Tensor) -> int | None:
        entry = self._ids.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def _add_input(self, tensor: torch.Tensor, parameter: bool) -> int:
        entry = describe(tensor)
        order = memory_order(tensor) if is_dense(tensor) else list(range(tensor.dim()))
        self._described.append({"id": self._name(tensor), **entry, "order": order, "parameter": parameter})
        if parameter:
            self.inputs.append(tensor)
        return self._count

    def _id_of(self, tensor: torch.Tensor) -> int:
        if (number := self._known(tensor)) is not None:
            return number
        if id(tensor) not in self.reachable:
            raise Unsupported("the model uses a tensor that is no argument, attribute, global or closure variable")
        number = self._add_input(tensor, parameter=True)
        self._outside.add(_storage_of(tensor))
        return number

    def _encode(self, value: Any, literal: bool) -> Any:
        if isinstance(value, torch.Tensor):
            return {"id": self._id_of(value)}
        if is_symbolic(value):
            return {"size": expression_of(value, self.guards)}
        if isinstance(value, (list, tuple)):
            return [self._encode(item, literal) for item in value]
        if isinstance(value, float) and not (literal and math.isfinite(value)):
            scalar = torch.scalar_tensor(value, dtype=torch.float64, device="cpu").float()
            return {"id": self._add_input(scalar, parameter=True)}
        return value if value is None or isinstance(value, (int, float, str)) else str(value)

    def _describe_call(self, name: str, named: dict[str, Any], written: list[str]) -> dict[str, Any]:
        call: dict[str, Any] = {"op": name}
        if name == "aten::lift_fresh":  # torch.tensor(...), made from Python values, which are guarded.
            call.update(arguments={"self": {"id": self._add_input(named["self"].clone(), parameter=True)}}, copies=True)
            return call
        # Floats are inputs, so that a sweep over one shares a plan, unless the value selects an algorithm.
        call["arguments"] = {
            key: self._encode(
                value, key == "exponent" or (key in ("p", "dropout_p") and type(value) is float and not value)
            )
            for key, value in named.items()
            if key not in _IMPLIED
        }
        if name == "aten::view" and "dtype" in named:
            raise Unsupported("aten::view: viewing a tensor as another dtype is not supported")
        if written:
            if written != list(named)[:1] or not isinstance(named[written[0]], torch.Tensor):
                raise Unsupported(f"{name}: writing to the argument {written[0]} is not supported")
            call["writes"] = self._id_of(named[written[0]])
        return call

    def _finish_call(self, call: dict[str, Any], result: Any) -> None:
        self._calls.append(call)
        if call["op"] in _VALUE_READS:
            self.values_read += 1
            call["value"] = result if isinstance(result, int) else None
            return
        varies = self._varies(call["arguments"].values())
        call["results"] = []
        for tensor in _tensors_in(result):
            entry = describe(tensor)
            call["results"].append({"id": self._name(tensor), **entry})
            if varies:
                self._variable[self._count] = None

    def _varies(self, encoded: Any) -> bool:
        return any(
            self._varies(item) if isinstance(item, list) else "size" in item or item["id"] in self._variable
            for item in encoded
            if isinstance(item, (list, dict))
        )

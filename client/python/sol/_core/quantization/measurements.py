"""Reads the further outputs of the plans that measure their layers, which docs/formats.md describes."""

import contextlib
import contextvars
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sol import _native

from .state import Key, Quantization, QuantizedLayer, key_of

_FIGURES = {"errors": 3, "ranges": 4}
_INPUTS = ("float", "int8, dynamic", "int8, static")


class Measurement(NamedTuple):
    owner: Quantization
    key: Key
    name: str
    bits: int
    scaling: int
    figures: list[Any]
    beside: Counter[Key]  # For the purpose "ranges": all of the plan's frozen float weights.


class NotFinite(_native.Error):
    """A layer cannot be quantized or calibrated."""


_receiver: contextvars.ContextVar[Callable[[Measurement], None] | None] = contextvars.ContextVar(
    "receiver", default=None
)


_shared_receivers: list[Callable[[Measurement], None]] = []


@contextlib.contextmanager
def receiving(receiver: Callable[[Measurement], None]) -> Iterator[None]:
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


@contextlib.contextmanager
def receiving_from_all_threads(receiver: Callable[[Measurement], None]) -> Iterator[None]:
    """A framework may run a call on a thread of its own, as Keras's `predict` does."""
    _shared_receivers.append(receiver)
    try:
        yield
    finally:
        _shared_receivers.remove(receiver)


def deliver(
    owner: Quantization,
    purpose: str,
    outputs: Sequence[Any],
    weights_at: Callable[[int], tuple[Any, str]],
    frozen: Iterable[Any],
) -> None:
    """`weights_at` gives one of the plan's inputs, and any name of its layer. `frozen` has its float weights."""
    if (receiver := _receiver.get() or next(iter(_shared_receivers), None)) is None:
        return
    beside = Counter(map(key_of, frozen if purpose == "ranges" else ()))
    for start in range(0, len(outputs), _FIGURES[purpose] + 1):
        tag, *figures = outputs[start : start + _FIGURES[purpose] + 1]
        position, bits, scaling, _ = tag.shape
        weights, name = weights_at(position - 1)
        name = name or f"of shape {list(weights.shape)}"
        receiver(Measurement(owner, key_of(weights), name, bits, scaling - 1, [x.tolist() for x in figures], beside))


def layers_of(measurements: Sequence[Measurement]) -> dict[tuple[Quantization, Key], QuantizedLayer]:
    """For the purpose "errors". All uses of the same weights count as one layer."""
    uses: dict[tuple[Quantization, Key], list[Measurement]] = {}
    for each in measurements:
        if math.isnan(each.figures[2]):
            raise NotFinite(f"layer {each.name} has weights that are NaN or infinite, which cannot be quantized")
        uses.setdefault((each.owner, each.key), []).append(each)
    layers = {}
    for key, own in uses.items():
        change, size = (sum(each.figures[i] for each in own if math.isfinite(sum(each.figures))) for i in (0, 1))
        last = own[-1]
        layers[key] = QuantizedLayer(
            last.name, f"int{last.bits}", _INPUTS[last.scaling], math.sqrt(change / size) if size else 0.0
        )
    return layers

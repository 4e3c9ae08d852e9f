"""What SOL knows about the quantized layers of one optimized model."""

import array
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from sol._core import log
from sol._core.config import config

# Identifies a layer by its weights' values, which a copy of the model, another plan and a deployment all have too.
Key = tuple[tuple[int, ...], bytes]
_SAMPLES = 127


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else plural}"


def key_of(weights: Any) -> Key:
    """For any framework's tensor."""
    shape = tuple(weights.shape)
    step = math.prod(shape) // _SAMPLES | 1
    return shape, array.array("d", weights.reshape(-1)[::step].tolist()).tobytes()


@dataclass
class Statistics:
    """Of each channel of a layer's input."""

    lowest: list[float]
    highest: list[float]
    mean: list[float]
    mean_square: list[float]
    batches: int = 1

    def add(self, other: "Statistics") -> None:
        """Tied weights may be read along either dimension. Only their first use is calibrated."""
        if len(other.mean) != len(self.mean):
            return
        self.batches += 1
        self.lowest = list(map(min, self.lowest, other.lowest))
        self.highest = list(map(max, self.highest, other.highest))
        for own, new in ((self.mean, other.mean), (self.mean_square, other.mean_square)):
            own[:] = [old + (x - old) / self.batches for old, x in zip(own, new, strict=True)]

    def rows(self) -> list[list[float]]:
        """The table that a plan takes."""
        return [self.lowest, self.highest, self.mean, self.mean_square]


@dataclass(frozen=True)
class QuantizedLayer:
    name: str
    weights: str  # "int8" or "int4".
    inputs: str  # "float", "int8, dynamic" or "int8, static".
    error: float  # Of its output, if it alone were quantized: the norm of the change, over the output's norm.


@dataclass(frozen=True)
class QuantizationReport:
    """From the first call of a model's latest plan."""

    name: str
    precision: str
    errors: list[float]  # As a layer's, for each result that is a float.
    layers: list[QuantizedLayer]

    def summary(self) -> str:
        if not self.layers:
            return f"{self.name} has no layers with frozen float weights that {self.precision} would apply to"
        counts = sorted(Counter(layer.weights for layer in self.layers).items())
        text = f"{self.name} has " + " and ".join(f"{counted(count, 'layer')} in {kind}" for kind, count in counts)
        if len(self.errors) == 1:
            text += f", and its result is {self.errors[0]:.2%} from the float model's"
        elif self.errors:
            first, most = self.errors[0], max(self.errors[1:])
            text += f", and its first result is {first:.2%} from the float model's, and the others up to {most:.2%}"
        worst = max(self.layers, key=lambda layer: layer.error)
        return f"{text}; layer {worst.name} changes most, by {worst.error:.2%}"

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"layer": each.name, "weights": each.weights, "inputs": each.inputs, "error": f"{each.error:.2%}"}
            for each in sorted(self.layers, key=lambda layer: -layer.error)
        ]


@dataclass
class Calibration:
    statistics: dict[Key, Statistics] = field(default_factory=dict)
    keep_bits: set[tuple[str, Key]] = field(default_factory=set)  # With the precision under which they suffer.
    weights: Counter[Key] = field(default_factory=Counter)  # All that the model had, such as its biases too.

    def of(self, weights: Any, precision: str) -> tuple[Statistics, bool] | None:
        """The layer's statistics, and whether it keeps more bits."""
        if len(weights.shape) < 2 or (found := self.statistics.get(key := key_of(weights))) is None:
            return None
        return found, (precision, key) in self.keep_bits


@dataclass(eq=False)
class Quantization:
    calibration: Calibration | None = None
    reports: dict[object, QuantizationReport] = field(default_factory=dict)  # By the layers that each covers.

    def check(self, name: str, weights: Iterable[Any]) -> bool:
        """Drops the calibration if one of a plan's float weights has changed, which moves all later layers' ranges.

        Returns whether it has stayed. A weight that it has not seen counts as changed if one of its shape is missing.
        """
        if (calibration := self.calibration) is None:
            return True
        keys, known = Counter(map(key_of, weights)), calibration.weights
        if {shape for shape, _ in keys.keys() - known.keys()}.isdisjoint(shape for shape, _ in known - keys):
            return True
        log.warn(
            f"the weights of {name} have changed since sol.calibrate, so it runs uncalibrated until you call that again"
        )
        self.calibration = None
        config.retire_quantized_plans()
        return False

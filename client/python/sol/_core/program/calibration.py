"""Ties the statistics and the measurements of quantized layers to a program's stored weights."""

from typing import Any

import numpy as np

from sol import _native
from sol._core.precision import Precision
from sol._core.quantization.measurements import deliver
from sol._core.quantization.state import Quantization

from .arrays import Array, is_float, received


def _float_weights(program: _native.Program) -> dict[int, Array]:
    arrays = {position: received(stored.array) for position, stored in enumerate(program.stored)}
    return {position: x for position, x in arrays.items() if is_float(x.dtype)}


def calibrated(program: _native.Program, owner: Quantization, precision: Precision) -> _native.Program:
    if not precision.quantizes or precision.purpose == "ranges" or (calibration := owner.calibration) is None:
        return program
    weights = _float_weights(program)
    if not precision.measures and not owner.check(program.name, weights.values()):
        return program
    found = {position: calibration.of(x, precision.dtype) for position, x in weights.items()}
    return program.calibrated([(i, np.array(each[0].rows(), np.float32), each[1]) for i, each in found.items() if each])


def deliver_from(
    program: _native.Program, owner: Quantization, purpose: str, positions: list[int], outputs: list[Any]
) -> None:
    """`positions` has each of the plan's inputs' position among the stored tensors."""
    stored = program.stored

    def weights_at(position: int) -> tuple[Array, str]:
        return received((each := stored[positions[position]]).array), each.name

    deliver(owner, purpose, list(map(received, outputs)), weights_at, _float_weights(program).values())

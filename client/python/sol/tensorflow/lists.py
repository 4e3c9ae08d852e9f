"""Translates TensorFlow's TensorList operations into a program's built-in steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sol._core.program.builder import Builder

from .protos import type_name


class Use(NamedTuple):
    builder: Builder
    node: Any
    operands: list[int]
    name: str

    def step(self, op: str, count: int | list[int], **attributes: Any) -> int:
        operands = self.operands[:count] if isinstance(count, int) else count
        return self.builder.add(op, operands, attributes, name=self.name)[0]


def _stack(use: Use) -> int:
    shape = use.builder.constants.get(use.operands[1])
    if shape is None or shape.ndim != 1 or (shape < 0).any():
        return use.step("sol.join", 1)
    return use.step("sol.join", 1, dtype=type_name(use.node.attr["element_dtype"].type), shape=shape.tolist())


def _set(use: Use) -> int:
    attributes = use.node.attr
    return use.step(
        "sol.set",
        3,
        grows="resize_if_index_out_of_bounds" in attributes and attributes["resize_if_index_out_of_bounds"].b,
    )


STEPS: dict[str, Callable[[Use], int]] = {
    "EmptyTensorList": lambda use: use.step("sol.list", 0),
    "TensorListReserve": lambda use: use.step("sol.reserve", use.operands[1:]),
    "TensorListFromTensor": lambda use: use.step("sol.split", 1),
    "TensorListGetItem": lambda use: use.step("sol.get", 2),
    "TensorListSetItem": _set,
    "TensorListPushBack": lambda use: use.step("sol.insert", 2),
    "TensorListStack": _stack,
    "TensorListLength": lambda use: use.step("Cast", [use.step("sol.length", 1)], dtype="i32"),
}

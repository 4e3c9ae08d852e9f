"""Reads what a GraphDef says of its nodes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from ..flow.arrays import NAMES, dtype_named, short_name
from ..flow.refusals import Unsupported

# They say nothing of the result, or what the operands say too.
_IDLE = """N num num_split seed seed2 sorted use_cudnn_on_gpu grad_a grad_b grad_x grad_y validate_indices
incompatible_shape_error Truncate"""
_RESULT_TYPES = ("DstT", "out_type", "output_type", "index_type")
_TYPED_BY_DTYPE = ("RandomUniform", "RandomStandardNormal", "StatelessRandomUniformV2", "StatelessRandomNormalV2")


@functools.cache
def definition_of(op: str) -> Any:
    if (found := op_def_registry.get(op)) is None:
        raise Unsupported(f"TensorFlow does not define {op}")
    return found


def outputs_of(node: Any) -> list[str]:
    """As a function's nodes name them."""
    names = []
    for output in definition_of(node.op).output_arg:
        count = node.attr[output.number_attr].i if output.number_attr else 1
        count = len(node.attr[output.type_list_attr].list.type) if output.type_list_attr else count
        names += [f"{node.name}:{output.name}:{i}" for i in range(count)]
    return names


def _value_of(given: Any) -> Any:
    kind = given.WhichOneof("value")
    if kind == "list":
        return [*given.list.i, *given.list.f, *map(bytes.decode, given.list.s)]
    return (
        given.s.decode(errors="replace") if kind == "s" else getattr(given, kind) if kind in ("i", "f", "b") else kind
    )


def type_name(number: int) -> str:
    return short_name(dtype_named(tf.as_dtype(number).name))


def attributes_of(node: Any) -> dict[str, Any]:
    """Those that differ from their defaults. The plugin refuses any that it does not know."""
    found = {}
    for each in definition_of(node.op).attr:
        if (
            each.name not in node.attr
            or each.name in _IDLE.split()
            or (given := node.attr[each.name]) == each.default_value
        ):
            continue
        if (each.name in _RESULT_TYPES and node.op != "Fill") or (each.name == "dtype" and node.op in _TYPED_BY_DTYPE):
            found["dtype"] = type_name(given.type)
        elif "type" not in each.type:
            found[each.name] = _value_of(given)
    return found


def foreign_type(node: Any) -> str | None:
    """One that it works on, and that no flow has."""
    for given in node.attr.values():
        if given.WhichOneof("value") == "type":
            dtype = tf.as_dtype(given.type)
            if dtype.name not in NAMES.values():
                return str(dtype.name)
    return None


def in_order(nodes: Sequence[Any]) -> Iterator[Any]:
    """Each comes after its operands, and after those that it has to wait for."""
    waiting = {node.name: node for node in nodes}
    stack = [(node.name, False) for node in reversed(nodes)]
    entered = set()
    while stack:
        name, is_ready = stack.pop()
        if is_ready:
            yield waiting[name]
        elif name in waiting and name not in entered:
            entered.add(name)
            stack.append((name, True))
            stack += [(each.lstrip("^").partition(":")[0], False) for each in waiting[name].input]

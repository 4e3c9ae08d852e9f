"""Reads what a GraphDef says of its nodes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from sol._core.program.arrays import NAMES, dtype_named, short_name
from sol._core.program.refusals import Unsupported

# Attributes that do not affect the result, or that repeat what the operands say.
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
    """The node's output names, as other nodes in a function refer to them."""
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
    """The attributes that differ from their defaults. The plugin refuses any that it does not know."""
    found = {}
    for each in definition_of(node.op).attr:
        is_idle = each.name not in node.attr or each.name in _IDLE.split()
        if is_idle or (given := node.attr[each.name]) == each.default_value:
            continue
        if (each.name in _RESULT_TYPES and node.op != "Fill") or (each.name == "dtype" and node.op in _TYPED_BY_DTYPE):
            found["dtype"] = type_name(given.type)
        elif "type" not in each.type:
            found[each.name] = _value_of(given)
    return found


def foreign_type(node: Any) -> str | None:
    """The name of a dtype that the node uses and that programs lack, if there is one."""
    for given in node.attr.values():
        if given.WhichOneof("value") == "type":
            dtype = tf.as_dtype(given.type)
            if dtype.name not in NAMES.values():
                return str(dtype.name)
    return None


def in_order(nodes: Sequence[Any]) -> Iterator[Any]:
    """The nodes in topological order, including control dependencies."""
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

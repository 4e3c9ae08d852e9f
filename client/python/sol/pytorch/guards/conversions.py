"""Lets int() and float() keep a size symbolic. Python would turn the result of `__int__` into a plain number.

Their shadows are not the classes themselves, as ``dtype=int`` or ``type(n) is int`` would show, and every thread sees
them. So they go only into modules whose source does nothing with the name but call it or give it to `isinstance`.
"""

import ast
import functools
import linecache
import types
from typing import Any

from sol._core.guards.shadows import OPTIONAL_SHADOWS
from sol.pytorch.graph.symbolic import is_symbolic, node_of, number_of

_SOURCES_OF_SIZES = frozenset({"shape", "size", "numel", "len"})


class _Conversion(type):
    plain: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not is_symbolic(args[0]) or not (node := node_of(args[0])).guards.follows_floats:
            return cls.plain(*args, **kwargs)
        node.guards.has_floats = True
        return number_of(node.trunc("int()") if cls.plain is int else node.sym_float())

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.plain)


OPTIONAL_SHADOWS.update({kind.__name__: _Conversion(kind.__name__, (), {"plain": kind}) for kind in (int, float)})


def _harmless_uses(node: ast.AST) -> list[Any]:
    """The parts of the node that may be a shadow."""
    if isinstance(node, ast.Call):
        is_test = isinstance(node.func, ast.Name) and node.func.id == "isinstance" and len(node.args) == 2
        return [node.func, *(getattr(node.args[1], "elts", node.args[1:]) if is_test else ())]
    annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
    return list(ast.walk(annotation)) if annotation else []


@functools.lru_cache(256)
def _only_called_in(file: str) -> frozenset[str]:
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError):
        return frozenset()
    harmless = {use for node in nodes for use in _harmless_uses(node)}
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id in ("int", "float")]
    return frozenset({name.id for name in names} - {name.id for name in names if name not in harmless})


def conversions_to_shadow(frame: types.FrameType) -> frozenset[str]:
    """For code that is about to run, and that may have sizes at hand."""
    code = frame.f_code
    wanted = frozenset(OPTIONAL_SHADOWS.keys() & code.co_names)
    if not wanted or code.co_filename != frame.f_globals.get("__file__"):
        return frozenset()
    has_sizes = not _SOURCES_OF_SIZES.isdisjoint(code.co_names) or any(map(is_symbolic, frame.f_locals.values()))
    return wanted & _only_called_in(code.co_filename) if has_sizes else frozenset()

"""Takes the tensors out of nested lists, tuples and dicts, and puts others in their places."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

# A tree's structure: None for a tensor, (type, value) for another leaf, and (type, keys, forms) for a container.
Form = tuple[Any, ...] | None


def flatten(tree: Any, is_tensor: Callable[[Any], bool]) -> tuple[list[Any], Form]:
    tensors: list[Any] = []
    return tensors, _form_of(tree, is_tensor, tensors)


def _form_of(tree: Any, is_tensor: Callable[[Any], bool], tensors: list[Any]) -> Form:
    if is_tensor(tree):
        tensors.append(tree)
        return None
    if isinstance(tree, (list, tuple)):
        kind = type(tree) if hasattr(tree, "_make") else list if isinstance(tree, list) else tuple
        return kind, None, tuple([_form_of(part, is_tensor, tensors) for part in tree])
    if isinstance(tree, Mapping):
        return dict, tuple(tree), tuple([_form_of(part, is_tensor, tensors) for part in tree.values()])
    return type(tree), tree


def rebuild(form: Form, tensors: Iterable[Any]) -> Any:
    return _tree_of(form, iter(tensors))


def _tree_of(form: Form, tensors: Iterator[Any]) -> Any:
    if form is None:
        return next(tensors)
    if len(form) == 2:
        return form[1]
    kind, keys, forms = form
    parts = [_tree_of(part, tensors) for part in forms]
    if kind is dict:
        return dict(zip(keys, parts, strict=True))
    return kind._make(parts) if hasattr(kind, "_make") else kind(parts)

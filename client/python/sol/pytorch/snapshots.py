"""Pieces of Python's state as they were at some time. sol._native checks whether they still hold."""

import contextlib
from typing import Any

import torch

from .. import _native
from .symbolic import pinned

# A snapshot is (kind, target, items), where the items are:
DICT = 0  # all of a dict's keys and values, alternating;
ITEM = 1  # one key of a dict, and its value if it had one;
LIST = 2  # all of a list's elements;
CELL = 3  # a closure cell's value, if it had one;
PROBE = 4  # what iterating over the result of calling the target gave;
CLASS = 5  # the target's class;
FUNCTION = 6  # a function's code, defaults and keyword defaults.
Snapshot = tuple[int, Any, tuple[Any, ...]]


def _entries(snapshot: Snapshot) -> tuple[dict[Any, Any], list[Any]]:
    """Of a dict or a list: the values that it had, and the keys that it has."""
    kind, target, items = snapshot
    if kind == LIST:
        return dict(enumerate(items)), list(range(len(target)))
    if kind in (DICT, ITEM):
        keys = list(target) if kind == DICT else [key for key in items[:1] if key in target]
        return dict(zip(items[::2], items[1::2], strict=False)), keys
    return {}, []


def _equivalent(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or type(a) not in (list, tuple, torch.Size):
        return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))
    return len(a) == len(b) and all(map(_equivalent, a, b))


def first_change(snapshots: list[Snapshot]) -> str | None:
    """Names a change that a recorded run has made.

    First it puts plain integers where the model has stored symbolic ones, and puts back a list that the model has
    replaced by an equal one.
    """
    changes = []
    for snapshot in [] if _native.snapshots_hold(snapshots) else snapshots:
        if _native.snapshots_hold([snapshot]):
            continue
        target, (before, keys), changed = snapshot[1], _entries(snapshot), []
        for key in keys:
            value = pinned(target[key])
            if key in before and _equivalent(before[key], value):
                value = before[key]
            else:
                changed.append(key)
            if value is not target[key]:
                with contextlib.suppress(KeyError, TypeError):
                    target[key] = value
        if not _native.snapshots_hold([snapshot]):
            changes.append(next((f"{key!r:.60}" for key in changed if type(key) is str), "a container or a variable"))
    return changes[0] if changes else None

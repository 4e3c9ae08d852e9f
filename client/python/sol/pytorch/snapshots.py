"""Pieces of Python's state as they were at some time. sol._native checks whether they still hold."""

from typing import Any

import torch

from .. import _native
from .results import without_symbols
from .symbolic import pinned

# A snapshot is (kind, target, items), where the items are:
DICT = 0  # all of a dict's keys and values, alternating;
ITEM = 1  # one key of a dict, and its value if it had one;
LIST = 2  # all of a list's elements;
CELL = 3  # a closure cell's value, if it had one;
PROBE = 4  # what iterating over the result of calling the target gave;
CLASS = 5  # the target's class;
FUNCTION = 6  # a function's code, defaults and keyword defaults;
MEMBERS = 7  # all of a class's own names and values, alternating.
Snapshot = tuple[int, Any, tuple[Any, ...]]

_ABSENT = object()


def _broken(snapshots: list[Snapshot]) -> list[Snapshot]:
    return [] if _native.snapshots_hold(snapshots) else [s for s in snapshots if not _native.snapshots_hold([s])]


def _entries(snapshot: Snapshot) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """What the target held, and what it holds. Both are empty for a kind that cannot be written."""
    kind, target, items = snapshot
    if kind in (LIST, CELL):
        now = target if kind == LIST else [] if _native.snapshots_hold([(CELL, target, ())]) else [target.cell_contents]
        return dict(enumerate(items)), dict(enumerate(now))
    if kind not in (DICT, ITEM, MEMBERS):
        return {}, {}
    table = dict(vars(target)) if kind == MEMBERS else dict(dict.items(target))
    before = dict(zip(items[::2], items[1::2], strict=False))
    return before, {key: table[key] for key in items[:1] if key in table} if kind == ITEM else table


def _write(snapshot: Snapshot, key: Any, value: Any) -> None:
    kind, target, _ = snapshot
    if kind in (CELL, MEMBERS):
        name = "cell_contents" if kind == CELL else key
        delattr(target, name) if value is _ABSENT else setattr(target, name, value)
    elif value is _ABSENT:
        del target[key]
    elif kind == LIST:
        target[key : key + 1] = [value]
    else:
        target[key] = value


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
    for snapshot in _broken(snapshots):
        (before, now), names = _entries(snapshot), []
        without_symbols(list(snapshot[1]()) if snapshot[0] == PROBE else None, set())
        for key, stored in now.items():
            if stored is not (old := before.get(key, _ABSENT)):
                value = old if _equivalent(old, pinned(stored)) else without_symbols(stored, set())
                names += [f"{key!r:.60}"] if value is not old and type(key) is str else []
                if value is not stored:
                    _write(snapshot, key, value)
        if not _native.snapshots_hold([snapshot]):
            changes.append(names[0] if names else "a container or a variable")
    return changes[0] if changes else None


def can_be_restored(snapshots: list[Snapshot]) -> bool:
    return not any(kind in (PROBE, CLASS, FUNCTION) for kind, _, _ in _broken(snapshots))


def restore(snapshots: list[Snapshot]) -> None:
    """Takes back a run's changes: all of them or, if some lie in C or are changes of class, none."""
    for snapshot in _broken(snapshots) if can_be_restored(snapshots) else ():
        before, now = _entries(snapshot)
        for key in [key for key in reversed(now) if key not in before]:
            _write(snapshot, key, _ABSENT)
        for key, value in before.items():
            if now.get(key, _ABSENT) is not value:
                _write(snapshot, key, value)

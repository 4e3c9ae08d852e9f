"""Pieces of Python's state as they were at some time. sol._native checks whether they still hold."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from sol import _native

# A snapshot is (kind, target, items). Each kind's comment says what its items are.
DICT = 0  # All of a dict's keys and values, alternating, with ANY for a value that does not count.
ITEM = 1  # One key of a dict, and its value if it had one.
LIST = 2  # All of a list's elements.
CELL = 3  # A closure cell's value, if it had one.
PROBE = 4  # The items of the iterable that calling the target returned.
CLASS = 5  # The target's class.
FUNCTION = 6  # A function's code, defaults and keyword defaults.
MEMBERS = 7  # All of a class's own names and values, alternating.
UNLESS = 8  # Another snapshot, which counts only while the target, a list, is empty.
Snapshot = tuple[int, Any, tuple[Any, ...]]

ANY = NotImplemented
ABSENT = object()


class Probe(functools.partial[Iterable[Any]]):
    """The target of a PROBE that can put its items back."""

    write: Callable[..., object]  # It takes the partial's arguments, and then the items.


def of_dict(target: dict[Any, Any], unread: Collection[Any] = ()) -> Snapshot:
    """The keys in `unread` have to stay, and may have any value."""
    if unread:
        pairs = ((key, ANY if key in unread else value) for key, value in dict.items(target))
        return DICT, target, tuple(itertools.chain(*pairs))
    return DICT, target, tuple(itertools.chain(*dict.items(target))) if target else ()


def without_values(snapshot: Snapshot, keys: Collection[str]) -> Snapshot:
    """A DICT snapshot in which those keys have to stay, and may have any value."""
    kind, target, items = snapshot
    pairs = ((key, ANY if key in keys else value) for key, value in zip(items[::2], items[1::2], strict=True))
    return kind, target, tuple(itertools.chain(*pairs))


def of_item(target: dict[Any, Any], key: Any) -> Snapshot:
    return ITEM, target, (key, target[key]) if key in target else (key,)


def of_members(kind: type) -> Snapshot:
    return MEMBERS, kind, tuple(itertools.chain(*vars(kind).items()))


def of_probe(probe: Callable[[], Iterable[Any]]) -> Snapshot:
    return PROBE, probe, tuple(probe())


def _broken(snapshots: list[Snapshot]) -> list[Snapshot]:
    return [] if _native.snapshots_hold(snapshots) else [s for s in snapshots if not _native.snapshots_hold([s])]


def _entries(snapshot: Snapshot) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """What the target held, and what it holds. Both are empty for a kind that is not written entry by entry."""
    kind, target, items = snapshot
    if kind in (LIST, CELL):
        now = target if kind == LIST else [] if _native.snapshots_hold([(CELL, target, ())]) else [target.cell_contents]
        return dict(enumerate(items)), dict(enumerate(now))
    if kind not in (DICT, ITEM, MEMBERS):
        return {}, {}
    table = dict(vars(target)) if kind == MEMBERS else dict(dict.items(target))
    pairs = zip(items[::2], items[1::2], strict=False)
    before = {key: table.get(key) if value is ANY else value for key, value in pairs}
    return before, {key: table[key] for key in items[:1] if key in table} if kind == ITEM else table


def changed_keys(snapshot: Snapshot) -> list[Any]:
    before, now = _entries(snapshot)
    return [key for key in before.keys() | now.keys() if before.get(key, ABSENT) is not now.get(key, ABSENT)]


def renewed(snapshot: Snapshot) -> Snapshot:
    """A fresh snapshot of a DICT snapshot's target, with the same keys unread."""
    _, target, items = snapshot
    return of_dict(target, {key for key, value in zip(items[::2], items[1::2], strict=True) if value is ANY})


def _write(snapshot: Snapshot, key: Any, value: Any) -> None:
    kind, target, _ = snapshot
    if kind in (CELL, MEMBERS):
        name = "cell_contents" if kind == CELL else key
        if value is ABSENT:
            delattr(target, name)
        else:
            setattr(target, name, value)
    elif value is ABSENT:
        del target[key]
    elif kind == LIST:
        target[key : key + 1] = [value]
    else:
        target[key] = value


def equivalent(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or not (type(a) is list or isinstance(a, tuple)):
        return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))
    return len(a) == len(b) and all(map(equivalent, a, b))


def _old_if_equivalent(old: Any, new: Any) -> Any:
    return old if equivalent(old, new) else new


def first_change(snapshots: list[Snapshot], settle: Callable[[Any, Any], Any] = _old_if_equivalent) -> str | None:
    """Names a change that a recorded run has made.

    First, each value that the run has stored gives way to ``settle(old, new)``. By default that puts back a list which
    the model has replaced by an equal one.
    """
    changes: list[str | Snapshot] = []
    for snapshot in _broken(snapshots):
        if snapshot[0] == DICT:
            _settle_keys(snapshot, settle)
        (before, now), names = _entries(snapshot), []
        if snapshot[0] == PROBE:
            _settle_probe(snapshot[1], settle)
        for key, stored in now.items():
            if stored is not (old := before.get(key, ABSENT)):
                value = settle(old, stored)
                names += [f"{key!r:.60}"] if value is not old and type(key) is str else []
                if value is not stored:
                    _write(snapshot, key, value)
        if not _native.snapshots_hold([snapshot]):
            changes.append(names[0] if names else snapshot)
    if not changes:
        return None
    return changes[0] if isinstance(changes[0], str) else _name_of(changes[0][1], snapshots)


def _name_of(target: Any, snapshots: list[Snapshot]) -> str:
    """The name of an attribute or a global that holds it."""
    tables = (items for kind, _, items in snapshots if kind in (DICT, ITEM))
    names = (key for items in tables for key, value in zip(items[::2], items[1::2], strict=False) if value is target)
    return next((f"{name!r:.60}" for name in names if type(name) is str), "a container or a variable")


def _settle_keys(snapshot: Snapshot, settle: Callable[[Any, Any], Any]) -> None:
    table, known = snapshot[1], set(map(id, snapshot[2][::2]))
    added = {key: settle(ABSENT, key) for key in table if id(key) not in known and type(key) is not str}
    if any(settled is not key for key, settled in added.items()):
        items = [(added.get(key, key), value) for key, value in table.items()]
        table.clear()
        for key, value in items:
            table[key] = value


def _settle_probe(probe: Any, settle: Callable[[Any, Any], Any]) -> None:
    stored = list(probe())
    settled = [settle(ABSENT, item) for item in stored]
    if isinstance(probe, Probe) and any(a is not b for a, b in zip(stored, settled, strict=True)):
        probe.write(*probe.args, settled)


def can_be_restored(snapshots: list[Snapshot]) -> bool:
    return all(kind != PROBE or isinstance(target, Probe) for kind, target, _ in _broken(snapshots))


def restore(snapshots: list[Snapshot]) -> None:
    """Undoes a run's changes."""
    for snapshot in _broken(snapshots):
        kind, target, items = snapshot
        if kind == CLASS:
            target.__class__ = items[0]
        elif kind == FUNCTION:
            target.__code__, target.__defaults__, target.__kwdefaults__ = items
        elif isinstance(target, Probe):
            target.write(*target.args, items)
        else:
            _restore_entries(snapshot)


def _restore_entries(snapshot: Snapshot) -> None:
    before, now = _entries(snapshot)
    kept = [key for key in now if key in before]
    if snapshot[0] == DICT and kept != list(before)[: len(kept)]:  # Only adding them all anew gives the old order.
        for key in kept:
            _write(snapshot, key, ABSENT)
            del now[key]
    for key in [key for key in reversed(now) if key not in before]:
        _write(snapshot, key, ABSENT)
    for key, value in before.items():
        if now.get(key, ABSENT) is not value:
            _write(snapshot, key, value)

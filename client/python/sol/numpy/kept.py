"""Replaces the traced arrays that a function has stored, as in ``self.loss = loss``, with plain ones."""

import gc
from collections import deque
from collections.abc import Sequence
from typing import Any

from .lazy import Lazy

# A search scans all of Python's objects. A traced array that it misses still acts as an array nearly everywhere.
_MOST_SEARCHES = 8
_MOST_CONTAINERS = 64
_MOST_LIST_ITEMS = 64


class Keepers:
    """The containers in which one function has been seen to store arrays."""

    def __init__(self) -> None:
        self._containers: deque[Any] = deque(maxlen=_MOST_CONTAINERS)
        self._searches = 0

    def replace(self, kept: Sequence[Lazy]) -> None:
        missing = set(map(id, kept))
        for container in list(self._containers) if missing else ():
            missing -= _replace_in(container)
        if not missing or self._searches == _MOST_SEARCHES:
            return
        self._searches += 1
        for referrer in gc.get_referrers(*kept):
            container = referrer if isinstance(referrer, (dict, list)) else getattr(referrer, "__dict__", None)
            if container is not kept and isinstance(container, (dict, list)) and _replace_in(container):
                self._containers.append(container)


def _replace_in(container: dict[Any, Any] | list[Any]) -> set[int]:
    """Returns the ids of those that it has replaced. In a long list it looks only at the end."""
    keys = list(container) if isinstance(container, dict) else range(len(container))[-_MOST_LIST_ITEMS:]
    found = {
        key: x for key in keys if type(x := container[key]) is Lazy and x.place.memory is not None and x.trace.over
    }
    for key, x in found.items():
        container[key] = x.plain
    return set(map(id, found.values()))

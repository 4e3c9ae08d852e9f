"""All that has to hold for another call to do what a watched one did."""

from collections.abc import Collection, Sequence

from sol import _native

from .snapshots import DICT, Snapshot, changed_keys, renewed


class Conditions:
    """Snapshots that tolerate new, unread attributes on layers, such as Keras adds in `compile` and `fit`."""

    def __init__(
        self, snapshots: Sequence[Snapshot] = (), names: Collection[str] = (), layers: Collection[int] = ()
    ) -> None:
        """`layers` are the ids of the attribute dicts of which only these `names` have been read."""
        self._snapshots = list(snapshots)
        self._guard = _native.Guard(self._snapshots)
        self._names = frozenset(names)
        self._layers = layers

    def hold(self) -> bool:
        if self._guard.holds():
            return True
        snapshots = list(self._snapshots)
        for position, snapshot in enumerate(snapshots):
            if not _native.snapshots_hold([snapshot]):
                kind, target, _ = snapshot
                if kind != DICT or id(target) not in self._layers or not self._names.isdisjoint(changed_keys(snapshot)):
                    return False
                snapshots[position] = renewed(snapshot)
        self._snapshots, self._guard = snapshots, _native.Guard(snapshots)
        return True

"""A dispatch mode that notes which memory a run writes in place, and can undo those writes."""

from collections.abc import Collection
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from sol.pytorch.base.tensors import PLAIN_TYPES
from sol.pytorch.graph.graph import tensors_in
from sol.pytorch.graph.schemas import schema_of

_FILLS = frozenset(
    f"aten::{form.format(fill)}" for fill in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")
)
_LITERAL = "aten::lift_fresh"  # What torch.tensor(...) dispatches.


def storages_of(tensors: Any) -> list[torch.UntypedStorage]:
    plain = (t for t in tensors_in(tensors) if type(t) in PLAIN_TYPES and t.layout == torch.strided)
    return [tensor.untyped_storage() for tensor in plain]


class WriteLog(TorchDispatchMode):
    """It refers to memory weakly, so once the run's temporaries are gone, only what the model has kept is left."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping Dynamo means importing it, which takes seconds.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # For each storage that the run has made: whether it started as a constant.
        self._made: Any = WeakIdKeyDictionary()
        # For each that it has written: a copy from before the first write. None for one that it had computed.
        self._before: Any = WeakIdKeyDictionary()

    def written(self) -> list[torch.UntypedStorage]:
        return list(self._before.keys())

    def written_and_older(self) -> list[torch.UntypedStorage]:
        """Those that existed before the run."""
        return [storage for storage in self.written() if storage not in self._made]

    def has_computed(self, storage: torch.UntypedStorage) -> bool:
        """Whether the run has made it, and from something else than a constant."""
        return not self._made.get(storage, True)

    def undo(self, storages: Collection[torch.UntypedStorage]) -> None:
        for storage in storages:
            if (before := self._before.get(storage)) is not None and before.nbytes() == storage.nbytes():
                storage.copy_(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        schema = schema_of(func)
        named = {**dict(zip(schema.arguments, args, strict=False)), **kwargs}
        training = named.get("training", named.get("use_input_stats", "update" in schema.name))
        targets = schema.written + (schema.statistics if training else ())
        for storage in storages_of([named.get(name) for name in targets]):
            if storage not in self._before:
                self._before[storage] = None if self.has_computed(storage) else storage.clone()  # type: ignore[no-untyped-call]
        result = func(*args, **kwargs)
        given = [] if schema.name == _LITERAL else storages_of([*named.values()])
        for storage in storages_of(result):
            if not any(storage is other for other in given):
                self._made[storage] = schema.name in _FILLS or schema.name == _LITERAL
        return result

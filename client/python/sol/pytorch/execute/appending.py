"""Runs a plan that appends to a KV cache in place. The plan takes and gives buffers, and its caller sees tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sol import _native
from sol._core.stages import stages_in
from sol.pytorch.base.cache_tensor import Buffer, CacheTensor, Rows
from sol.pytorch.base.deferred import changing
from sol.pytorch.base.tensors import empty_on_host
from sol.pytorch.graph.caches import Cache
from sol.pytorch.graph.partition import Segment

Execute = Callable[..., list[Any] | None]

_LEAST_ROOM = 64
_ROWS_FOR_EACH_SPARE = 4


_buffer_of, _rows_of, _end_of = map(operator.attrgetter, ("buffer", "rows", "end"))


class _Claim(NamedTuple):
    rows: Rows
    buffers: list[Buffer]


class _Group:
    """The tensors that have one shape. Their buffers have one capacity, and their rows start at the same place."""

    def __init__(
        self, caches: Sequence[Cache], segment: Segment, variable: Sequence[tuple[int, int]], first: int
    ) -> None:
        """`first` is the position of its first further output."""
        self.inputs = [segment.inputs.index(cache.before) for cache in caches]
        self.outputs = [segment.outputs.index(cache.after) for cache in caches]
        self.is_coded = caches[0].is_coded
        self.scales = range(first, first + len(caches) * self.is_coded)
        self.total = self.scales.stop
        self._window = caches[0].window
        self._dtype, self._added = caches[0].before.dtype, caches[0].added
        # Sizes that may be how many rows a call adds.
        self._counts = [(i, axis) for i, axis in variable if segment.inputs[i].shape[axis] == self._added]

    def claim(self, inputs: list[Any]) -> _Claim | None:
        """The tensors, in buffers with room for this call's rows, which no other call takes. None if they differ."""
        room = max([self._added, *(inputs[position].shape[axis] for position, axis in self._counts)])
        tensors = list(map(inputs.__getitem__, self.inputs))
        with changing:
            if (claim := self._as_they_are(tensors, room) or self._in_new_buffers(tensors, room)) is not None:
                for buffer in claim.buffers:
                    buffer.end = claim.rows.capacity
        return claim

    def _as_they_are(self, tensors: list[Any], room: int) -> _Claim | None:
        if set(map(type, tensors)) != {CacheTensor}:
            return None
        first = tensors[0].rows
        end, place = first.start + first.shape[-2], (first.shape, self._dtype, first.capacity, first.start)
        for rows in set(map(_rows_of, tensors)):
            if (rows.shape, rows.dtype, rows.capacity, rows.start) != place or (
                rows.base and rows.base.values is not None
            ):
                return None
        # Rows that have been cut off may be overwritten only if nothing shows them any more.
        if set(map(_end_of, map(_buffer_of, tensors))) != {end} and not all(map(CacheTensor.owns_buffer, tensors)):
            return None
        buffers = list(map(_buffer_of, tensors))
        are_fit = len(set(buffers)) == len(buffers) and all(
            (each.scales is not None) == self.is_coded for each in buffers
        )
        return _Claim(first, buffers) if are_fit and end + room <= first.capacity else None

    def _in_new_buffers(self, tensors: list[torch.Tensor], room: int) -> _Claim | None:
        shape, device = tensors[0].shape, tensors[0].device
        if any((each.shape, each.dtype, each.device) != (shape, self._dtype, device) for each in tensors):
            return None
        needed = shape[-2] + room
        rows = Rows(tuple(shape), self._dtype, device, needed + max(needed // _ROWS_FOR_EACH_SPARE, _LEAST_ROOM))
        return _Claim(rows, [Buffer.holding(each, rows.capacity, self.is_coded) for each in tensors])

    def finish(self, claim: _Claim, outputs: list[Any] | None) -> None:
        """Puts tensors in the places of the buffers among the outputs, and frees the room that they have not used."""
        old, buffers = claim
        count = old.shape[-2] if outputs is None else outputs[self.total].shape[0]
        for buffer in buffers:
            buffer.end = old.start + count
        if outputs is None:
            return
        hidden = max(count - (self._window or count), 0)
        shape = (*old.shape[:-2], count - hidden, old.shape[-1])
        rows = Rows(shape, old.dtype, old.device, old.capacity, old.start + hidden, hidden)
        # A plan that cannot write in place has made copies.
        for position, buffer, tensor in zip(self.outputs, buffers, rows.tensors_in(buffers), strict=True):
            buffer.values, outputs[position] = outputs[position], tensor
        for position, buffer in zip(self.scales, buffers, strict=False):
            buffer.scales = outputs[position]


class Appending:
    def __init__(
        self, groups: Sequence[Sequence[Cache]], segment: Segment, variable: Sequence[tuple[int, int]]
    ) -> None:
        """`variable` has the inputs' positions and axes that are."""
        caches = {cache.before for group in groups for cache in group}
        variable = [(position, axis) for position, axis in variable if segment.inputs[position] not in caches]
        self._groups: list[_Group] = []
        self._first = first = len(segment.outputs) + len(segment.updates)  # Of the plan's further outputs.
        for group in groups:
            self._groups.append(_Group(group, segment, variable, first))
            first = self._groups[-1].total + 1
        self.inputs = {position for group in self._groups for position in group.inputs}

    def places(self, first: int) -> set[int]:
        """The positions of the inputs that say where each group's rows are, if the further ones start at `first`."""
        return {first + group.total - self._first for group in self._groups}

    def around(self, execute: Execute, executable: _native.Executable) -> Execute:
        numbers = stages_in(executable)[0].outputs
        aliases = executable.aliases
        buffers = [numbers[i] for group in self._groups for i in (*group.outputs, *group.scales)]
        shared = [(number, aliases[number]) for number in buffers if number in aliases]

        def run(inputs: list[Any], allocator: _native.Allocator, given: dict[int, Any] | None = None) -> Any:
            inputs, claimed = self.for_plan(inputs)
            outputs = None
            try:
                if len(claimed) == len(self._groups):
                    own = {output: inputs[position] for output, position in shared}
                    outputs = execute(inputs, allocator, given=own | given if given else own)
            finally:
                for group, claim in zip(self._groups, claimed, strict=False):
                    group.finish(claim, outputs)
            return outputs and outputs[: self._first]

        return run

    def for_plan(self, inputs: list[Any]) -> tuple[list[Any], list[_Claim]]:
        """The plan's inputs, as docs/formats.md has them, and a claim for each group that fits."""
        inputs, claimed = list(inputs), []
        for group in self._groups:
            if (claim := group.claim(inputs)) is None:
                break
            claimed.append(claim)
            for position, buffer in zip(group.inputs, claim.buffers, strict=True):
                inputs[position] = buffer.values
            inputs += [buffer.scales for buffer in claim.buffers] if group.is_coded else []
            inputs.append(empty_on_host((claim.rows.start + 1, claim.rows.shape[-2], 0), (0, 0, 1), torch.bool))
        return inputs, claimed

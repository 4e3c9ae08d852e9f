"""Runs a trace in TensorFlow, when SOL cannot run it yet or has to be verified."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from sol import _native
from sol._core.program.arrays import Array

from .bridge import Positions, Pull
from .reference import Reference

_MOST_DRAWS_KEPT = 4
_MOST_SEEDS_KEPT = 1024


class StandIn:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        # A call that draws random numbers may be rerun for its gradients, and has to draw the same ones. So `_seeds`
        # says whether TensorFlow has run each seed, and `_drawn` keeps the latest of those runs.
        self._seeds: dict[int, bool] = {}
        self._drawn: dict[int, tuple[list[Array], Pull]] = {}

    def has_run(self, seed: int) -> bool:
        return self._seeds.get(seed, False)

    def note(self, seed: int, has_run: bool) -> None:
        if self._reference.draws:
            _keep(self._seeds, seed, has_run, _MOST_SEEDS_KEPT)

    def run(self, inputs: list[Array], wanted: Sequence[bool], seed: int) -> tuple[list[Array], Pull | None]:
        if not self._reference.draws:
            outputs = list(map(np.array, self._reference.outputs(list(map(tf.constant, inputs)))))
            return outputs, functools.partial(self.gradients, inputs, outputs, wanted) if any(wanted) else None
        if seed not in self._seeds or not any(wanted):
            _keep(self._drawn, seed, self._taped(inputs), _MOST_DRAWS_KEPT)
            self.note(seed, has_run=True)
        if seed not in self._drawn:
            raise _native.Error("TensorFlow cannot draw the call's random numbers again for its gradients")
        return self._drawn[seed]

    def gradients(
        self,
        inputs: list[Array],
        outputs: list[Array],
        wanted: Sequence[bool],
        cotangents: Sequence[Array | None],
        stays: bool,
        stops: Positions = (),
    ) -> list[Array | None]:
        seeds = {i: x for i, x in enumerate(cotangents) if x is not None}
        given = [*inputs, *[outputs[i] for i in stops], *seeds.values()]
        found = self._reference.gradients(tuple(seeds), stops, list(map(tf.constant, given)))
        asked = [*wanted, *[True] * len(stops)]
        return [np.array(x) if is_asked and x is not None else None for x, is_asked in zip(found, asked, strict=True)]

    def _taped(self, inputs: list[Array]) -> tuple[list[Array], Pull]:
        sources = list(map(tf.constant, inputs))
        floats = {i: x for i, x in enumerate(sources) if x.dtype.is_floating}
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(floats)
            outputs = self._reference.outputs(sources)

        def pull(cotangents: Sequence[Array | None], stays: bool, stops: Positions = ()) -> list[Array | None]:
            pairs = [(y, tf.constant(seed)) for y, seed in zip(outputs, cotangents, strict=False) if seed is not None]
            found = tape.gradient([y for y, _ in pairs], floats, [seed for _, seed in pairs])
            return [None if (x := found.get(i)) is None else np.array(x) for i in range(len(sources))]

        return list(map(np.array, outputs)), pull


def _keep(table: dict[int, Any], key: int, value: Any, limit: int) -> None:
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]

"""Embeds a function of arrays in TensorFlow's computation, with the gradient connections of the original model."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from sol import _native
from sol._core.program.arrays import Array
from sol._core.seed import draw_key

from .derivatives import with_derivatives
from .host import is_recording, is_watched, on_host, spec_of

Positions = tuple[int, ...]


class Pull(Protocol):
    """As the Pullback of a program."""

    def __call__(
        self, cotangents: Sequence[Array | None], stays: bool, stops: Positions = ()
    ) -> list[Array | None]: ...


# Takes the inputs, which of them get gradients, and a seed. The same arguments must give the same results.
Run = Callable[[list[Array], Sequence[bool], int], tuple[list[Array], Pull | None]]

# A backward pass whose forward pass has been evicted runs that again.
_MOST_PASSES_KEPT = 4


class Lookup(NamedTuple):
    """A result that is rows gathered from an input. TensorFlow repeats the gather, because optimizers treat its sparse
    gradient specially.
    """

    rows: int
    table: int
    indices: int  # Among the results.


class Wiring:
    """Which results depend on what. In this base class, each depends on all inputs and on no other result.

    A backward pass goes from the results in `seeded` to its sources: the inputs, and then the results in `stops`.
    """

    def __init__(self, inputs: int, results: Sequence[Any]) -> None:
        self.inputs = inputs
        self.lookups: list[Lookup] = []
        # The results that have gradients. Each is made only from those on the levels before it.
        self.levels = [level] if (level := tuple(i for i, x in enumerate(results) if x.dtype.is_floating)) else []

    def follows(self, result: int, wanted: Sequence[bool]) -> bool:
        """Whether a tape that watches these inputs records the operation that makes the result."""
        return True

    def reach(self, seeded: Positions, stops: Positions) -> Sequence[bool]:
        """For each source, whether it gets a gradient."""
        return [True] * (self.inputs + len(stops))

    def gradients(self, seeded: Positions, stops: Positions, tensors: list[Any]) -> list[Any]:
        """The gradients as TensorFlow computes them. `tensors` are the sources and then the cotangents."""
        raise _native.Error("a model from another framework has no second derivatives in TensorFlow")


class Operation:
    def __init__(self, run: Run, specs: Sequence[Any], wiring: Wiring) -> None:
        """`specs` are those of the results."""
        self._run = run
        self._specs = [*specs, tf.TensorSpec([2], tf.int64)]
        self._wiring = wiring
        self._passes: dict[int, tuple[Sequence[bool], Pull]] = {}
        self._numbers = itertools.count()

    def apply(self, inputs: list[Any], learnable: Sequence[bool] = (), seed: Any = None) -> list[Any]:
        """`learnable` limits the inputs that a tape around a tf.function may ask for, long after this is traced."""
        wanted = (
            [is_watched(x) for x in inputs] if is_recording() and (self._wiring.levels or self._wiring.lookups) else []
        )
        extra = [] if seed is None else [seed]

        def forward(arrays: list[Array]) -> list[Array]:
            key, number = int(arrays.pop()) if extra else draw_key(), next(self._numbers)
            results, pull = self._run(arrays, wanted, key)
            if pull is not None:
                self._keep(number, wanted, pull)
            return [*results, np.array([number, key])]

        if (eager := tf.executing_eagerly()) and not any(wanted):
            return on_host(lambda arrays: forward(arrays)[:-1], inputs + extra, self._specs[:-1])
        graph = tf.compat.v1.get_default_graph()

        def asked() -> list[bool]:
            if any(wanted) and (eager or tf.compat.v1.get_default_graph() is graph):
                return wanted
            return [x.dtype.is_floating and (not learnable or learnable[i]) for i, x in enumerate(inputs)]

        *results, token = on_host(forward, inputs + extra, self._specs)
        stops: Positions = ()
        for rows, table, indices in self._wiring.lookups:
            if not eager or wanted[table]:
                results[rows] = tf.cast(tf.gather(inputs[table], results[indices]), results[rows].dtype)
                stops += (rows,)
        for whole in self._wiring.levels:
            if not (level := tuple(i for i in whole if not eager or self._wiring.follows(i, wanted))):
                continue
            sources = inputs + [results[i] for i in stops]
            gradients = functools.partial(self._gradients, token, asked, sources, stops)
            for position, result in zip(level, _tied(level, results, sources, gradients), strict=True):
                results[position] = result
            stops += level
        return results

    def _keep(self, number: int, wanted: Sequence[bool], pull: Pull) -> None:
        self._passes[number] = wanted, pull
        for old in list(self._passes)[:-_MOST_PASSES_KEPT]:
            self._passes.pop(old, None)

    def _gradients(
        self, token: Any, wants: Callable[[], list[bool]], sources: list[Any], stops: Positions, seeds: dict[int, Any]
    ) -> list[Any]:
        """`token` has the call's number and its seed, and `wants` says which inputs get gradients."""
        count, seeded = self._wiring.inputs, tuple(seeds)
        wanted, reach = wants(), self._wiring.reach(seeded, stops)
        asked = [*wanted, *[self._wiring.follows(i, wanted) for i in stops]]
        chosen = [i for i, is_reached in enumerate(reach) if is_reached and asked[i]]

        def backward(arrays: list[Array]) -> list[Array]:
            (number, key), given = arrays[0].tolist(), arrays[1 : 1 + len(sources)]
            prepared, pull = self._passes.pop(number, ((), None))
            pull = pull if prepared == wanted else self._run(given[:count], wanted, key)[1]
            stays = len(stops) > len(self._wiring.lookups)  # The levels before this one are still to come.
            if pull is not None and stays:
                self._keep(number, wanted, pull)
            cotangents = dict(zip(seeded, arrays[1 + len(sources) :], strict=True))
            padded = list(map(cotangents.get, range(len(self._specs) - 1)))
            found = pull(padded, stays, stops) if pull else [None] * len(sources)
            return [np.zeros_like(given[i]) if (x := found[i]) is None else x for i in chosen]

        def reference(tensors: list[Any]) -> list[Any]:
            found = self._wiring.gradients(seeded, stops, tensors)
            return [found[i] for i in chosen]

        operands = [*sources, *map(tf.convert_to_tensor, seeds.values())]
        made = on_host(backward, [token, *operands], [spec_of(sources[i]) for i in chosen]) if chosen else []
        if is_recording() or not tf.executing_eagerly():
            made = with_derivatives(made, operands, reference)
        return list(map(dict(zip(chosen, made, strict=True)).get, range(len(sources))))


def _tied(
    level: Positions, results: list[Any], sources: list[Any], gradients: Callable[[dict[int, Any]], list[Any]]
) -> list[Any]:
    """Gives the level's results one gradient function, which gets cotangents only for those that have been used.

    TensorFlow would give it zeros for the others. So each result passes through a step of its own, which adds a
    gradient of 1 to a marker.
    """
    own = [results[i] for i in level]
    if len(level) == 1:
        return [tf.custom_gradient(lambda *_: (own[0], lambda seed: gradients({level[0]: seed})))(*sources)]

    def pull(*seeds: Any) -> list[Any]:
        marks = [0 if mark is None else tf.get_static_value(mark) for mark in seeds[len(level) :]]
        used = {i: seed for i, seed, mark in zip(level, seeds, marks, strict=False) if mark != 0}
        return gradients(used) if used else [None] * len(sources)

    tied = tf.custom_gradient(lambda *_: ([*own, *[tf.zeros(()) for _ in level]], pull))(*sources)
    marking = tf.custom_gradient(lambda result, _: (result, lambda seed: (seed, tf.ones(()))))
    return [marking(result, marker) for result, marker in zip(tied[: len(level)], tied[len(level) :], strict=True)]

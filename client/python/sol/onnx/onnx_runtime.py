"""Compares an ONNX model's results with those of ONNX Runtime, which runs the model if SOL's are wrong."""

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from sol import _native
from sol._core import log
from sol._core.options import Options
from sol._core.program.arrays import Array, lent, received, short_name
from sol._core.program.runner import FallbackRunner, Mode, Runner
from sol._core.program.verification import agrees, tolerance_for
from sol._core.tolerance import SLACK, TOLERANCES

from . import runtime
from .file import ModelFile
from .protobuf import GRAPH_OUTPUT, MODEL_GRAPH, NAME, field

_OF_CODES = ("QLinear", "com.microsoft::Q", "com.microsoft::MatMulNBits")
_NUDGES = (0.001, 0.01, 0.1)  # As shares of the tolerance.


def _same(ours: Sequence[Array], theirs: Sequence[Array], tolerance: float) -> bool:
    pairs = list(zip(ours, theirs, strict=True))
    return all((a.dtype, a.shape) == (b.dtype, b.shape) and agrees(a, b, tolerance) for a, b in pairs)


def _is_within_spread(ours: Array, expected: Array, other: Array, tolerance: float) -> bool:
    """Whether SOL's result is about as near to one of ONNX Runtime's as another of its own is."""
    if _same([ours], [expected], tolerance):
        return True
    if ours.dtype != expected.dtype or _same([other], [expected], tolerance):
        return False
    exact = expected.astype(np.float64)
    own, its = (np.linalg.norm(exact - x if x.shape == exact.shape else exact) for x in (ours, other))
    return bool(own <= SLACK * its)


def _nudged(inputs: list[Array], share: float) -> list[Array]:
    """Moves the floats by up to that share. Whole numbers stay, since they may be sizes or switches."""
    random = np.random.default_rng(0)
    return [
        np.where(x == np.round(x), x, x * random.uniform(1 - share, 1 + share, x.shape)).astype(x.dtype)
        if x.dtype.kind == "f"
        else x
        for x in inputs
    ]


class Peer:
    def __init__(
        self, file: ModelFile, program: _native.Program, name: str, options: Options, fallback: FallbackRunner | None
    ) -> None:
        self._file = file
        self._fallback = fallback
        self._program = program
        self._name = name
        self._options = options
        ports = json.loads(program.ports)
        self._inputs = [port["name"] for port in ports["inputs"]]
        self._outputs = [port["name"] for port in ports["outputs"]]
        self._stand_in: Any = None

    def run(self, inputs: Sequence[Array], replaced: dict[str, Array], mode: Mode) -> list[Array]:
        self._stand_in = self._stand_in or self._session((), optimizes=True, threads=mode.threads)
        return list(self._stand_in.run(None, dict(zip(self._inputs, inputs, strict=True)) | replaced))

    def fault_in(self, inputs: list[Array], results: list[Array], mode: Mode) -> str | None:
        """Describes what is wrong with SOL's results. None if they are right, or cannot be checked."""
        try:
            expected = self._values(inputs, self._outputs)
        except Exception as error:
            log.debug(f"{self._name} is not verified, because ONNX Runtime cannot run it: {error}")
            return None
        tolerance = self._tolerance([*inputs, *results], mode)
        if _same(results, expected, tolerance):
            return None
        if self._is_rounding(inputs, results, expected, tolerance):
            log.debug(f"{self._name} amplifies rounding errors: SOL differs from ONNX Runtime as that does from itself")
            return None
        try:
            return self._settle(inputs, tolerance)
        except _native.Error as error:
            return f"it differs from ONNX Runtime, and the interpreter cannot say which is right: {error}"

    def _is_rounding(self, inputs: list[Array], results: list[Array], expected: list[Array], tolerance: float) -> bool:
        """Whether ONNX Runtime's own results move as far, with its optimizer on and slightly changed inputs."""
        with contextlib.suppress(Exception):  # Changed inputs may be out of range.
            session = self._session((), optimizes=True)
            for share in _NUDGES:
                others = session.run(None, dict(zip(self._inputs, _nudged(inputs, share * tolerance), strict=True)))
                if all(_is_within_spread(*each, tolerance) for each in zip(results, expected, others, strict=True)):
                    return True
        return False

    def _tolerance(self, arrays: list[Array], mode: Mode) -> float:
        """A quantized model gets a wide tolerance, since rounding can move a value by a whole step."""
        weights = [received(each.array) for each in self._program.stored]
        is_quantised = any("Quantize" in op or op.startswith(_OF_CODES) for op, _ in self._program.nodes)
        dtypes = {x.dtype.name for x in (*arrays, *weights)} & TOLERANCES.keys()
        return tolerance_for(dtypes | {"bfloat16" if is_quantised else "float32"}, self._options, mode)

    def _settle(self, inputs: list[Array], tolerance: float) -> str | None:
        """Bisects to the first node that differs, and lets the interpreter decide whether SOL is wrong there."""
        nodes = self._program.nodes
        cuts = [cut for cut in range(len(nodes) + 1) if self._program.names_across(cut) is not None]
        right, wrong = 0, len(cuts) - 1
        found: dict[int, list[Array]] = {0: []}
        while wrong - right > 1:
            middle = (right + wrong) // 2
            try:
                found[cuts[middle]] = self._compiled_up_to(cuts[middle], inputs)
                expected = self._values(inputs, self._program.names_across(cuts[middle]) or [])
            except Exception:  # A sequence crosses the cut, or a type that ONNX Runtime cannot hand out.
                del cuts[middle]
                wrong -= 1
                continue
            right, wrong = (middle, wrong) if _same(found[cuts[middle]], expected, tolerance) else (right, middle)
        start, end = cuts[right], cuts[wrong]
        part = self._program.part(start, end, [short_name(x.dtype) for x in found[start]])
        fallback = None if self._fallback is None else functools.partial(self._fallback, (), Mode())
        given = list(map(lent, inputs + found[start]))
        exact = list(map(received, _native.Runner(part, [], []).interpret(given, fallback)))
        node = '{} "{}"'.format(*nodes[end - 1]) if nodes else "its outputs"
        if not _same(found.get(end) or self._compiled_up_to(end, inputs), exact, tolerance):
            return f"{node} differs from both ONNX Runtime and the interpreter"
        log.info(f"{self._name} differs from ONNX Runtime from {node} on, and the interpreter agrees with SOL")
        return None

    def _compiled_up_to(self, cut: int, inputs: list[Array]) -> list[Array]:
        part = self._program.part(0, cut, [])
        return Runner(part, self._name, self._options, is_probe=True, fallback=self._fallback).run(inputs)[0]

    def _values(self, inputs: list[Array], names: list[str]) -> list[Array]:
        session = self._session([name for name in names if name not in self._outputs], optimizes=False)
        return list(map(np.asarray, session.run(names, dict(zip(self._inputs, inputs, strict=True)))))

    def _session(self, more_outputs: Sequence[str], optimizes: bool, threads: int = 0) -> Any:
        file = self._file
        if more_outputs:
            outputs = b"".join(field(GRAPH_OUTPUT, field(NAME, name)) for name in more_outputs)
            file = file.with_contents(file.contents() + field(MODEL_GRAPH, outputs))
        return runtime.plain_session(file, optimizes, threads)

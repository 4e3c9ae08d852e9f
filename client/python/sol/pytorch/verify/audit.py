"""Runs the plans that check a quantized one. sol._core.quantization.audit says how they are judged."""

from typing import Any

import torch

from sol._core.config import config
from sol._core.quantization import audit
from sol._core.quantization.measurements import Measurement, layers_of, receiving
from sol._core.request import Settings
from sol.pytorch.base.journal import Journal
from sol.pytorch.base.tensors import obstacle_in
from sol.pytorch.capture.dimensions import Symbols
from sol.pytorch.capture.recording import Capture
from sol.pytorch.execute.compiled_graph import CompiledGraph
from sol.pytorch.execute.segment_compiler import SegmentCompiler


class Audit:
    """Call its methods in their order, and the last on the quantized plan's own run."""

    def __init__(
        self,
        compiler: SegmentCompiler,
        capture: Capture,
        symbols: Symbols,
        settings: Settings,
        inputs: list[torch.Tensor],
    ) -> None:
        self._compiler, self._capture, self._symbols = compiler, capture, symbols
        self._settings, self._inputs = settings, inputs
        self.measuring = self._compiled("errors")  # While it lives, the quantized plan finds its weights prepacked.
        self._measurements: list[Measurement] = []
        self._floats: list[torch.Tensor] = []
        self._plain: list[torch.Tensor] | None = None

    def run_in_floats(self, journal: Journal) -> list[Any] | None:
        self._measurements = []
        with receiving(self._measurements.append):
            return self.measuring.run(self._inputs, journal)

    def keep_floats(self, outputs: list[Any], journal: Journal) -> None:
        self._floats = self._kept(outputs, journal)
        layers_of(self._measurements)  # For its checks.

    def run_plainly(self, journal: Journal) -> None:
        if config["verify"] and self._measurements and (outputs := self._compiled("plain").run(self._inputs, journal)):
            self._plain = self._kept(outputs, journal)

    def judge(self, outputs: list[Any], tolerance: float) -> str | None:
        """Returns what is wrong. If nothing is, it reports the cost."""
        results = _floats_in(self._results_in(outputs))
        everything = results + _floats_in(self._capture.written)
        if self._plain is not None and (fault := audit.fault_in(everything, self._plain, self._floats, tolerance)):
            return fault
        owner, name, floats = self._compiler.layers.quantization, self._compiler.name, self._floats[: len(results)]
        audit.report(owner, name, self._settings.precision.dtype, self._measurements, results, floats)
        return None

    def _compiled(self, purpose: str) -> CompiledGraph:
        capture = self._capture
        return self._compiler.compile(capture.graph, capture.inputs, self._symbols, self._settings.for_purpose(purpose))

    def _results_in(self, outputs: list[Any]) -> list[Any]:
        """What the call stores in an object, such as a KV cache, comes last."""
        graph = self._capture.graph
        pairs = zip(graph.outputs, outputs, strict=False)
        return [tensor for _, tensor in sorted(pairs, key=lambda pair: pair[0] in graph.stored)]

    def _kept(self, outputs: list[Any], journal: Journal) -> list[torch.Tensor]:
        kept = [x.clone() for x in _floats_in(self._results_in(outputs) + self._capture.written)]
        journal.undo()
        return kept


def _floats_in(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.detach() for x in tensors if x.is_floating_point() and not obstacle_in(x)]

"""One way to divide an ONNX model's nodes between SOL's plans and ONNX Runtime."""

import re
from collections import Counter
from collections.abc import Mapping

from sol import _native
from sol._core import log
from sol._core.config import config
from sol._core.explanation import Fallback
from sol._core.options import Options
from sol._core.program.refusals import Unsupported
from sol._core.program.runner import Runner
from sol._core.reports import NetworkReport

from . import runtime
from .fallbacks import Fallbacks
from .file import ModelFile
from .onnx_runtime import Peer

_LACKING = "SOL lacks this operator"
_OF_AN_ATTRIBUTE = re.compile(r'its (attribute \S+|\S+ ".*") is not supported')
_DRAWS = re.compile("Random|Multinomial|Bernoulli|Dropout|Sampling")
_MOST_NAMED = 5


class Partition:
    def __init__(self, file: ModelFile, program: _native.Program, options: Options, reasons: Mapping[int, str]) -> None:
        """`reasons` says why the plugin has refused nodes, by their numbers."""
        self.program = program
        self.name = program.name or "ONNX model"
        self._file = file
        self._options = options
        self._reasons = reasons
        self._nodes = program.fallbacks
        self._fallbacks = Fallbacks(file, program) if self._nodes else None
        self.draws = program.draws or any(_DRAWS.search(node.op) for node in self._nodes)
        self._runners: dict[tuple[int, ...], Runner] = {}
        self.peer = Peer(file, program, self.name, options, self._fallbacks) if runtime.is_installed() else None

    @classmethod
    def read(cls, file: ModelFile, options: Options, falls_back: bool) -> "Partition":
        """With `falls_back` and without `strict`, ONNX Runtime gets the operators that SOL lacks."""
        partition = cls(file, file.program(falls_back), options, {})
        is_strict = config["strict"] or not falls_back
        if partition._fallbacks is not None and (is_strict or not partition._fallbacks.are_known()):
            file.program(falls_back=False)  # It raises, and names them all.
        if is_strict:
            partition.program.require_translatable()
        return partition

    def without(self, refusals: Mapping[int, str]) -> "Partition":
        """A partition in which ONNX Runtime runs those nodes too."""
        reasons = dict(refusals)
        for number, reason in refusals.items():
            if _OF_AN_ATTRIBUTE.fullmatch(reason):  # One refusal hides the nodes after it, so this saves many rounds.
                reasons |= dict.fromkeys(self.program.nodes_like(number), reason)
        try:
            program = self.program.with_fallbacks(list(reasons))
        except _native.Error as error:
            raise Unsupported(f"{error}: {next(iter(refusals.values()))}") from None
        return Partition(self._file, program, self._options, {**reasons, **self._reasons})

    def runner(self, live: tuple[int, ...]) -> Runner:
        """For calls that replace the stored tensors in `live`."""
        if (runner := self._runners.get(live)) is None:
            runner = Runner(self.program, self.name, self._options, live, fallback=self._fallbacks)
            runner = self._runners.setdefault(live, runner)
        return runner

    def reports(self) -> list[NetworkReport]:
        return [each for runner in list(self._runners.values()) for each in runner.reports()]

    def listed(self) -> list[Fallback]:
        """One entry for each operator and reason, with its number of nodes and the first one's name."""
        kinds = [(node.op, self._reasons.get(node.number, _LACKING)) for node in self._nodes]
        names = {kind: node.name for kind, node in reversed(list(zip(kinds, self._nodes, strict=True)))}
        return [Fallback(*kind, count, names[kind]) for kind, count in Counter(kinds).items()]

    def require_allowed(self) -> None:
        """`strict` may have been turned on since the model was loaded."""
        if self._nodes and config["strict"]:
            raise _native.Error(f"{self.name} cannot run compiled: {self._summary()}")

    def warn(self) -> None:
        if self._nodes:
            log.warn_once(f"{self.name} runs some operators in ONNX Runtime: {self._summary()}")

    def _summary(self) -> str:
        return log.listed([f"{each.operator} ({each.reason})" for each in self.listed()], _MOST_NAMED)

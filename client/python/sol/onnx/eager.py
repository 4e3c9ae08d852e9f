"""A model that SOL cannot compile at all, which ONNX Runtime runs whole."""

from typing import Any

from sol import _native
from sol._core.config import config
from sol._core.explanation import Explanation
from sol._core.program.refusals import Refusals

from . import runtime


def may_fall_back() -> bool:
    return runtime.is_installed() and not config["strict"]


class Eager:
    def __init__(self, name: str, session: Any, reason: _native.Error | None) -> None:
        """`session` is ONNX Runtime's. There is no `reason` under SOL_DISABLE, when nothing is reported."""
        self.name = name
        self.session = session
        self.reason = reason
        self._refusals = Refusals(name, "ONNX Runtime")
        if reason is not None:
            self._refusals.report(reason, "runs in ONNX Runtime")

    def count_call(self) -> None:
        if self.reason is not None:
            self._refusals.count(self.reason)

    def explain(self) -> Explanation:
        return Explanation(self.name, [], [], dict(self._refusals.reasons), "ONNX Runtime")

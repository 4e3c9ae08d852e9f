"""The ways in which a call can fail to run compiled, and the account that a model keeps of them."""

from collections import Counter

from .. import _log, _native
from .._config import config
from .._stats import count


class Unsupported(_native.Error):
    """SOL cannot vouch for a call, so the framework runs it."""


class NotYet(Unsupported):
    """A later call will be compiled, so there is nothing to warn of."""


class Refusals:
    def __init__(self, name: str, framework: str) -> None:
        self.name = name
        self.framework = framework
        self.reasons: Counter[str] = Counter()

    def report(self, error: Exception, consequence: str) -> None:
        if isinstance(error, NotYet):
            return
        if config["strict"]:
            raise _native.Error(f"{self.name} cannot run compiled: {error}") from None
        _log.warn_once(f"{self.name} {consequence}: {error}")

    def count(self, error: Exception) -> None:
        """Of a whole call."""
        self.reasons[str(error)] += 1
        self.report(error, f"runs in {self.framework}")
        count("eager_calls")

"""The ways in which a call can fail to run compiled, and a model's tally of them."""

from collections import Counter

from sol import _native
from sol._core import log
from sol._core.config import config
from sol._core.stats import count


class Unsupported(_native.Error):
    """SOL cannot guarantee the framework's result for a call, so the framework runs it."""

    unsupported = True


class NotYet(Unsupported):
    """A later call will be compiled, so there is nothing to warn of."""


class Mismatch(Unsupported):
    """Verification has found that a compiled result is not the framework's."""


class StrictMismatch(_native.Error):
    """What `strict` makes of a Mismatch."""


class Refusals:
    def __init__(self, name: str, framework: str) -> None:
        self.name = name
        self.framework = framework
        self.reasons: Counter[str] = Counter()

    def report(self, error: Exception, consequence: str) -> None:
        if isinstance(error, NotYet):
            return
        if config["strict"]:
            kind = StrictMismatch if isinstance(error, Mismatch) else _native.Error
            raise kind(f"{self.name} cannot run compiled: {error}") from None
        log.warn_once(f"{self.name} {consequence}: {error}")

    def count(self, error: Exception) -> None:
        """Records that a whole call has fallen back to the framework."""
        self.reasons[str(error)] += 1
        self.report(error, f"runs in {self.framework}")
        count("eager_calls")

"""The ways in which a call can fail to run compiled. Each one's text says why, for the user."""

from typing import Any

NO_RESULT: Any = object()


class Unsupported(Exception):
    """SOL cannot guarantee PyTorch's result for a call, so PyTorch runs it."""

    result = NO_RESULT  # PyTorch's result, if the model has already run. A rerun would repeat its effects.

    def detached(self) -> "Unsupported":
        """A copy to keep or to raise again. It has no traceback, which would hold frames and their tensors."""
        return type(self)(str(self))


class NeedsDynamo(Unsupported):
    """The model's Python cannot be skipped, though the operators between its effects may still be compiled."""


class NotYet(Unsupported):
    """A later call will be compiled, so there is nothing to warn of."""


class HandedOver(Unsupported):
    """PyTorch is faster at such calls."""


class TooManyCompiles(Unsupported):
    """The call needs yet another plan."""


class NeedsCopies(Exception):
    """The call has tensors on the host, and fails unless they are on the model's GPU."""

    def __init__(self, gpu: Any) -> None:
        self.gpu = gpu


# These end a recording. They derive from BaseException, so that the model does not catch them.


class NeedsPlainDropout(BaseException):
    """It matters to the model that dropout with a rate of 0 returns its argument itself."""


class NeedsPlainSizes(BaseException):
    pass


class NeedsTexts(BaseException):
    """The model reads a list of strings that was taken for opaque."""

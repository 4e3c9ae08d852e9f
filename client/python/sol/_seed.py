import operator
import sys

_waiting: list[int] = []


def set_seed(seed: int) -> None:
    """Makes SOL's random numbers repeat. Their keys come from the framework's generator, so this seeds that one."""
    try:
        number = operator.index(seed)
    except TypeError:
        raise TypeError(f"sol.set_seed takes an integer, not {seed!r:.80}") from None
    if not 0 <= number < 2**64:
        raise ValueError(f"sol.set_seed takes an integer from 0 to 2**64 - 1, not {number}")
    _waiting[:] = [number]
    hand_over_seed()


def hand_over_seed() -> None:
    """A seed that is set before the framework is imported waits for the first model."""
    if _waiting and "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(_waiting.pop())

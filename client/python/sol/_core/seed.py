"""sol.set_seed, and the keys of SOL's own random numbers."""

import operator
import os
import random
import sys

_seed: list[int] = []
_waiting: set[str] = set()
_keys = random.Random()
os.register_at_fork(after_in_child=lambda: None if _seed else _keys.seed())


def set_seed(seed: int) -> None:
    """Makes SOL's random numbers reproducible. It seeds the framework's generator too, as most keys come from it."""
    try:
        number = operator.index(seed)
    except TypeError:
        raise TypeError(f"sol.set_seed takes an integer, not {seed!r:.80}") from None
    if not 0 <= number < 2**64:
        raise ValueError(f"sol.set_seed takes an integer from 0 to 2**64 - 1, not {number}")
    _seed[:] = [number]
    _keys.seed(number)
    _waiting.update(("torch", "tensorflow"))
    hand_over_seed()


def hand_over_seed() -> None:
    """Passes a pending seed to the frameworks that have been imported since sol.set_seed."""
    for name in _waiting & sys.modules.keys():
        _waiting.discard(name)
        if name == "torch":
            sys.modules[name].default_generator.manual_seed(_seed[0])
        else:
            sys.modules[name].random.set_seed(_seed[0] % 2**63)


def draw_key() -> int:
    """A key for a model that has no framework's generator."""
    return _keys.getrandbits(63)

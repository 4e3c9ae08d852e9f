"""Checks of the names and values that users type."""

import os
from collections.abc import Iterable

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def unknown(kind: str, given: object, valid: Iterable[str]) -> str:
    """A message that names the valid choice nearest to `given`."""
    import difflib

    nearest = difflib.get_close_matches(str(given).lower(), list(valid), n=1, cutoff=0)
    return f"unknown {kind} {given!r}; the nearest is {nearest[0]!r}"


def environment_choice(name: str, valid: Iterable[str], default: str) -> str:
    value = os.environ.get(name, "").strip().lower() or default
    if value not in valid:
        raise ValueError(unknown(f"value of {name}", os.environ[name], valid))
    return value


def environment_switch(name: str) -> bool:
    return _SWITCH[environment_choice(name, _SWITCH, "0")]

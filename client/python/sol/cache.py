"""The daemon's cache."""

from . import _native

__all__ = ["clear"]


def clear() -> None:
    """Makes this user's next request compile afresh. Other users keep their hits, and loaded models keep running."""
    _native.clear_cache("")

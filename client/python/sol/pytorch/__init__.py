"""The PyTorch adapter: records a model's calls, guards the recordings, and runs their plans."""

from .modes import determinism

__all__ = ["determinism"]

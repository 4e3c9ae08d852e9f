"""The PyTorch adapter: records a model's calls, guards the recordings, and runs their plans."""

from sol.pytorch.base.modes import determinism

__all__ = ["determinism"]

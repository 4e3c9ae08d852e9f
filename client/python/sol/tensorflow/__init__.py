"""The TensorFlow and Keras adapter: turns a traced function into a program, and runs that as one operation."""

from .modes import determinism

__all__ = ["determinism"]

"""Decides when a model's Python may be skipped: when all that a run has read is guarded, or is known to be pure.

`watch` is told of the code that runs, and `state` takes snapshots of the objects that this code can reach. Whatever is
neither guarded by those nor listed in `purity` ends the run before it has any effect.
"""

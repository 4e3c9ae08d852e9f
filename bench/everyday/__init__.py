"""Whole jobs of third-party libraries, with SOL's one line and without."""

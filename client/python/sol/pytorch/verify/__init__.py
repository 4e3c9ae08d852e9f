"""Compares a new plan with PyTorch, for its results and on a GPU for its speed."""

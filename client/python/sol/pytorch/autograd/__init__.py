"""Puts the backward stages of a plan into PyTorch's autograd."""

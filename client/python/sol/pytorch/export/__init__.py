"""Turns PyTorch functions into the plans, the weights and the state of one library, for sol.deploy."""

"""Decides how each call runs: on a compiled graph, through Dynamo, or in PyTorch."""

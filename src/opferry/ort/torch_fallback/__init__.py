"""Nodes that PyTorch runs: their format, which are allowed, and their kernel."""

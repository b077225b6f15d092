"""Passes that move a graph onto the operators of domain ``opferry``."""

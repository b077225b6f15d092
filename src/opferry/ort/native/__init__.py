"""Passes that move a graph onto the operators of domain ``opferry``, one rule a file."""

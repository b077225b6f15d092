"""The first stage: from a module to a graph of PyTorch operators."""

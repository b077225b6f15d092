"""Passes over the translated ONNX graph, one a file."""

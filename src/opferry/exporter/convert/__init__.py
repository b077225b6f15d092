"""The second stage: from PyTorch operators to ONNX nodes."""

"""Compare two ONNX files, and report the result. Nothing here needs PyTorch."""

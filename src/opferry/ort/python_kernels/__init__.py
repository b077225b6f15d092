"""Run Python functions as nodes inside ONNX Runtime."""

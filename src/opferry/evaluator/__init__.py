"""The reference evaluator and the kernel contract. Needs onnx."""

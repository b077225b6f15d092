"""The third stage: passes over the ONNX graph, whichever operator made its nodes."""

"""From PyTorch to ONNX: capture, lower, translate, rewrite, check. Needs torch."""
